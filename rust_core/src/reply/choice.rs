//! The token loop. Each id is detokenized, checked for stops, parsed, and added to the choice's delta.

use std::sync::Arc;

use super::delta::Delta;
use crate::text::detokenizer::{Detokenizer, Specials};
use crate::text::output::{Parser, Piece};
use crate::text::stops::Stops;
use crate::text::vocabulary::Vocabulary;
use crate::wire::status::Status;
use crate::wire::step::{End, Logprob, Step};

/// What all the choices of one request go by.
pub struct Rules {
    pub vocabulary: Arc<Vocabulary>,
    pub specials: Specials,
    pub stops: Stops,
    pub stop_ids: Vec<u32>,
    /// Whether the stop string or token is part of the text.
    pub keep_stop: bool,
    pub min_tokens: usize,
    pub max_tokens: usize,
    /// How many alternatives to give with each logprob, if logprobs are wanted.
    pub logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    pub parser: Option<Parser>,
}

#[derive(Clone)]
pub struct Prompt {
    pub ids: Arc<Vec<u32>>,
    /// The output carries on the prompt's text, rather than opening a new message.
    pub continued: bool,
    /// Text to send ahead of the output.
    pub echo: Arc<str>,
    /// The worker expands image placeholders, so only it knows the length.
    pub counted_by_worker: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    /// A stop token or the model's own end. Not every engine sends the token.
    Token(Option<u32>),
    Text(String),
    Length,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
}

pub struct Choice {
    pub index: usize,
    pub prompt: Prompt,
    /// The prompt of several choices counts once, with the first.
    pub first_of_prompt: bool,
    pub delta: Delta,
    rules: Arc<Rules>,
    detokenizer: Detokenizer,
    stops: Stops,
    parser: Option<Parser>,
    token_text: String,
    in_markup: bool,
    ids: Vec<u32>,
    sent_ids: usize,
    usage: Usage,
    calls: usize,
    awaits_prompt_logprobs: bool,
    cached_is_final: bool,
    /// Why the text ended. The engine's last message, with its counts, may still be on the way.
    ended: Option<Finish>,
    settled: bool,
}

impl Choice {
    pub fn new(rules: Arc<Rules>, prompt: Prompt, index: usize, first_of_prompt: bool) -> Self {
        let context = if prompt.continued { prompt.ids.as_slice() } else { &[] };
        let mut delta = Delta::default();
        delta.push(Piece::Content(&prompt.echo));
        Self {
            index,
            first_of_prompt,
            delta,
            detokenizer: Detokenizer::new(rules.vocabulary.clone(), rules.specials.clone(), context),
            stops: rules.stops.clone(),
            parser: rules.parser.clone(),
            token_text: String::new(),
            in_markup: false,
            ids: Vec::new(),
            sent_ids: 0,
            usage: Usage { prompt: prompt.ids.len(), ..Usage::default() },
            calls: 0,
            awaits_prompt_logprobs: rules.prompt_logprobs,
            cached_is_final: false,
            ended: (rules.max_tokens == 0).then_some(Finish::Length),
            settled: false,
            prompt,
            rules,
        }
    }

    /// The same choice, with nothing generated.
    pub fn restarted(&self) -> Self {
        Self::new(self.rules.clone(), self.prompt.clone(), self.index, self.first_of_prompt)
    }

    /// Takes what a step says about the prompt.
    pub fn take_prompt_facts(&mut self, step: &mut Step) {
        if self.prompt.counted_by_worker && step.prompt_tokens > 0 {
            self.usage.prompt = step.prompt_tokens as usize;
        }
        if !self.cached_is_final {
            self.usage.cached = self.usage.cached.max(step.cached_tokens as usize).min(self.usage.prompt);
        }
        let has_one_token = self.prompt.ids.len() == 1 && !self.prompt.counted_by_worker; // and so nothing to score
        if self.awaits_prompt_logprobs && (has_one_token || !step.prompt_logprobs.is_empty()) {
            self.awaits_prompt_logprobs = false;
            let mut logprobs = std::mem::take(&mut step.prompt_logprobs);
            if let Some(&id) = self.prompt.ids.first() {
                // Engines leave the first token out, or give it a value that means nothing.
                let listed = usize::from(logprobs.len() >= self.prompt.ids.len());
                logprobs.splice(..listed, [Logprob { id, value: None, top: Vec::new() }]);
            }
            self.delta.prompt_logprobs = logprobs.into_iter().map(|logprob| self.ranked(logprob)).collect();
        }
    }

    /// The prefill worker has said what was cached. A decode worker may count all that it was handed.
    pub fn end_prefill(&mut self) {
        self.cached_is_final = true;
    }

    /// Takes a step's tokens, up to the one that ends the text.
    pub fn take_tokens(&mut self, step: Step) -> Result<(), Status> {
        let wants_logprobs = self.rules.logprobs.is_some() && self.ended.is_none();
        if wants_logprobs && step.logprobs.len() != step.ids.len() {
            let (logprobs, tokens) = (step.logprobs.len(), step.ids.len());
            return Err(Status::broken(format!("the worker sent {logprobs} logprobs for {tokens} tokens")));
        }
        let mut logprobs = step.logprobs.into_iter();
        for id in step.ids {
            if self.ended.is_some() {
                // One token too many is what was asked for when none was wanted.
                self.settled |= self.rules.max_tokens > 0;
                break;
            }
            if wants_logprobs && let Some(logprob) = logprobs.next() {
                let logprob = self.ranked(logprob);
                self.delta.logprobs.push(logprob);
            }
            self.take_token(id);
        }
        if let Some(end) = step.end {
            self.end(if end == End::Stop { Finish::Token(None) } else { Finish::Length });
            self.settled = true;
        }
        Ok(())
    }

