//! Splits a reply into its reasoning and its answer, as the text arrives.
//!
//! Reasoning is a block between two tags, at the start of the reply. The white space around it is dropped.

use super::chat::ReasoningFormat;
use super::{lstrip, rstrip};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// A block may still open.
    Start,
    /// In the block, before its first word.
    Opened,
    Reasoning,
    /// Before the answer's first word.
    Closed,
    Answer,
}

pub struct Splitter<'a> {
    pub phase: Phase,
    form: &'a ReasoningFormat,
    /// The answer starts with the token after the closing tag, as its constraint does.
    constrained: bool,
    /// White space and the start of a tag, until the next text shows what they are.
    held: String,
}

impl<'a> Splitter<'a> {
    pub fn new(form: &'a ReasoningFormat, phase: Phase, constrained: bool) -> Self {
        Self { phase, form, constrained, held: String::new() }
    }

    pub fn is_inside(&self) -> bool {
        matches!(self.phase, Phase::Opened | Phase::Reasoning)
    }

    /// The reasoning and the answer that are now certain.
    pub fn push(&mut self, text: &str) -> (String, String) {
        let (whole, ReasoningFormat { opening, closing, .. }) =
            (std::mem::take(&mut self.held) + text, self.form);
        if self.phase == Phase::Start {
            if let Some(rest) = lstrip(&whole).strip_prefix(opening) {
                self.phase = Phase::Opened;
                return self.push(rest);
            }
            if opening.starts_with(lstrip(&whole)) {
                self.held = whole;
                return Default::default();
            }
            self.phase = Phase::Answer;
        }
        let text = if matches!(self.phase, Phase::Opened | Phase::Closed) { lstrip(&whole) } else { &whole };
        if !self.is_inside() {
            self.phase = if text.is_empty() { self.phase } else { Phase::Answer };
            return (String::new(), text.into());
        }
        if let Some((reasoning, rest)) = text.split_once(closing) {
            self.phase = if self.constrained { Phase::Answer } else { Phase::Closed };
            let answer = if self.constrained { String::new() } else { self.push(rest).1 };
            return (rstrip(reasoning).into(), answer);
        }
        let before_tag = closing.char_indices().rev().find_map(|(end, _)| text.strip_suffix(&closing[..end]));
        let certain = rstrip(before_tag.unwrap_or(text));
        self.phase = if certain.is_empty() { self.phase } else { Phase::Reasoning };
        self.held = text[certain.len()..].into();
        (certain.into(), String::new())
    }

    /// The reasoning and the answer that were held back when the reply ended.
    pub fn finish(&self) -> (&str, &str) {
        if self.is_inside() { (rstrip(&self.held), "") } else { ("", &self.held) }
    }
}

/// A reply's first phase. A template may end by opening the block, or by closing an empty one.
///
/// `begun` is the text of a message that the reply continues.
pub fn phase_after(form: &ReasoningFormat, prompt_end: &str, begun: &str) -> Phase {
    if !lstrip(begun).is_empty() {
        let is_open = !begun.contains(&form.closing) && lstrip(begun).starts_with(&form.opening);
        return if is_open { Phase::Reasoning } else { Phase::Answer };
    }
    match rstrip(prompt_end) {
        end if end.ends_with(&form.opening) => Phase::Opened,
        end if end.ends_with(&form.closing) => Phase::Answer,
        _ => Phase::Start,
    }
}
