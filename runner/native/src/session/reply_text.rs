//! A reply's tokens as text: decoded, cut at a stop string, and split into reasoning and answer.

use std::collections::BTreeSet;

use crate::Result;
use crate::sampling::options::Options;
use crate::text::reasoning::{Phase, Splitter};
use crate::text::streaming::{Detokenizer, StopStrings};
use crate::text::tokenizer::Tokenizer;

pub struct ReplyText<'a> {
    pub text: String,
    pub reasoning: String,
    tokenizer: &'a Tokenizer,
    /// Special tokens that aren't shown may still matter: as the reasoning's tags, or as part of a stop string.
    tags: BTreeSet<u32>,
    in_stops: BTreeSet<u32>,
    detokenizer: Detokenizer<'a>,
    stops: StopStrings<'a>,
    splitter: Splitter<'a>,
}

impl<'a> ReplyText<'a> {
    /// `preceding` are the ids of a text that the reply continues.
    pub fn new(tokenizer: &'a Tokenizer, options: &'a Options, phase: Phase, preceding: &[u32]) -> Self {
        let (conventions, none) = (&tokenizer.chat.conventions, &BTreeSet::new());
        let shown = match (options.skip_special_tokens, options.tools.is_empty()) {
            (Some(false), _) => tokenizer.hidden(),
            (_, false) => &conventions.call_marks,
            _ => none,
        };
        let tags = if phase == Phase::Answer { none } else { &conventions.reasoning_marks } - shown;
        Self {
            text: String::new(),
            reasoning: String::new(),
            in_stops: &tokenizer.special_tokens_in(&options.stop) - shown,
            detokenizer: Detokenizer::new(tokenizer, preceding, shown | &tags),
            stops: StopStrings::new(&options.stop),
            splitter: Splitter::new(&conventions.reasoning, phase, options.is_constrained()),
            tokenizer,
            tags,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stops.found
    }

    /// The reasoning and the answer that this token makes certain.
    pub fn push(&mut self, token: u32) -> Result<(String, String)> {
        let is_tag = self.tags.contains(&token);
        let text = if self.in_stops.contains(&token) && !(is_tag && self.splitter.phase != Phase::Answer) {
            self.stops.push(&self.tokenizer.vocabulary.token_text(token), false)
        } else if is_tag && self.splitter.phase == Phase::Answer {
            String::new()
        } else {
            self.stops.push(&self.detokenizer.push(token)?, true)
        };
        let (reasoning, text) = self.splitter.push(&text);
        Ok(self.add(reasoning, text))
    }

    /// What was still held back.
    pub fn finish(&mut self) -> Result<(String, String)> {
        let rest = self.stops.push(&self.detokenizer.rest()?, true) + &self.stops.finish();
        let (reasoning, text) = self.splitter.push(&rest);
        let (more_reasoning, more_text) = self.splitter.finish();
        Ok(self.add(reasoning + more_reasoning, text + more_text))
    }

    fn add(&mut self, reasoning: String, text: String) -> (String, String) {
        self.reasoning += &reasoning;
        self.text += &text;
        (reasoning, text)
    }
}
