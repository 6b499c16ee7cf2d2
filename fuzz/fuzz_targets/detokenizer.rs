//! Any ids decode, and with a byte-level vocabulary they read as their bytes do when joined.
#![no_main]

use smg_core::text::detokenizer::{Detokenizer, Specials};

libfuzzer_sys::fuzz_target!(init: smg_fuzz::load(), |input: (u8, bool, Vec<u32>, Vec<u16>)| {
    let (number, skip, context, ids) = input;
    let vocabulary = smg_fuzz::tokenizer(number).vocabulary();
    let id = |number: u32| if number >> 31 == 1 { number } else { number % (vocabulary.size() as u32 + 8) };
    let context: Vec<u32> = context.into_iter().map(id).collect();
    let ids: Vec<u32> = ids.into_iter().map(u32::from).map(id).collect();

    let specials = if skip { Specials::Skip } else { Specials::Keep };
    let (mut detokenizer, mut text) = (Detokenizer::new(vocabulary.clone(), specials, &context), String::new());
    ids.iter().for_each(|&id| detokenizer.push(id, &mut text));
    detokenizer.finish(&mut text);

    if context.is_empty() && vocabulary.id("Ġthe").is_some() {
        let shown = ids.iter().filter(|&&id| !(skip && vocabulary.is_special(id)));
        let bytes: Vec<u8> = shown.flat_map(|&id| vocabulary.bytes(id)).copied().collect();
        assert_eq!(text, String::from_utf8_lossy(&bytes));
    }
});
