//! Any text decodes or is refused, and every accepted spelling of a file gives the file back.
#![no_main]

use smg_core::media::file::{decode_base64, encode_base64};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = decode_base64(data);
    let text = encode_base64(data);
    let url_safe = text.replace('+', "-").replace('/', "_").replace('=', "");
    let escaped = text.replace('+', "%2B").replace('=', "%3d");
    for spelling in [&text, &url_safe, &escaped, &text.replace('A', "A\r\n")] {
        assert_eq!(decode_base64(spelling.as_bytes()).as_deref(), Ok(data));
    }
});
