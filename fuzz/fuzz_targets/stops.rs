//! The matcher agrees with a search of the whole text after each token.
#![no_main]

use smg_core::text::stops::Stops;

libfuzzer_sys::fuzz_target!(|input: (Vec<String>, Vec<&str>, bool, u8)| {
    let (stops, tokens, keep, unarmed) = input;
    let (mut matcher, mut text, mut emitted) = (Stops::new(&stops, keep), String::new(), String::new());
    for (place, token) in tokens.iter().enumerate() {
        let (known, armed) = (text.len(), place >= usize::from(unarmed % 4));
        text.push_str(token);
        let spans = stops.iter().filter(|stop| armed && !stop.is_empty()).flat_map(|stop| {
            let ends = (known + 1..=text.len()).filter(|&end| text.as_bytes()[..end].ends_with(stop.as_bytes()));
            ends.map(|end| (end - stop.len(), end))
        });
        let first = spans.min();
        let found = matcher.push(token, armed, |piece| emitted.push_str(piece));
        assert_eq!(found, first.map(|(start, end)| &text[start..end]));
        if let Some((start, end)) = first {
            return assert_eq!(emitted, text[..if keep { end } else { start }]);
        }
    }
    matcher.finish(|piece| emitted.push_str(piece));
    assert_eq!(emitted, text);
});
