//! The types generated from protos/, one module per package.
#![allow(clippy::all)]

include!(concat!(env!("OUT_DIR"), "/protos.rs"));

/// The same files as a serialized `FileDescriptorSet`, from which Python builds its message classes.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
