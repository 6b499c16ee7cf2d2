//! What a choice has produced and not yet sent.
//!
//! A whole reply is one delta that was never sent. So is the backlog of a slow client, which
//! therefore costs a few bytes a token.

use crate::text::output::Piece;
use crate::wire::step::Logprob;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Content,
    Reasoning,
    /// The span holds the call's id, of this length, and then its name.
    Call(usize),
    Arguments,
}

#[derive(Default)]
pub struct Delta {
    text: String,
    /// What each stretch of `text` is, and where it ends.
    spans: Vec<(Kind, usize)>,
    pub logprobs: Vec<Logprob>,
    pub prompt_logprobs: Vec<Logprob>,
}

impl Delta {
    pub fn push(&mut self, piece: Piece) {
        let (kind, text) = match piece {
            Piece::Content(text) => (Kind::Content, text),
            Piece::Reasoning(text) => (Kind::Reasoning, text),
            Piece::Arguments(text) => (Kind::Arguments, text),
            Piece::Call { name, id } => {
                let id = id.unwrap_or_default();
                self.text.extend([id, name]);
                return self.spans.push((Kind::Call(id.len()), self.text.len()));
            }
        };
        if text.is_empty() {
            return;
        }
        self.text.push_str(text);
        match self.spans.last_mut() {
            Some((last, end)) if *last == kind => *end = self.text.len(),
            _ => self.spans.push((kind, self.text.len())),
        }
    }

    /// In order, with neighbours of one kind joined.
    pub fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        self.spans.iter().scan(0, |start, &(kind, end)| {
            let text = &self.text[std::mem::replace(start, end)..end];
            Some(match kind {
                Kind::Content => Piece::Content(text),
                Kind::Reasoning => Piece::Reasoning(text),
                Kind::Arguments => Piece::Arguments(text),
                Kind::Call(id_length) => {
                    let (id, name) = text.split_at(id_length);
                    Piece::Call { name, id: Some(id).filter(|id| !id.is_empty()) }
                }
            })
        })
    }

    /// Everything, for the APIs that parse nothing.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn has_pieces(&self) -> bool {
        !self.spans.is_empty()
    }

    pub fn clear(&mut self) {
        self.text.clear();
        self.spans.clear();
        self.logprobs.clear();
        self.prompt_logprobs.clear();
    }
}
