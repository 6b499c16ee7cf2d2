//! SGLang's own streams: `/generate` over HTTP, and the same fields in `sglang.runtime.v1`.
//!
//! By default each message repeats the whole output. Either way the new tokens are the last ones, as many as the
//! count has grown, so lists are read from their end and the rest is skipped.

use memchr::{memchr, memmem};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::Decoder;
use crate::wire::status::Status;
use crate::wire::step::{End, Logprob, Step};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Meta<'a> {
    prompt_tokens: u32,
    cached_tokens: Option<u32>,
    completion_tokens: usize,
    finish_reason: Option<FinishReason>,
    #[serde(borrow)]
    output_token_logprobs: Option<Vec<&'a RawValue>>,
    output_top_logprobs: Option<Vec<&'a RawValue>>,
    input_token_logprobs: Option<&'a RawValue>,
    input_top_logprobs: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct FinishReason {
    r#type: String,
    message: Option<String>,
    status_code: Option<u16>,
}

/// A logprob, its token's id and its text. JSON has no infinity, so the worker writes null.
type Entry = (Option<f32>, u32, IgnoredAny);

#[derive(Default)]
struct Progress {
    tokens: usize,
    has_prompt_logprobs: bool,
}

impl Progress {
    /// `last_ids` gives up to so many of the message's last ids.
    fn step(&mut self, meta: Meta, last_ids: impl Fn(usize) -> Result<Vec<u32>, Status>) -> Result<Step, Status> {
        let end = meta.finish_reason.as_ref().map(FinishReason::end).transpose()?;
        // Only the count tells a stream that repeats its ids from one that does not.
        if meta.completion_tokens < self.tokens.max(1) && !last_ids(1)?.is_empty() {
            return Err(Status::broken("the worker sent token ids that its `completion_tokens` does not count"));
        }
        let new = meta.completion_tokens.saturating_sub(self.tokens);
        let ids = last_ids(new)?;
        if ids.len() != new {
            return Err(Status::broken(format!("the worker counted {new} new tokens and sent {}", ids.len())));
        }
        self.tokens += new;
        let mut step = Step { ids, prompt_tokens: meta.prompt_tokens, end, ..Step::default() };
        step.cached_tokens = meta.cached_tokens.unwrap_or(0);
        if let Some(entries) = &meta.output_token_logprobs {
            let tops = meta.output_top_logprobs.as_deref().unwrap_or_default();
            step.logprobs = logprobs(last(entries, new), last(tops, new))?;
            step.logprobs.iter_mut().for_each(|logprob| _ = logprob.value.get_or_insert(f32::NEG_INFINITY));
        }
        if !self.has_prompt_logprobs {
            step.prompt_logprobs = logprobs(&items(meta.input_token_logprobs)?, &items(meta.input_top_logprobs)?)?;
            self.has_prompt_logprobs = !step.prompt_logprobs.is_empty();
        }
        Ok(step)
    }
}

impl FinishReason {
    fn end(&self) -> Result<End, Status> {
        End::from_reason(&self.r#type).map_err(|gave_up| match (self.status_code, &self.message) {
            (Some(status), message) => Status::from_http(status, message.as_ref().unwrap_or(&gave_up.message)),
            (None, Some(message)) => Status::new(gave_up.code, message),
            (None, None) => gave_up,
        })
    }
}

fn last<T>(list: &[T], count: usize) -> &[T] {
    &list[list.len().saturating_sub(count)..]
}

fn items(list: Option<&RawValue>) -> serde_json::Result<Vec<&RawValue>> {
    list.map_or(Ok(Vec::new()), |list| serde_json::from_str(list.get()))
}

fn logprobs(entries: &[&RawValue], tops: &[&RawValue]) -> serde_json::Result<Vec<Logprob>> {
    let read = |(place, entry): (usize, &&RawValue)| {
        let (value, id, _): Entry = serde_json::from_str(entry.get())?;
        let top: Option<Vec<Entry>> = tops.get(place).map_or(Ok(None), |top| serde_json::from_str(top.get()))?;
        let top = top.into_iter().flatten().map(|(value, id, _)| (id, value.unwrap_or(f32::NEG_INFINITY)));
        Ok(Logprob { id, value, top: top.collect() })
    };
    entries.iter().enumerate().map(read).collect()
}

#[derive(Default)]
pub struct Http(Progress);

