//! A model's chat conventions, as Python worked them out and wrote them to pack.json. qnn_llama/text/spec.py
//! explains the fields.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Clone, Deserialize)]
pub struct Chat {
    pub template: Option<String>,
    pub tool_template: Option<String>,
    pub special_tokens: BTreeMap<String, String>,
    pub stop_ids: BTreeSet<u32>,
    pub embedding_rows: Option<u32>,
    pub content_as_parts: bool,
    pub generation: Generation,
    pub conventions: Conventions,
}

/// What the checkpoint's generation_config.json asks of replies.
#[derive(Clone, Deserialize)]
pub struct Generation {
    pub stop: Vec<String>,
    pub logit_bias: BTreeMap<u32, f64>,
    pub sampling: Map<String, Value>,
    pub max_length: Option<usize>,
}

/// An unknown field is refused, since it would change a prompt in Python and not here.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Conventions {
    pub turn_marks: BTreeSet<u32>,
    pub reasoning: ReasoningFormat,
    pub reasoning_marks: BTreeSet<u32>,
    pub tools_in: Option<ToolsIn>,
    pub calls: CallFormat,
    pub call_marks: BTreeSet<u32>,
    pub writes_calls: bool,
    pub call_grammars: Vec<CallGrammar>,
}

#[derive(Clone, Deserialize)]
pub struct ReasoningFormat {
    pub opening: String,
    pub closing: String,
    pub opening_ids: Vec<u32>,
    pub closing_ids: Vec<u32>,
    pub expected: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum ToolsIn {
    Variable,
    System,
}

#[derive(Clone, Deserialize)]
pub struct CallFormat {
    pub syntax: CallSyntax,
    pub opening: String,
    pub closing: String,
    pub quote: String,
    pub tags: Vec<String>,
}

#[derive(Clone, Deserialize)]
pub struct CallGrammar {
    pub opens: String,
    pub tight: String,
    pub loose: String,
    pub call: String,
    pub arguments: Notation,
    pub values: Notation,
}

#[derive(Clone, Deserialize, PartialEq)]
pub struct Notation {
    pub text: String,
    pub any_text: String,
    pub other: String,
    pub member: String,
    pub any_key: String,
    pub comma: String,
    pub array: String,
    pub object: String,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum CallSyntax {
    Json,
    JsonList,
    Named,
    Python,
    Xml,
    Braces,
}
