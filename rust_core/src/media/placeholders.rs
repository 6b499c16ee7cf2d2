//! Replaces each image's one placeholder token with the tokens that the model reads for it.

use super::Error;

/// An offset and a length.
pub type Run = (usize, usize);

pub struct Expander {
    pub placeholder: u32,
    /// The token whose embeddings the image's features replace.
    pub image_token: u32,
    /// The tokens for one, two, three... newlines. A replacement is defined as text, so newlines at its
    /// edges join those beside it.
    pub newlines: Vec<u32>,
}

impl Expander {
    /// The expanded ids, and each image's runs of the image token in them.
    pub fn expand(&self, ids: &[u32], replacements: &[&[u32]]) -> Result<(Vec<u32>, Vec<Vec<Run>>), Error> {
        let texts: Vec<_> = ids.split(|&id| id == self.placeholder).collect();
        if texts.len() != replacements.len() + 1 {
            return Err(Error::PlaceholderCount { placeholders: texts.len() - 1, images: replacements.len() });
        }
        let mut expanded = Vec::with_capacity(ids.len() + replacements.iter().map(|ids| ids.len()).sum::<usize>());
        let mut runs = Vec::with_capacity(replacements.len());
        expanded.extend_from_slice(texts[0]);
        for (replacement, text) in replacements.iter().zip(&texts[1..]) {
            let start = self.append(&mut expanded, replacement);
            runs.push(self.runs_from(start, &expanded));
            self.append(&mut expanded, text);
        }
        Ok((expanded, runs))
    }

    /// Returns where the part of `more` after the seam starts.
    fn append(&self, ids: &mut Vec<u32>, mut more: &[u32]) -> usize {
        let newlines_in = |id: &u32| self.newlines.iter().position(|other| other == id).map(|index| index + 1);
        let before: Vec<_> = ids.iter().rev().map_while(newlines_in).collect();
        let after: Vec<_> = more.iter().map_while(newlines_in).collect();
        if !before.is_empty() && !after.is_empty() {
            ids.truncate(ids.len() - before.len());
            more = &more[after.len()..];
            let mut left: usize = before.iter().chain(&after).sum();
            while left > 0 {
                let taken = left.min(self.newlines.len());
                ids.push(self.newlines[taken - 1]);
                left -= taken;
            }
        }
        ids.extend_from_slice(more);
        ids.len() - more.len()
    }

    fn runs_from(&self, mut offset: usize, ids: &[u32]) -> Vec<Run> {
        let mut runs = Vec::new();
        for same in ids[offset..].chunk_by(|a, b| a == b) {
            if same[0] == self.image_token {
                runs.push((offset, same.len()));
            }
            offset += same.len();
        }
        runs
    }
}