impl Decoder for Http {
    fn decode(&mut self, event: &[u8]) -> Result<Step, Status> {
        let Some(meta) = value_of(br#""meta_info":"#, event) else {
            return if event == b"[DONE]" { Ok(Step::default()) } else { Err(Status::from_error_event(event)) };
        };
        let meta = Meta::deserialize(&mut serde_json::Deserializer::from_slice(meta))?;
        self.0.step(meta, |count| last_numbers(value_of(br#""output_ids":"#, event).unwrap_or_default(), count))
    }
}

/// What follows a key. Generated text cannot pass for one, since its quotes are escaped.
fn value_of<'a>(key: &[u8], json: &'a [u8]) -> Option<&'a [u8]> {
    json.get(memmem::find(json, key)? + key.len()..)
}

fn last_numbers(json: &[u8], count: usize) -> Result<Vec<u32>, Status> {
    let list = json.trim_ascii_start().strip_prefix(b"[").and_then(|list| list.get(..memchr(b']', list)?));
    let numbers = list.unwrap_or_default().rsplit(|&byte| byte == b',').filter(|number| !number.is_empty());
    let mut ids = numbers.take(count).map(serde_json::from_slice).collect::<Result<Vec<u32>, _>>()?;
    ids.reverse();
    Ok(ids)
}

#[derive(Default)]
pub struct Runtime(Progress);

impl Decoder for Runtime {
    fn decode(&mut self, message: &[u8]) -> Result<Step, Status> {
        let (mut meta, mut ids) = (Meta::default(), &[][..]);
        each_field(message, |number, value| {
            match number {
                1 => ids = value,
                2 => meta.take_entry(value)?,
                _ => {}
            }
            Ok(())
        })?;
        self.0.step(meta, |count| last_varints(ids, count))
    }
}

impl<'a> Meta<'a> {
    /// Takes an entry of a protobuf map whose values are JSON text.
    fn take_entry(&mut self, entry: &'a [u8]) -> Result<(), Status> {
        let (mut key, mut json) = (&[][..], &[][..]);
        each_field(entry, |number, value| {
            *(if number == 1 { &mut key } else { &mut json }) = value;
            Ok(())
        })?;
        match key {
            b"prompt_tokens" => self.prompt_tokens = serde_json::from_slice(json)?,
            b"cached_tokens" => self.cached_tokens = serde_json::from_slice(json)?,
            b"completion_tokens" => self.completion_tokens = serde_json::from_slice(json)?,
            b"finish_reason" => self.finish_reason = serde_json::from_slice(json)?,
            b"output_token_logprobs" => self.output_token_logprobs = serde_json::from_slice(json)?,
            b"output_top_logprobs" => self.output_top_logprobs = serde_json::from_slice(json)?,
            b"input_token_logprobs" => self.input_token_logprobs = serde_json::from_slice(json)?,
            b"input_top_logprobs" => self.input_top_logprobs = serde_json::from_slice(json)?,
            _ => {}
        }
        Ok(())
    }
}

/// Visits a protobuf message's length-delimited fields, without decoding or copying them.
fn each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u32, &'a [u8]) -> Result<(), Status>,
) -> Result<(), Status> {
    while !message.is_empty() {
        let (number, wire_type) = decode_key(&mut message)?;
        if wire_type == WireType::LengthDelimited {
            let length = usize::try_from(decode_varint(&mut message)?).unwrap_or(usize::MAX);
            let value = message.split_off(..length).ok_or_else(|| Status::broken("a message was cut short"))?;
            visit(number, value)?;
        } else {
            skip_field(wire_type, number, &mut message, DecodeContext::default())?;
        }
    }
    Ok(())
}

fn last_varints(packed: &[u8], count: usize) -> Result<Vec<u32>, Status> {
    // Only a varint's last byte has its high bit clear.
    let mut ends = packed.iter().enumerate().rev().filter(|&(_, &byte)| byte < 0x80);
    let mut rest = &packed[ends.nth(count).map_or(0, |(place, _)| place + 1)..];
    let mut ids = Vec::new();
    while !rest.is_empty() {
        let id = u32::try_from(decode_varint(&mut rest)?);
        ids.push(id.map_err(|_| Status::broken("the worker sent a negative token id"))?);
    }
    Ok(ids)
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use serde_json::json;

    use super::*;
    use crate::protos::sglang::runtime::v1::GenerateResponse;

    #[test]
    fn cumulative_and_incremental_streams_give_the_same_ids() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let (mut http, mut runtime, mut all) = (Http::default(), Runtime::default(), Vec::new());
            for _ in 0..8 {
                let new: Vec<u32> = (0..random.usize(..4)).map(|_| random.u32(..1 << 21) >> random.u32(..21)).collect();
                all.extend(&new);
                let sent = if round % 2 == 0 { &all } else { &new };
                let decoy = r#"{"output_ids":[9],"meta_info":{"completion_tokens":99}}"#;
                let event = json!({"text": decoy, "output_ids": sent, "meta_info": {"completion_tokens": all.len()}});
                assert_eq!(http.decode(event.to_string().as_bytes()).unwrap().ids, new);
                let message = GenerateResponse {
                    output_ids: sent.iter().map(|&id| id as i32).collect(),
                    meta_info: [("completion_tokens".into(), all.len().to_string())].into(),
                    finished: round % 3 == 0,
                    text: None,
                };
                assert_eq!(runtime.decode(&message.encode_to_vec()).unwrap().ids, new);
            }
        }
    }

    #[test]
    fn tokens_that_are_counted_but_not_sent_are_a_fault() {
        for event in [
            &br#"{"meta_info":{"completion_tokens":1}}"#[..],
            br#"{"output_ids":[],"meta_info":{"completion_tokens":1}}"#,
        ] {
            assert_eq!(Http::default().decode(event).unwrap_err().code, Status::INTERNAL);
        }
    }
}
