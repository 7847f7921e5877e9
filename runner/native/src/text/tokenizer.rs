//! Text and conversations to ids and back. What a user writes never becomes a control token.
//!
//! Mirrors qnn_llama/text/tokenizer.py.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, Model};

use super::chat::{Chat, ToolsIn};
use super::jinja::{DATE, Template};
use super::messages::{Message, content, function, has_role, message};
use super::python_json::dump;
use super::tool_calls::write_calls;
use super::vocabulary::{Pipeline, TokenSet, Vocabulary};
use super::{pattern, rstrip};
use crate::{Result, ensure, error};

/// Digits pass unchanged through whatever a template does to a message: trim, tojson, upper.
static SECRET: LazyLock<String> = LazyLock::new(|| {
    [0, 1].map(|half| format!("{:015}", RandomState::new().hash_one(half) % 10u64.pow(15))).concat()
});
static ESCAPED: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("{}([0-9]{{7}})", *SECRET)));
/// Marks the end of a message that is to be continued.
static END: LazyLock<String> = LazyLock::new(|| SECRET.chars().rev().collect());
const SET_BY_THE_CALL: [&str; 3] = ["messages", "tools", "add_generation_prompt"];
/// Templates read a message's reasoning under the first two names, and clients also send the third.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// What a chat template gets beside the messages.
#[derive(Clone, Copy, Default)]
pub struct Extras<'a> {
    pub tools: &'a [Value],
    pub template_args: Option<&'a Map<String, Value>>,
    /// Leaves the last message open, for the model to go on with it.
    pub continue_final_message: bool,
    /// The `wall_clock` that strftime_now prints, by default the present.
    pub date: Option<i64>,
}

pub struct Tokenizer {
    pub vocabulary: Vocabulary,
    pub chat: Chat,
    template: Option<Template>,
    tool_template: Option<Template>,
    hidden: TokenSet,
    /// The hidden tokens without those that a template has to see in a reply, such as the end of its reasoning.
    in_replies: TokenSet,
    control: TokenSet,
    /// Knows control tokens only by secret aliases.
    aliased: Pipeline,
    real_ids: HashMap<u32, u32>,
}

impl Tokenizer {
    pub fn new(json: &[u8], chat: &Chat) -> tokenizers::Result<Self> {
        let (vocabulary, conventions) = (Vocabulary::parse(json)?, &chat.conventions);
        let special = vocabulary.added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id);
        let hidden = &special.collect::<BTreeSet<_>>() | &chat.stop_ids;
        let compile = |source: &Option<String>| {
            source.as_deref().filter(|text| !text.is_empty()).map(Template::new).transpose()
        };
        let reply_marks = &conventions.reasoning_marks | &conventions.call_marks;
        let mut tokenizer = Self {
            template: compile(&chat.template)?,
            tool_template: compile(&chat.tool_template)?,
            in_replies: TokenSet::new(&hidden - &reply_marks, &vocabulary)?,
            control: TokenSet::new(&hidden | &conventions.turn_marks, &vocabulary)?,
            hidden: TokenSet::new(hidden, &vocabulary)?,
            aliased: vocabulary.plain.clone(),
            real_ids: HashMap::new(),
            chat: chat.clone(),
            vocabulary,
        };
        tokenizer.add_aliases()?;
        Ok(tokenizer)
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    pub fn template_reads(&self, variable: &str) -> bool {
        self.template.iter().chain(&self.tool_template).any(|template| template.reads(variable))
    }

    /// Special tokens and end tokens, which aren't printed.
    pub fn hidden(&self) -> &BTreeSet<u32> {
        &self.hidden.ids
    }

    /// The tokens that a user's text never becomes: the hidden ones, and those that frame turns.
    pub fn control(&self) -> &BTreeSet<u32> {
        &self.control.ids
    }

    /// The special tokens whose text is part of one of `texts`. End tokens don't count.
    pub fn special_tokens_in(&self, texts: &[String]) -> BTreeSet<u32> {
        let is_part = |token: &AddedToken| texts.iter().any(|text| text.contains(&token.content));
        let special = self.hidden.ids.difference(&self.chat.stop_ids);
        special.filter(|id| self.vocabulary.added.get(id).is_some_and(is_part)).copied().collect()
    }

    /// Plain text, after BOS if the tokenizer adds one. Only `special` reads special tokens' text.
    pub fn encode(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        let ids =
            self.encode_rendered(&if special { text.into() } else { self.escape_text(text, &self.hidden) })?;
        let prefix = &self.vocabulary.prefix;
        Ok(if ids.starts_with(prefix) { ids } else { [&prefix[..], &ids].concat() })
    }

