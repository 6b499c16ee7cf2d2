//! What a pooling model answers with: an embedding, or a classifier's outputs.

use prost::DecodeError;
use prost::encoding::{self, DecodeContext};

/// The repeated float field with this number, packed or not.
pub fn from_protobuf(mut message: &[u8], field: u32) -> Result<Vec<f32>, DecodeError> {
    let mut values = Vec::with_capacity(message.len() / 4);
    while !message.is_empty() {
        match encoding::decode_key(&mut message)? {
            (number, kind) if number == field => {
                encoding::float::merge_repeated(kind, &mut values, &mut message, DecodeContext::default())?
            }
            (number, kind) => encoding::skip_field(kind, number, &mut message, DecodeContext::default())?,
        }
    }
    Ok(values)
}

/// The leading values, scaled to a length of one unless they are all zero.
pub fn shortened(values: &[f32], dimensions: usize) -> Vec<f32> {
    let kept = &values[..dimensions.min(values.len())];
    let norm = kept.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    kept.iter().map(|&value| if norm > 0.0 { (f64::from(value) / norm) as f32 } else { value }).collect()
}

pub fn little_endian(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}
