//! However a stream is cut, the events are those that a reading of its lines gives.
#![no_main]

use arbitrary::Arbitrary;
use smg_core::wire::sse::Splitter;

#[derive(Arbitrary, Debug)]
enum Part {
    Markup(u8),
    Byte(u8),
    Cut,
}

fn events_in(stream: &[u8]) -> Vec<Vec<u8>> {
    let (mut events, mut data) = (Vec::new(), Vec::new());
    for line in stream.split_inclusive(|&byte| byte == b'\n').filter_map(|line| line.strip_suffix(b"\n")) {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        if let Some(value) = line.strip_prefix(b"data:") {
            data.push(value.strip_prefix(b" ").unwrap_or(value));
        } else if line.is_empty() && !data.is_empty() {
            events.push(std::mem::take(&mut data).join(&b'\n'));
        }
    }
    events
}

libfuzzer_sys::fuzz_target!(|parts: Vec<Part>| {
    let mut pieces = vec![Vec::new()];
    for part in parts {
        let piece = pieces.last_mut().unwrap();
        match part {
            Part::Markup(number) => {
                piece.extend(smg_fuzz::pick(&["data:", "da", "ta:", " ", "\n", "\r"], number).bytes())
            }
            Part::Byte(byte) => piece.push(byte),
            Part::Cut => pieces.push(Vec::new()),
        }
    }
    let (mut splitter, mut events) = (Splitter::default(), Vec::new());
    pieces.iter().for_each(|piece| splitter.feed(piece, |data| events.push(data.to_vec())).unwrap());
    assert_eq!(events, events_in(&pieces.concat()));
});