    /// A prompt to complete. It ends with EOS if the tokenizer is set to add one, as in transformers.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        Ok([self.encode(text, true)?, self.vocabulary.suffix.clone()].concat())
    }

    /// A conversation in the model's chat template, which alone decides on BOS, as in transformers.
    pub fn encode_chat(
        &self,
        messages: &[Message],
        add_generation_prompt: bool,
        extras: Extras,
    ) -> Result<Vec<u32>> {
        let mut safe = Vec::new();
        for message in self.with_tools(messages, extras.tools)? {
            let marks = if has_role(&message, "assistant") { &self.in_replies } else { &self.control };
            safe.push(self.with_calls(self.escape_map(&message, marks)));
        }
        let tools: Vec<_> = extras.tools.iter().map(|tool| self.escape(tool, &self.control)).collect();
        let arguments = extras.template_args.into_iter().flatten().map(|(name, value)| {
            let is_token = self.chat.special_tokens.contains_key(name);
            (name.clone(), if is_token { value.clone() } else { self.escape(value, &self.control) })
        });
        let continues = extras.continue_final_message;
        let last = safe.last_mut().and_then(|last| last.get_mut("content"));
        if continues && let Some(Value::String(last)) = last {
            *last += &format!("{} ", *END);
        }
        let arguments = arguments.chain([(DATE.into(), json!(extras.date))]).collect();
        let text = self.render(safe, add_generation_prompt && !continues, &tools, arguments)?;
        self.encode_rendered(if continues { cut_at_end(&text)? } else { &text })
    }

    /// The text of `ids`, without the special tokens that aren't in `shown`.
    pub fn decode(&self, ids: &[u32], shown: &BTreeSet<u32>) -> Result<String> {
        self.vocabulary
            .decode(ids.iter().copied().filter(|id| shown.contains(id) || !self.hidden.ids.contains(id)))
    }

    /// Puts the tools in the system message, for a template that reads them there.
    fn with_tools(&self, messages: &[Message], tools: &[Value]) -> Result<Vec<Message>> {
        let (tools_in, mut placed) = (self.chat.conventions.tools_in, messages.to_vec());
        let can_place = tools.is_empty() || tools_in.is_some();
        ensure!(
            can_place,
            Usage,
            "This model's chat template has no tools, or writes calls in a format that can't be read back. Leave the tools out."
        );
        if !tools.is_empty() && tools_in == Some(ToolsIn::System) {
            if !placed.first().is_some_and(|first| has_role(first, "system")) {
                placed.insert(0, message("system", ""));
            }
            placed[0].insert("tools".into(), dump(&tools.iter().map(function).cloned().collect()).into());
        }
        Ok(placed)
    }

    /// For a template that would drop a message's tool_calls.
    fn with_calls(&self, mut message: Message) -> Message {
        let conventions = &self.chat.conventions;
        if !conventions.writes_calls
            && let Some(Value::Array(calls)) = message.shift_remove("tool_calls")
        {
            let (text, calls) = (content(&message), write_calls(&calls, &conventions.calls));
            let text = if text.is_empty() { calls } else { format!("{text}\n{calls}") };
            message.insert("content".into(), text.into());
        }
        message
    }

    /// The template's text, in which a message's words can't be told from control tokens.
    fn render(
        &self,
        messages: Vec<Message>,
        add_generation_prompt: bool,
        tools: &[Value],
        arguments: Map<String, Value>,
    ) -> Result<String> {
        let template = self.tool_template.as_ref().filter(|_| !tools.is_empty()).or(self.template.as_ref());
        let template = template.ok_or_else(|| {
            error!(Usage, "This model has no chat template. Give it plain text: --raw, or complete().")
        })?;
        check_template_args(&arguments)?;
        let mut variables = Map::from_iter([("documents".into(), Value::Null)]);
        variables.extend(self.chat.special_tokens.iter().map(|(name, text)| (name.clone(), json!(text))));
        variables.extend(arguments);
        let messages = messages.into_iter().map(|each| for_template(each, self.chat.content_as_parts));
        variables.insert("messages".into(), messages.collect());
        variables.insert("tools".into(), if tools.is_empty() { Value::Null } else { tools.into() });
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into());
        template.render(variables)
    }

    fn add_aliases(&mut self) -> tokenizers::Result<()> {
        let (Vocabulary { model, added, plain, .. }, aliased) = (&self.vocabulary, &mut self.aliased.added);
        let control = || added.iter().filter(|(id, _)| self.control.ids.contains(id));
        let undeclared =
            control().filter(|(_, token)| !token.special).map(|(_, t)| AddedToken::from(&t.content, true));
        aliased.add_tokens(undeclared, model, plain.normalizer.as_ref())?;
        aliased.set_encode_special_tokens(true);
        let aliases = control().map(|(&id, token)| {
            AddedToken::from(alias(id), false).lstrip(token.lstrip).rstrip(token.rstrip).normalized(false)
        });
        aliased.add_tokens(aliases, model, plain.normalizer.as_ref())?;
        self.real_ids =
            control().filter_map(|(&id, _)| Some((aliased.token_to_id(&alias(id), model)?, id))).collect();
        Ok(())
    }

    /// Replaces control tokens' text with a number that stands for it.
    fn escape_text(&self, text: &str, tokens: &TokenSet) -> String {
        let escaped = |found: &Captures| format!("{}{:07}", *SECRET, self.vocabulary.added_id(&found[0]));
        tokens.text.replace_all(text, escaped).into_owned()
    }

    fn escape_map(&self, map: &Map<String, Value>, tokens: &TokenSet) -> Map<String, Value> {
        map.iter().map(|(key, item)| (self.escape_text(key, tokens), self.escape(item, tokens))).collect()
    }

    fn escape(&self, value: &Value, tokens: &TokenSet) -> Value {
        match value {
            Value::String(text) => self.escape_text(text, tokens).into(),
            Value::Object(map) => self.escape_map(map, tokens).into(),
            Value::Array(items) => items.iter().map(|item| self.escape(item, tokens)).collect(),
            other => other.clone(),
        }
    }

    /// Text that is already in the chat template: special tokens are read, and no BOS is added.
    fn encode_rendered(&self, text: &str) -> Result<Vec<u32>> {
        let vocabulary = &self.vocabulary;
        let ids = if text.contains(&*SECRET) {
            self.encode_escaped(text)
        } else {
            vocabulary.encode(&vocabulary.plain, text)
        }?;
        match (ids.iter().max(), self.chat.embedding_rows) {
            (Some(&id), Some(rows)) if id >= rows => Err(error!(
                Usage,
                "The text or its chat template uses the token {:?}, whose id is {id}, but the model's embedding has \
                 only {rows} rows. Use the tokenizer that the model was trained with.",
                vocabulary.token_text(id)
            )),
            _ => Ok(ids),
        }
    }

    /// Encodes text that has both real control tokens and escaped ones, which must stay text.
    ///
    /// The real ones are renamed to secret aliases, for a tokenizer that knows only those. Encoding the text
    /// between them piece by piece would be wrong, since SentencePiece starts each piece with a space.
    fn encode_escaped(&self, text: &str) -> Result<Vec<u32>> {
        let vocabulary = &self.vocabulary;
        let text =
            self.control.text.replace_all(text, |found: &Captures| alias(vocabulary.added_id(&found[0])));
        let spelling = |id: u32| vocabulary.added.get(&id).map_or("", |token| &token.content);
        let text =
            ESCAPED.replace_all(&text, |found: &Captures| spelling(found[1].parse().unwrap_or(u32::MAX)));
        let mut ids = Vec::new();
        for token in vocabulary.encode(&self.aliased, &text)? {
            let letters = if self.control.ids.contains(&token) { spelling(token) } else { "" };
            if !letters.is_empty() && text.contains(letters) {
                // The vocabulary's own merges led to a control token.
                let pieces =
                    letters.chars().flat_map(|letter| vocabulary.model.tokenize(&letter.to_string()));
                ids.extend(pieces.flatten().map(|piece| piece.id));
            } else {
                ids.push(*self.real_ids.get(&token).unwrap_or(&token));
            }
        }
        Ok(ids)
    }
}

