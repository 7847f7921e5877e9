//! The vocabulary as llguidance needs it: each token's bytes, and a way to tokenize the text that a grammar forces.

use std::sync::Arc;

use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizers::AddedVocabulary;

use super::tokenizer::Tokenizer;
use super::vocabulary::{Pipeline, TokenSet};
use crate::{Result, error};

struct Tokens {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
    /// Forced text continues the reply, so it gets no space in front. It knows no added tokens.
    continuing: Pipeline,
    plain_added: TokenSet,
}

impl Tokens {
    fn encode_continuation(&self, text: &str) -> Vec<u32> {
        let vocabulary = &self.tokenizer.vocabulary;
        let encode = |part: &str| vocabulary.encode(&self.continuing, part).unwrap_or_default();
        let (mut ids, mut done) = (Vec::new(), 0);
        for added in self.plain_added.text.find_iter(text) {
            ids.extend(encode(&text[done..added.start()]));
            ids.push(vocabulary.added_id(added.as_str()));
            done = added.end();
        }
        [ids, encode(&text[done..])].concat()
    }

    /// A control token's text must be spelled with other tokens.
    fn spelled(&self, token: u32) -> Vec<u32> {
        if !self.tokenizer.control().contains(&token) {
            return vec![token];
        }
        let text = self.tokenizer.vocabulary.token_text(token);
        text.chars().flat_map(|letter| self.encode_continuation(&letter.to_string())).collect()
    }
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let encode =
            |text: &str| self.encode_continuation(text).into_iter().flat_map(|id| self.spelled(id)).collect();
        self.trie.tokenize_with_greedy_fallback(bytes, encode)
    }
}

pub fn build(tokenizer: &Arc<Tokenizer>) -> Result<TokEnv> {
    let (vocabulary, stop_ids) = (&tokenizer.vocabulary, &tokenizer.chat.stop_ids);
    let stop_ids: Vec<_> = stop_ids.range(..vocabulary.size as u32).copied().collect();
    let first_stop = *stop_ids.first().ok_or_else(|| {
        error!(Usage, "A constraint needs an end token, and this model has none. Leave the constraint out.")
    })?;
    let spell = |id: u32| {
        let marker = tokenizer.control().contains(&id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
        marker.into_iter().chain(vocabulary.token_bytes(id)).collect()
    };
    let size = vocabulary.size as u32;
    let trie = TokTrie::from(&TokRxInfo::new(size, first_stop), &(0..size).map(spell).collect::<Vec<_>>());
    let continuing = Pipeline {
        added: AddedVocabulary::new(),
        normalizer: without_space(&vocabulary.plain.normalizer)?,
        pre_tokenizer: without_space(&vocabulary.plain.pre_tokenizer)?,
    };
    let plain = vocabulary.added.keys().copied().filter(|id| !tokenizer.hidden().contains(id));
    let plain_added = TokenSet::new(plain.collect(), vocabulary)
        .map_err(|cause| error!(Pack, "The tokenizer's added tokens can't be searched for: {cause}."))?;
    let trie = trie.with_eos_tokens(&stop_ids);
    Ok(Arc::new(Tokens { trie, tokenizer: tokenizer.clone(), continuing, plain_added }))
}

/// A normalizer or pre-tokenizer that puts no space before a text.
fn without_space<T: Serialize + DeserializeOwned>(part: &T) -> Result<T> {
    fn edit(step: &mut Value) {
        for (key, value) in step.as_object_mut().into_iter().flatten() {
            match key.as_str() {
                "prepend" => *value = "".into(),
                "prepend_scheme" => *value = "never".into(),
                "add_prefix_space" => *value = false.into(),
                _ => value.as_array_mut().into_iter().flatten().for_each(edit),
            }
        }
    }
    let edited = serde_json::to_value(part).and_then(|mut value| {
        edit(&mut value);
        serde_json::from_str(&value.to_string())
    });
    edited.map_err(|cause| error!(Internal, "The tokenizer can't be copied: {cause}."))
}