    fn take_token(&mut self, id: u32) {
        self.ids.push(id);
        self.usage.completion += 1;
        let was_reasoning = self.is_reasoning();
        let is_stop = self.rules.stop_ids.contains(&id);
        if !is_stop || self.rules.keep_stop {
            self.token_text.clear();
            self.detokenizer.push(id, &mut self.token_text);
            self.in_markup = !self.stops.is_empty() && self.is_markup(id);
            if self.in_markup { self.take_markup() } else { self.take_text() }
        }
        self.usage.reasoning += usize::from(was_reasoning || self.is_reasoning());

        if self.parser.as_ref().is_some_and(Parser::is_done) {
            // A call too many has begun. As at a stop string, the engine would go on.
            self.ended = Some(Finish::Token(None));
            self.settled = true;
        } else if is_stop {
            let text = self.rules.vocabulary.bytes(id);
            let named = self.stops.contains(text).then(|| Finish::Text(String::from_utf8_lossy(text).into_owned()));
            self.end(named.unwrap_or(Finish::Token(Some(id))));
        } else if self.ids.len() >= self.rules.max_tokens {
            self.end(Finish::Length);
        }
    }

    /// Whether the token is a special one that shows only for the parser's sake, or follows one within a marker such
    /// as `<|channel|>final<|message|>`. No client sees that text, so a stop like `end` must not match in it.
    fn is_markup(&self, id: u32) -> bool {
        let (Some(parser), Specials::SkipExcept(_)) = (&self.parser, &self.rules.specials) else { return false };
        if self.rules.vocabulary.is_special(id) {
            !self.stops.mention(&self.token_text)
        } else {
            self.in_markup && parser.continues_marker(&self.token_text)
        }
    }

    fn take_markup(&mut self) {
        let mut emit = |text: &str| parse(&mut self.parser, &mut self.delta, &mut self.calls, Some(text));
        self.stops.finish(&mut emit);
        emit(&self.token_text);
    }

    fn take_text(&mut self) {
        let armed = self.ids.len() >= self.rules.min_tokens;
        let emit = |text: &str| parse(&mut self.parser, &mut self.delta, &mut self.calls, Some(text));
        if let Some(stop) = self.stops.push(&self.token_text, armed, emit) {
            self.ended = Some(Finish::Text(stop.to_owned()));
            // The engine knows nothing of this stop, so there is no last message to wait for.
            self.settled = true;
            parse(&mut self.parser, &mut self.delta, &mut self.calls, None);
        }
    }

    /// Flushes each stage into the next.
    fn end(&mut self, finish: Finish) {
        if self.ended.is_none() {
            self.token_text.clear();
            self.detokenizer.finish(&mut self.token_text);
            self.take_text();
        }
        if self.ended.is_none() {
            self.stops.finish(|text| parse(&mut self.parser, &mut self.delta, &mut self.calls, Some(text)));
            parse(&mut self.parser, &mut self.delta, &mut self.calls, None);
            self.ended = Some(finish);
        }
    }

    /// The engine's stream broke. That harms nothing if the text had ended.
    pub fn settle(&mut self) -> bool {
        self.settled |= self.ended.is_some();
        self.settled
    }

    /// Likeliest first. vLLM puts the sampled token first, whatever its rank.
    fn ranked(&self, mut logprob: Logprob) -> Logprob {
        logprob.top.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        logprob.top.truncate(self.rules.logprobs.unwrap_or(0));
        logprob
    }

    fn is_reasoning(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_reasoning)
    }

    pub fn finish(&self) -> Option<&Finish> {
        self.ended.as_ref().filter(|_| self.settled)
    }

    /// The model ended its turn after writing whole calls.
    pub fn ends_in_calls(&self) -> bool {
        self.calls > 0 && !self.call_is_unfinished() && matches!(self.ended, Some(Finish::Token(_)))
    }

    pub fn call_is_unfinished(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::call_is_unfinished)
    }

    pub fn awaits_prompt_logprobs(&self) -> bool {
        self.awaits_prompt_logprobs
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The ids that `delta` was made from.
    pub fn unsent_ids(&self) -> &[u32] {
        &self.ids[self.sent_ids..]
    }

    pub fn mark_sent(&mut self) {
        self.sent_ids = self.ids.len();
        self.delta.clear();
    }
}

/// Passes text through the parser, if there is one, into the delta. `None` is the end of the text.
fn parse(parser: &mut Option<Parser>, delta: &mut Delta, calls: &mut usize, text: Option<&str>) {
    let emit = &mut |piece: Piece| {
        *calls += usize::from(matches!(piece, Piece::Call { .. }));
        delta.push(piece);
    };
    match (parser, text) {
        (Some(parser), Some(text)) => parser.push(text, emit),
        (Some(parser), None) => parser.finish(emit),
        (None, text) => emit(Piece::Content(text.unwrap_or_default())),
    }
}

impl Usage {
    pub fn of(choices: &[Choice]) -> Self {
        choices.iter().fold(Self::default(), |mut total, choice| {
            total.completion += choice.usage.completion;
            total.reasoning += choice.usage.reasoning;
            if choice.first_of_prompt {
                total.prompt += choice.usage.prompt;
                total.cached += choice.usage.cached;
            }
            total
        })
    }
}