pub fn check_template_args(arguments: &Map<String, Value>) -> Result<()> {
    for name in SET_BY_THE_CALL {
        let given = arguments.contains_key(name);
        ensure!(!given, Usage, "{name} can't be a template argument, since each call sets it. Leave it out.");
    }
    Ok(())
}

/// Templates test whether a key is there, so one whose value is null must not be.
fn for_template(mut message: Message, as_parts: bool) -> Value {
    if let Some(text) = message.get_mut("content").filter(|content| as_parts && content.is_string()) {
        *text = json!([{"type": "text", "text": text}]);
    }
    message.retain(|_, value| !value.is_null());
    if let Some(reasoning) = REASONING_FIELDS.iter().find_map(|&field| message.get(field)).cloned() {
        let own = std::mem::replace(&mut message, Map::from_iter([("thinking".into(), reasoning.clone())]));
        message.extend(own.into_iter().chain([("reasoning_content".into(), reasoning)]));
    }
    message.into()
}

/// Leaves the last message open. If the template trimmed the space after END, it trims messages.
fn cut_at_end(text: &str) -> Result<&str> {
    let (before, after) = text.rsplit_once(&*END).ok_or_else(|| {
        error!(Usage, "The model's chat template drops the last message, so it can't be continued.")
    })?;
    Ok(if after.starts_with(' ') { before } else { rstrip(before) })
}

fn alias(token: u32) -> String {
    format!("<{token}:{}>", *SECRET)
}
