//! The depth of a JSON text is that of its parsed value.
#![no_main]

use serde_json::Value;
use smg_core::nesting::nests_deeper;

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    nests_deeper(data, 2);
    if let Ok(value) = serde_json::from_slice::<Value>(data) {
        // Written again, since a repeated key hides its earlier values from the parser.
        let (json, depth) = (value.to_string(), depth(&value));
        assert!(!nests_deeper(json.as_bytes(), depth));
        assert!(depth == 0 || (nests_deeper(json.as_bytes(), depth - 1) && nests_deeper(data, depth - 1)));
    }
});
