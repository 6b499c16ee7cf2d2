//! The bytes of an image file.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};

use super::Error;

const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// Reads either alphabet, with or without padding, line breaks and percent-escapes.
pub fn decode_base64(text: &[u8]) -> Result<Vec<u8>, Error> {
    LENIENT.decode(text).or_else(|_| LENIENT.decode(respell(text))).map_err(|_| Error::NotBase64)
}

fn respell(text: &[u8]) -> Vec<u8> {
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    percent_encoding::percent_decode(text).filter(|byte| !byte.is_ascii_whitespace()).map(standard).collect()
}

pub fn encode_base64(data: &[u8]) -> String {
    LENIENT.encode(data)
}

pub fn digest(data: &[u8]) -> String {
    blake3::hash(data).to_string()
}
