//! Holds tool calls to their schemas: from the start of an answer that must be one, or else from where one opens.
//!
//! Mirrors runner/sampling/calls.py, which explains the tight and the loose grammar.

use regex::{Regex, escape};
use serde_json::{Map, Value};

use super::call_rules::{CallRules, fill};
use super::grammar::{Grammar, Grammars};
use super::hold::Hold;
use super::options::Options;
use crate::text::chat::CallGrammar;
use crate::text::rstrip;
use crate::text::tokenizer::Tokenizer;
use crate::text::tool_calls::split_calls;
use crate::{Result, error};

/// A tool's name may be part of what opens a call.
const MAX_OPENING_TOKENS: usize = 128;

/// They take a while, so they are only asked for once there is a call.
pub type LazyGrammars<'a> = Box<dyn Fn() -> Result<&'a Grammars> + 'a>;

pub struct Calls<'a> {
    tokenizer: &'a Tokenizer,
    grammars: LazyGrammars<'a>,
    schemas: Map<String, Value>,
    forms: &'a [CallGrammar],
    opens: Vec<Regex>,
    /// Since the last call ended, or since this one opened.
    tokens: Vec<u32>,
}

impl<'a> Calls<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        grammars: LazyGrammars<'a>,
        schemas: Map<String, Value>,
    ) -> Result<Self> {
        let forms = &tokenizer.chat.conventions.call_grammars;
        let names = Vec::from_iter(schemas.keys().map(|name| escape(name))).join("|");
        let opens = forms.iter().map(|form| Regex::new(&fill(&form.opens, &[("names", &names)])));
        let opens = (opens.collect::<std::result::Result<_, _>>())
            .map_err(|cause| error!(Usage, "The tools' names can't be searched for: {cause}. Give fewer."))?;
        Ok(Self { tokenizer, grammars, schemas, forms, opens, tokens: Vec::new() })
    }

    /// What holds the whole answer, if it is or may be a call.
    pub fn hold(&self, options: &Options) -> Result<Option<Hold<'a>>> {
        let all = |loose| self.forms.iter().map(move |form| self.grammar(form, loose, false));
        if options.must_call() {
            let tight =
                all(false).next().ok_or_else(|| error!(Pack, "The pack has no grammar of calls."))??;
            return Ok(Some(Hold { grammars: vec![tight], spares: all(true).collect::<Result<_>>()? }));
        }
        if options.tool_choice.is_none() || options.json_schema.is_none() {
            return Ok(None);
        }
        // The schema is for the final answer, which may need calls first.
        let grammars = [Grammar::new((self.grammars)()?, options)].into_iter().chain(all(false));
        Ok(Some(Hold {
            grammars: grammars.collect::<Result<_>>()?,
            spares: all(true).collect::<Result<_>>()?,
        }))
    }

    /// Takes a token of free text. Returns what holds the rest of the call that it opens.
    pub fn watch(&mut self, token: u32) -> Option<Hold<'a>> {
        self.tokens.push(token);
        self.tokens.drain(..self.tokens.len().saturating_sub(MAX_OPENING_TOKENS));
        let texts = Vec::from_iter(self.tokens.iter().map(|&id| self.tokenizer.vocabulary.token_text(id)));
        let text = texts.concat();
        let mut forms = self.forms.iter().zip(&self.opens);
        let (form, mut skipped) = forms.find_map(|(form, opens)| Some((form, opens.find(&text)?.start())))?;
        let (mut first, mut opening) = (0, std::mem::take(&mut self.tokens));
        while skipped >= texts.get(first)?.len() {
            (first, skipped) = (first + 1, skipped - texts[first].len());
        }
        // If it can't be held, the call is still checked when it ends.
        let (tight, loose) = (self.grammar(form, false, false).ok()?, self.grammar(form, true, true).ok()?);
        let mut hold = Hold { grammars: vec![tight], spares: vec![loose] };
        opening.drain(..first);
        if skipped > 0 {
            opening.splice(..1, (self.grammars)().ok()?.encode(&texts[first][skipped..]));
        }
        self.tokens = Some(opening).filter(|opening| opening.iter().all(|&id| hold.advance(id).is_ok()))?;
        Some(hold)
    }

    /// Takes a token of the open call.
    pub fn follow(&mut self, token: u32) {
        self.tokens.push(token);
    }

    pub fn end(&mut self) {
        self.tokens.clear();
    }

    /// Whether the reply could end here, with a slip that the grammar lacks, such as a missing tag.
    pub fn may_stop(&self, is_whole: bool) -> Result<bool> {
        let (content, calls) = self.split(&self.text(&self.tokens)?)?;
        Ok(!calls.is_empty() && (!is_whole || content.is_empty()))
    }

    /// Whether the token is part of the last tag of a call in XML that fits, though it lacks another tag.
    pub fn is_closed_by(&self, token: u32) -> Result<bool> {
        let Some(end) = self.tokenizer.chat.conventions.calls.tags.last().map(|tag| tag.trim()) else {
            return Ok(false);
        };
        let text = self.text(&[&self.tokens[..], &[token]].concat())?;
        let mut halves = (1..=end.len()).rev().filter_map(|size| end.split_at_checked(size));
        let Some((_, rest)) = halves.find(|(start, _)| rstrip(&text).ends_with(start)) else {
            return Ok(false);
        };
        Ok(!self.may_stop(false)? && !self.split(&(rstrip(&text).to_owned() + rest))?.1.is_empty())
    }

    fn text(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, &self.tokenizer.chat.conventions.call_marks)
    }

    fn split(&self, text: &str) -> Result<(String, Vec<Value>)> {
        split_calls(text, &self.schemas, &self.tokenizer.chat.conventions.calls)
    }

    fn grammar(&self, form: &CallGrammar, loose: bool, other_keys: bool) -> Result<Grammar<'a>> {
        let shared = (self.grammars)()?;
        let compiles = |lark| Grammar::of_calls(shared, lark).is_ok();
        let rules = CallRules::new(form, other_keys, &compiles).of(&self.schemas);
        Grammar::of_calls(shared, if loose { &form.loose } else { &form.tight }.clone() + &rules)
    }
}
