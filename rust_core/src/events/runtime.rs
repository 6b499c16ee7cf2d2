//! `/generate` as the protobuf messages of `sglang.runtime.v1`: `TextGenerateResponse` and `GenerateResponse`.

use prost::encoding::{self, WireType};
use serde::Deserialize;

use super::generate::{self, Members, MetaInfo};
use super::json::Json;
use super::{Encoder, Events, Framing};
use crate::reply::choice::{Choice, Usage};

const META_INFO: u32 = 2;
const FINISHED: u32 = 3;

#[derive(Deserialize)]
pub struct Options {
    #[serde(flatten)]
    generate: generate::Options,
    /// The numbers of the fields that take the output, which differ between the two messages.
    text_field: Option<u32>,
    ids_field: Option<u32>,
}

#[derive(Default, Clone)]
struct Output {
    text: Vec<u8>,
    packed_ids: Vec<u8>,
}

pub struct Runtime {
    meta: MetaInfo,
    text_field: Option<u32>,
    ids_field: Option<u32>,
    outputs: Vec<Output>,
    unfinished: usize,
    scratch: Vec<u8>,
}

impl Runtime {
    pub fn new(Options { generate, text_field, ids_field }: Options) -> Self {
        let unfinished = generate.ids.len();
        let outputs = vec![Output::default(); unfinished];
        Self { meta: MetaInfo::new(generate), text_field, ids_field, outputs, unfinished, scratch: Vec::new() }
    }

    fn message<'a>(&mut self, out: &'a mut Vec<u8>, choice: &Choice) -> &'a mut Vec<u8> {
        let Some(output) = self.outputs.get_mut(choice.index) else { return out };
        if self.meta.options.incremental {
            output.text.clear();
            output.packed_ids.clear();
        }
        if let Some(field) = self.text_field {
            delimited(out, field, output.text.raw(choice.delta.text()));
        }
        if let Some(field) = self.ids_field {
            choice.unsent_ids().iter().for_each(|&id| encoding::encode_varint(id.into(), &mut output.packed_ids));
            delimited(out, field, &output.packed_ids);
        }
        let mut entries = MapEntries { out, value: &mut self.scratch };
        self.meta.write(&mut entries, choice);
        if self.meta.options.batch {
            entries.member("index", |out| out.value(choice.index));
        }
        self.unfinished = self.unfinished.saturating_sub(choice.finish().is_some().into());
        if self.unfinished == 0 {
            encoding::bool::encode(FINISHED, &true, out);
        }
        out
    }
}

impl Encoder for Runtime {
    fn delta(&mut self, events: &mut Events, choice: &Choice, _first: bool) {
        events.data(|out| self.message(out, choice));
    }

    fn close(&mut self, _events: &mut Events, _usage: Usage) {}

    /// The call's status tells of it.
    fn error(&mut self, _events: &mut Events, _error: &str) {}

    /// A message for each choice, framed as in a counted stream.
    fn whole(&mut self, out: &mut Vec<u8>, choices: &[Choice]) {
        let mut events = Events::new(Framing::Counted);
        choices.iter().for_each(|choice| self.delta(&mut events, choice, true));
        events.take(|messages| out.extend_from_slice(messages));
    }
}

struct MapEntries<'a> {
    out: &'a mut Vec<u8>,
    value: &'a mut Vec<u8>,
}

impl Members for MapEntries<'_> {
    fn member(&mut self, name: &str, write: impl FnOnce(&mut Vec<u8>) -> &mut Vec<u8>) {
        self.value.clear();
        let value = write(self.value);
        let field_length = |length: usize| 1 + encoding::encoded_len_varint(length as u64) + length;
        begin_delimited(self.out, META_INFO, field_length(name.len()) + field_length(value.len()));
        delimited(self.out, 1, name.as_bytes());
        delimited(self.out, 2, value);
    }
}

fn delimited(out: &mut Vec<u8>, field: u32, content: &[u8]) {
    begin_delimited(out, field, content.len());
    out.extend_from_slice(content);
}

fn begin_delimited(out: &mut Vec<u8>, field: u32, length: usize) {
    encoding::encode_key(field, WireType::LengthDelimited, out);
    encoding::encode_varint(length as u64, out);
}
