//! Tokens to text as they arrive, holding back half a character and what may become a stop string.

use std::collections::BTreeSet;

use super::tokenizer::Tokenizer;
use crate::Result;

/// Decodes each token after the one before it, since SentencePiece drops a text's leading space.
pub struct Detokenizer<'a> {
    tokenizer: &'a Tokenizer,
    /// The special tokens that give text.
    special: BTreeSet<u32>,
    shown: Vec<u32>,
    held: Vec<u32>,
}

impl<'a> Detokenizer<'a> {
    pub fn new(tokenizer: &'a Tokenizer, preceding: &[u32], special: BTreeSet<u32>) -> Self {
        let shown = preceding[preceding.len().saturating_sub(8)..].to_vec();
        Self { tokenizer, special, shown, held: Vec::new() }
    }

    pub fn push(&mut self, token: u32) -> Result<String> {
        self.held.push(token);
        let text = self.rest()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.shown = std::mem::take(&mut self.held);
        Ok(text)
    }

    /// The text of the tokens that are held back.
    pub fn rest(&self) -> Result<String> {
        let shown = self.tokenizer.decode(&self.shown, &self.special)?;
        let whole = self.tokenizer.decode(&[&self.shown[..], &self.held].concat(), &self.special)?;
        // One stray byte makes a byte-fallback decoder give up on the good bytes before it too.
        whole
            .strip_prefix(&shown)
            .map_or_else(|| self.tokenizer.decode(&self.held, &self.special), |rest| Ok(rest.to_owned()))
    }
}

pub struct StopStrings<'a> {
    pub found: bool,
    stops: &'a [String],
    held: String,
    /// For each held byte.
    visible: Vec<bool>,
}

impl<'a> StopStrings<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        Self { found: false, stops, held: String::new(), visible: Vec::new() }
    }

    /// The text that is now sure to come before any stop string.
    ///
    /// A special token's text isn't `visible`: it can complete a stop string, but is never returned.
    pub fn push(&mut self, text: &str, visible: bool) -> String {
        if self.found {
            return String::new();
        }
        self.held += text;
        self.visible.resize(self.held.len(), visible);
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let undecided =
            || starts.find(|&start| self.stops.iter().any(|stop| stop.starts_with(&self.held[start..])));
        let end = found.or_else(undecided).unwrap_or(self.held.len());
        self.found = found.is_some();
        self.release(end)
    }

    /// What was held back in vain.
    pub fn finish(&mut self) -> String {
        self.release(if self.found { 0 } else { self.held.len() })
    }

    fn release(&mut self, end: usize) -> String {
        let visible = self.held[..end].char_indices().filter(|&(at, _)| self.visible[at]);
        let text = visible.map(|(_, letter)| letter).collect();
        self.held.drain(..end);
        self.visible.drain(..end);
        text
    }
}
