//! serde_json makes a float of an integer beyond 64 bits, and of -0. These keep a number from changing so.
//!
//! Mirrors qnn_llama/text/exact_json.py.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;
use serde_json::value::RawValue;

use super::pattern;
use crate::{Result, error};

const MAX_DEPTH: usize = 100;
static STRING_OR_NUMBER: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(?s)"(?:\\.|[^"\\])*"|[-0-9][-+.0-9eE]*"#));

/// Of a model's text: the value at its start, and the text after that.
pub fn first_value(text: &str) -> Option<(Value, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    values.next()?.ok()?;
    let (json, rest) = text.split_at(values.byte_offset());
    Some((whole_value(json)?, rest))
}

pub fn whole_value(json: &str) -> Option<Value> {
    check_integers(json).ok()?;
    let unsigned = |found: &Captures| if &found[0] == "-0" { "0" } else { &found[0] }.to_owned();
    serde_json::from_str(&STRING_OR_NUMBER.replace_all(json, unsigned)).ok().filter(|it| is_shallow(it, 0))
}

pub fn check_integers(json: &str) -> Result<()> {
    let is_wide = |token: &&str| {
        let digits = token.strip_prefix('-').unwrap_or(token);
        let is_integer = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        is_integer && token.parse::<i64>().is_err() && token.parse::<u64>().is_err()
    };
    match STRING_OR_NUMBER.find_iter(json).map(|found| found.as_str()).find(is_wide) {
        Some(wide) => Err(error!(
            Usage,
            "{wide:.80} is beyond 64 bits, and would be rounded. Write it as a string or a float."
        )),
        None => Ok(()),
    }
}

/// Gives `check` the name and the text of each member of an object. Whoever parses it says what else is wrong with it.
pub fn check_members(json: &str, check: impl Fn(&str, &str) -> Result<()>) -> Result<()> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    members.iter().try_for_each(|(name, value)| check(name, value.get()))
}

fn is_shallow(value: &Value, depth: usize) -> bool {
    depth <= MAX_DEPTH
        && match value {
            Value::Array(all) => all.iter().all(|each| is_shallow(each, depth + 1)),
            Value::Object(all) => all.values().all(|each| is_shallow(each, depth + 1)),
            _ => true,
        }
}
