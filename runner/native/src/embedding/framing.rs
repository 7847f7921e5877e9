//! Texts to the ids that the model reads: after their prompt, cut to length, and between its special tokens.

use crate::files::pooling::{FIRST_TEXT, Pooling, Prompt, SECOND_TEXT};
use crate::text::messages::check_length;
use crate::text::vocabulary::Vocabulary;
use crate::{Result, ensure, error};

pub struct Framer<'a> {
    pub pooling: &'a Pooling,
    pub vocabulary: &'a Vocabulary,
    pub max_tokens: usize,
}

impl Framer<'_> {
    pub fn prompt(&self, name: Option<&str>) -> Result<Prompt> {
        let (prompts, default) = (&self.pooling.prompts, self.pooling.default_prompt.as_deref());
        let Some(name) = name.or(default) else { return Ok(Prompt::default()) };
        prompts.iter().find(|prompt| prompt.name == name).cloned().ok_or_else(|| {
            let names = Vec::from_iter(prompts.iter().map(|prompt| &*prompt.name)).join(", ");
            error!(Usage, "The model has no prompt {name:?}. Choose from {names}.")
        })
    }

    pub fn tokens(&self, text: &str, prompt: &str) -> Result<Vec<u32>> {
        check_length(text.len())?;
        self.vocabulary.encode(&self.vocabulary.plain, &[prompt, text].concat())
    }

    /// Each token's id and type, and how many were cut. `second` is empty unless the model reranks.
    pub fn frame(&self, first: &[u32], second: &[u32]) -> Result<(Vec<(u32, u32)>, usize)> {
        let template = &self.pooling.template;
        let room = self.max_tokens - template.iter().filter(|(token, _)| *token >= 0).count();
        let (mut framed, sizes) = (Vec::new(), longest_first(first.len(), second.len(), room));
        for &(token, kind) in template {
            let ids = match token {
                FIRST_TEXT => &first[..sizes.0],
                SECOND_TEXT => &second[..sizes.1],
                _ => &[token as u32],
            };
            framed.extend(ids.iter().map(|&id| (id, kind)));
        }
        ensure!(
            !framed.is_empty(),
            Usage,
            "A text is empty, and this model adds no token to it. Leave it out."
        );
        ensure!(
            framed.len() <= self.max_tokens,
            Pack,
            "The pack's template repeats a text. Export it again."
        );
        Ok((framed, first.len() + second.len() - sizes.0 - sizes.1))
    }
}

/// As the tokenizers library cuts a pair.
fn longest_first(first: usize, second: usize, room: usize) -> (usize, usize) {
    let shorter = first.min(second).min(room / 2);
    match first + second <= room {
        true => (first, second),
        false if first > second => (room - shorter, shorter),
        false => (shorter, room - shorter),
    }
}
