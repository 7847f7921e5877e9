//! Holds this runtime's template engine and tokenizer to the ids that Python gave when it wrote the pack.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::messages::Message;
use super::tokenizer::{Extras, Tokenizer};
use crate::{Result, error};

/// Either a text to complete, or messages to answer. qnn_llama/text/checks.py makes them.
#[derive(Deserialize)]
pub struct TextCheck {
    name: String,
    text: Option<String>,
    messages: Vec<Message>,
    tools: Vec<Value>,
    template_args: Map<String, Value>,
    date: i64,
    ids: Vec<u32>,
}

impl TextCheck {
    pub fn has_tools(&self) -> bool {
        !self.tools.is_empty()
    }

    pub fn verify(&self, tokenizer: &Tokenizer) -> Result<()> {
        let (template_args, date) = (Some(&self.template_args), Some(self.date));
        let extras = Extras { tools: &self.tools, template_args, date, ..Extras::default() };
        let ids = match &self.text {
            Some(text) => tokenizer.encode_prompt(text),
            None => tokenizer.encode_chat(&self.messages, true, extras),
        };
        let problem = match ids {
            Ok(ids) if ids == self.ids => return Ok(()),
            Ok(ids) => {
                let same = ids.iter().zip(&self.ids).take_while(|(ours, theirs)| ours == theirs).count();
                let [ours, theirs] = [&ids, &self.ids].map(|ids| {
                    let around = ids.iter().skip(same.saturating_sub(4)).take(12);
                    tokenizer.vocabulary.decode(around.copied()).unwrap_or_default()
                });
                format!("it gives {ours:?} where Python gives {theirs:?}")
            }
            Err(cause) => cause.message.split(". Change them").next().unwrap_or_default().to_owned(),
        };
        Err(error!(
            Pack,
            "This runtime would give the model other tokens than Python does for {}: {problem}. Rewrite that part \
             of the chat template, or use another with `export --tokenizer`, and pack again.",
            self.name
        ))
    }
}
