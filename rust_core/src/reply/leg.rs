//! One call to one worker, feeding one choice. A retried or migrated choice gets a new leg.

use std::time::{Duration, Instant};

use super::Reply;
use crate::wire::dialects::Decoder;
use crate::wire::status::Status;

/// How a leg ended for its choice.
#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub status: Status,
    /// The worker does not know yet, and must be told to stop.
    pub worker_running: bool,
}

pub struct Leg {
    decoder: Box<dyn Decoder>,
    index: usize,
    /// A leg that resumes a reply has a longer prompt than the client's, and says nothing true of it.
    resumed: bool,
    owes_prompt_logprobs: bool,
    has_tokens: bool,
    heard_at: Instant,
}

impl Leg {
    pub fn new(decoder: Box<dyn Decoder>, reply: &Reply, index: usize, owes_prompt_logprobs: bool) -> Self {
        let resumed = reply.choice(index).is_some_and(|choice| !choice.ids().is_empty());
        Self { decoder, index, resumed, owes_prompt_logprobs, has_tokens: false, heard_at: Instant::now() }
    }

    pub fn has_tokens(&self) -> bool {
        self.has_tokens
    }

    pub fn on_message(&mut self, reply: &mut Reply, message: &[u8], now: Instant) -> Option<Outcome> {
        match self.take(reply, message, now) {
            Ok(outcome) => outcome,
            Err(failure) => Some(self.on_break(reply, failure, true)),
        }
    }

    fn take(&mut self, reply: &mut Reply, message: &[u8], now: Instant) -> Result<Option<Outcome>, Status> {
        let mut step = self.decoder.decode(message)?;
        let (worker_running, has_tokens) = (step.end.is_none(), !step.ids.is_empty());
        let done = Some(Outcome { status: Status::ok(), worker_running });
        let Some(choice) = reply.live_choice(self.index) else { return Ok(done) };

        if !self.resumed {
            choice.take_prompt_facts(&mut step);
        }
        let owes = self.owes_prompt_logprobs && choice.awaits_prompt_logprobs();
        if owes && !worker_running {
            return Err(Status::broken("the worker sent no logprobs for the prompt"));
        }
        choice.take_tokens(step)?;
        let finished = choice.finish().is_some() && !owes;
        if has_tokens {
            (self.has_tokens, self.heard_at) = (true, now);
            reply.note_tokens(now);
        }
        if has_tokens || finished {
            reply.publish(self.index);
        }
        Ok(done.filter(|_| finished))
    }

    /// The call ended, or must be ended, before the worker's last message.
    pub fn on_break(&self, reply: &mut Reply, status: Status, worker_running: bool) -> Outcome {
        let harmless = reply
            .live_choice(self.index)
            .is_none_or(|choice| !(self.owes_prompt_logprobs && choice.awaits_prompt_logprobs()) && choice.settle());
        let status = if harmless {
            reply.publish(self.index);
            Status::ok()
        } else if status.code == Status::OK {
            Status::broken("the worker ended its stream in mid-reply")
        } else {
            status
        };
        Outcome { status, worker_running }
    }

    /// Why the worker has been silent for too long, if it has.
    pub fn overdue(&self, now: Instant, first_token: Duration, stall: Duration) -> Option<Status> {
        let (limit, awaited) = if self.has_tokens { (stall, "further") } else { (first_token, "first") };
        let message = || format!("no {awaited} token came within {} s", limit.as_secs_f64());
        (now.saturating_duration_since(self.heard_at) > limit)
            .then(|| Status::new(Status::DEADLINE_EXCEEDED, message()))
    }
}
