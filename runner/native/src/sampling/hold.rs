//! The grammars of which a text must follow one.

use super::grammar::Grammar;
use crate::{Result, ensure};

const STUCK: &str = "The tools' schemas can't be enforced. Simplify them.";

pub struct Hold<'a> {
    /// Those that the text has followed so far.
    pub grammars: Vec<Grammar<'a>>,
    /// They allow more, but only the model's own first choice leads there.
    pub spares: Vec<Grammar<'a>>,
}

impl<'a> Hold<'a> {
    pub fn new(grammars: Vec<Grammar<'a>>) -> Self {
        Self { grammars, spares: Vec::new() }
    }

    pub fn finished(&self) -> bool {
        self.grammars.iter().chain(&self.spares).all(Grammar::finished)
    }

    /// A bit for each id that may come next.
    pub fn allowed(&mut self) -> Result<Vec<u8>> {
        let mut allowed = self.grammars[0].allowed()?;
        for grammar in &mut self.grammars[1..] {
            allowed.iter_mut().zip(grammar.allowed()?).for_each(|(bits, more)| *bits |= more);
        }
        Ok(allowed)
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        if let ([only], []) = (&mut self.grammars[..], &self.spares[..]) {
            return only.advance(token);
        }
        self.grammars.retain_mut(|grammar| grammar.takes(token));
        self.spares.retain_mut(|grammar| grammar.takes(token));
        if self.grammars.is_empty() {
            self.grammars = std::mem::take(&mut self.spares);
        }
        ensure!(!self.grammars.is_empty(), Usage, "{STUCK}");
        Ok(())
    }
}
