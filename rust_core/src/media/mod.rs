//! Images on their way to an engine: their files and their placeholders. Pixels are `smg_pixels`'s.

pub mod file;
pub mod placeholders;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the text is not base64")]
    NotBase64,
    #[error("the prompt has {placeholders} image placeholder(s), but the request has {images} image(s)")]
    PlaceholderCount { placeholders: usize, images: usize },
}
