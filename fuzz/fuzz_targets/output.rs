//! What a parser finds does not depend on how the text is cut, in any format.
#![no_main]

use smg_core::text::output::{Parser, Piece};
use smg_fuzz::{Output, Word};

#[derive(Debug, Default, PartialEq)]
struct Turn {
    content: String,
    reasoning: String,
    /// Name, id and arguments.
    calls: Vec<(String, Option<String>, String)>,
    is_cut_short: bool,
}

fn read<'a>(mut parser: Parser, chunks: impl Iterator<Item = &'a str>) -> Turn {
    let mut turn = Turn::default();
    let mut add = |piece: Piece| match piece {
        Piece::Content("") | Piece::Reasoning("") | Piece::Arguments("") => panic!("an empty piece"),
        Piece::Content(text) => turn.content.push_str(text),
        Piece::Reasoning(text) => turn.reasoning.push_str(text),
        Piece::Call { name, id } => turn.calls.push((name.into(), id.map(Into::into), String::new())),
        Piece::Arguments(text) => turn.calls.last_mut().expect("arguments before any call").2.push_str(text),
    };
    chunks.for_each(|chunk| parser.push(chunk, &mut add));
    parser.finish(&mut add);
    Turn { is_cut_short: parser.call_is_unfinished(), ..turn }
}

libfuzzer_sys::fuzz_target!(init: smg_fuzz::load(), |input: (Output, Vec<Vec<Word>>)| {
    let (output, words) = input;
    let chunks: Vec<String> = words.iter().map(|words| output.spell(words)).collect();
    let text = chunks.concat();
    let whole = read(output.parser(), [text.as_str()].into_iter());
    assert_eq!(whole, read(output.parser(), chunks.iter().map(String::as_str)), "{chunks:?}");
    assert_eq!(whole, read(output.parser(), text.split_inclusive(|_| true)), "{text:?}");
});
