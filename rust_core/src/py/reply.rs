//! `Reply`: one request's answer, written to its client without running any Python.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::ids::TokenIds;
use super::output::OutputParser;
use super::tokenizer::Tokenizer;
use crate::events::{self, Framing};
use crate::reply::{self, choice};
use crate::text::detokenizer::Specials;
use crate::text::stops::Stops;
use crate::wire::dialects::{self, Decoder};

/// Where events go.
struct Outlet {
    write: Py<PyAny>,
    /// Called once, for the bytes that go in front of the first event.
    head: Option<Py<PyAny>>,
    chunked: bool,
}

#[pyclass(frozen, module = "smg._core")]
pub struct Reply {
    inner: Mutex<reply::Reply>,
    outlet: Mutex<Option<Outlet>>,
}

type PromptArguments<'py> = (PyRef<'py, TokenIds>, bool, String, bool);

#[pymethods]
impl Reply {
    #[new]
    #[allow(clippy::too_many_arguments)]
    #[pyo3(signature = (
        tokenizer, prompts, encoder, options, *, n, stops, stop_ids, keep_stop, skip_special_tokens, min_tokens,
        max_tokens, logprobs, prompt_logprobs, parser
    ))]
    fn new(
        tokenizer: &Tokenizer,
        prompts: Vec<PromptArguments<'_>>,
        encoder: &str,
        options: &[u8],
        n: usize,
        mut stops: Vec<String>,
        stop_ids: Vec<u32>,
        keep_stop: bool,
        skip_special_tokens: bool,
        min_tokens: usize,
        max_tokens: usize,
        logprobs: Option<usize>,
        prompt_logprobs: bool,
        parser: Option<&OutputParser>,
    ) -> PyResult<Self> {
        let (vocabulary, parser) = (tokenizer.vocabulary(), parser.map(OutputParser::fresh));
        let matcher = Stops::new(&stops, keep_stop);
        // A special token that is part of a stop or of a marker has to be seen to be matched.
        stops.extend(parser.iter().flat_map(|parser| parser.markers()).cloned());
        let specials = match skip_special_tokens {
            true => Specials::SkipExcept(vocabulary.special_ids_in(&stops).into()),
            false => Specials::Keep,
        };
        let rules = choice::Rules {
            vocabulary,
            specials,
            stops: matcher,
            stop_ids,
            keep_stop,
            min_tokens,
            max_tokens,
            logprobs,
            prompt_logprobs,
            parser,
        };
        let prompts = prompts.into_iter().map(|(ids, continued, echo, counted_by_worker)| choice::Prompt {
            ids: Arc::clone(&ids.0),
            continued,
            echo: echo.into(),
            counted_by_worker,
        });
        let encoder = events::encoder(encoder, options).map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self {
            inner: Mutex::new(reply::Reply::new(rules, prompts.collect(), n, encoder)),
            outlet: Mutex::new(None),
        })
    }

    #[pyo3(signature = (write, framing, head=None))]
    fn stream_to(&self, write: Py<PyAny>, framing: &str, head: Option<Py<PyAny>>) -> PyResult<()> {
        self.lock().stream(match framing {
            "sse" | "chunked" => Framing::ServerSent,
            "counted" => Framing::Counted,
            _ => return Err(PyValueError::new_err(format!("no framing is named {framing:?}"))),
        });
        *self.outlet.lock() = Some(Outlet { write, head, chunked: framing == "chunked" });
        Ok(())
    }

    fn pause(&self) {
        self.lock().set_paused(true);
    }

    fn resume(&self, py: Python<'_>) {
        self.lock().set_paused(false);
        self.flush(py);
    }

    fn fail(&self, py: Python<'_>, error: &str) {
        self.lock().fail(error);
        self.flush(py);
    }

    fn close(&self) {
        self.lock().abandon();
        let outlet = self.outlet.lock().take();
        drop(outlet);
    }

    fn whole<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.lock().whole())
    }

    fn generated(&self, index: usize) -> PyResult<TokenIds> {
        self.lock().choice(index).map(|choice| choice.ids().to_vec().into()).ok_or_else(|| PyIndexError::new_err(index))
    }

    fn awaits_prompt_logprobs(&self, index: usize) -> bool {
        self.lock().choice(index).is_some_and(choice::Choice::awaits_prompt_logprobs)
    }

    fn restart(&self, index: usize) -> bool {
        self.lock().restart(index)
    }

    fn take_prefill(&self, py: Python<'_>, index: usize, decoder: &str, messages: Vec<Vec<u8>>) -> PyResult<()> {
        let taken = self.lock().take_prefill(index, decoder_named(decoder)?, &messages);
        self.flush(py);
        taken.map_err(|status| PyValueError::new_err(status.message))
    }

    #[getter]
    fn has_begun(&self) -> bool {
        self.lock().has_begun()
    }

    #[getter]
    fn usage(&self) -> (usize, usize, usize) {
        let usage = self.lock().usage();
        (usage.prompt, usage.cached, usage.completion)
    }

    #[getter]
    fn timing(&self) -> Option<(f64, f64)> {
        self.lock().timing().map(|(wait, span)| (wait.as_secs_f64(), span.as_secs_f64()))
    }
}

impl Reply {
    pub fn lock(&self) -> MutexGuard<'_, reply::Reply> {
        self.inner.lock()
    }

    /// Writes the events that are due. No lock is held meanwhile, since a full transport calls `pause`.
    pub fn flush(&self, py: Python<'_>) {
        // A transport refuses writes once its client has left, and the request is then being cancelled.
        _ = self.try_flush(py);
    }

    fn try_flush(&self, py: Python<'_>) -> PyResult<()> {
        let mut outlet_guard = self.outlet.lock();
        let Some(outlet) = outlet_guard.as_mut() else { return Ok(()) };
        let framed = self.lock().take_events(|events, last| match outlet.chunked {
            true => http_chunk(py, events, last),
            false => Ok(PyBytes::new(py, events)),
        });
        let Some(mut data) = framed.transpose()? else { return Ok(()) };
        let (write, head) = (outlet.write.clone_ref(py), outlet.head.take());
        drop(outlet_guard);
        if let Some(head) = head {
            data = PyBytes::new(py, &[head.bind(py).call0()?.extract::<&[u8]>()?, data.as_bytes()].concat());
        }
        write.call1(py, (data,)).map(drop)
    }
}

fn http_chunk<'py>(py: Python<'py>, data: &[u8], last: bool) -> PyResult<Bound<'py, PyBytes>> {
    let digits = (usize::BITS - data.len().leading_zeros()).div_ceil(4) as usize;
    let tail: &[u8] = if last { b"\r\n0\r\n\r\n" } else { b"\r\n" };
    PyBytes::new_with(py, digits + 2 + data.len() + tail.len(), |mut out| {
        use std::io::Write;
        write!(out, "{:x}\r\n", data.len())?;
        out.write_all(data)?;
        Ok(out.write_all(tail)?)
    })
}

pub fn decoder_named(name: &str) -> PyResult<Box<dyn Decoder>> {
    dialects::decoder(name).ok_or_else(|| PyValueError::new_err(format!("no decoder is named {name:?}")))
}
