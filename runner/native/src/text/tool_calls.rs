//! Finds tool calls in a reply, and writes them for a template that doesn't.
//!
//! qnn_llama/text/tool_calls.py shows each syntax. JSON is understood from any model, bare or wrapped, since a
//! schema can force it. Only a given tool is ever called, and only with arguments that fit its schema.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use regex::{Captures, Regex, escape};
use serde_json::{Map, Value, json};

use super::chat::{CallFormat, CallSyntax};
use super::exact_json::{first_value, whole_value};
use super::messages::function;
use super::python_json::dump;
use super::schemas::{Schema, listed};
use super::{lstrip, pattern, python_calls, rstrip};
use crate::{Result, error};

const WRAPPER: &str = r"(?:(?:<[\w|]+>|\[TOOL_CALLS\]|functools|```\w*)\s*)?";
static AFTER_CALL: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*(?:<\|?/[\w|]+>|```|;)"));
static NAME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([\w.-]+)(?:\[CALL_ID\]\w+)?"));
static ENTITY: LazyLock<Regex> = LazyLock::new(|| pattern("&(?:amp|lt|gt|quot|apos);"));
static BARE_KEY: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([^\s,:{}\[\]]+):"));

/// Each call's name and arguments, and the text after them.
type Found<'a> = Option<(Vec<(String, Value)>, &'a str)>;

/// Each tool's schema, by its name.
pub fn parameters_of(tools: &[Value]) -> Map<String, Value> {
    let schema = |each: &Value| each.get("parameters").unwrap_or(&each["input_schema"]).clone();
    let named = |each: &Value| Some((each["name"].as_str()?.to_owned(), schema(each)));
    tools.iter().map(function).filter_map(named).collect()
}

/// The text around the calls, and the calls in OpenAI's shape.
pub fn split_calls(
    text: &str,
    schemas: &Map<String, Value>,
    form: &CallFormat,
) -> Result<(String, Vec<Value>)> {
    let xml = (form.syntax == CallSyntax::Xml).then(|| Xml::new(form)).transpose()?;
    let own_start = match form.syntax {
        CallSyntax::Json | CallSyntax::JsonList => String::new(),
        CallSyntax::Xml if form.opening.is_empty() => format!("(?P<own>){}|", tag(&form.tags[0])),
        // A model may forget the opening.
        CallSyntax::Xml => format!(r"(?:{}\s*)?(?P<own>){}|", escape(&form.opening), tag(&form.tags[0])),
        _ if form.opening.is_empty() => format!(r"{WRAPPER}(?P<own>)\[[\w.-]+\(|"),
        _ => format!(r"{}\s*(?P<own>)|", escape(&form.opening)),
    };
    let starts = of_pack(&format!(r"{own_start}{WRAPPER}(?P<json>)[{{\[]"))?;
    let fits = |(name, given): &(String, Value)| {
        given.is_object() && schemas.get(name).is_some_and(|schema| Schema::new(schema).fits(given, schema))
    };
    let (mut calls, mut content, mut done, mut position) = (Vec::new(), String::new(), 0, 0);
    while let Some(found) = text.get(position..).and_then(|_| starts.captures_at(text, position)) {
        let (start, own) = (found.get_match().start(), found.name("own"));
        let rest = &text[own.or(found.name("json")).expect("one of the two").end()..];
        let are_calls =
            |(found, _): &(Vec<(String, Value)>, &str)| !found.is_empty() && found.iter().all(fits);
        let own = own
            .and_then(|_| xml.as_ref().map_or_else(|| read_own(rest, form), |xml| xml.read(rest, schemas)));
        let own = own.filter(are_calls);
        let Some((found, rest)) = own.or_else(|| read_json(rest).filter(are_calls)) else {
            position = start + text[start..].chars().next().map_or(1, char::len_utf8);
            continue;
        };
        let rest = after_closing(rest, &form.closing)
            .unwrap_or(&rest[AFTER_CALL.find(rest).map_or(0, |mark| mark.end())..]);
        content += &text[done..start];
        position = text.len() - rest.len();
        done = position;
        calls.extend(found.into_iter().map(|(name, arguments)| {
            // Mistral's template accepts only ids of nine letters and digits.
            let id = format!("{:09x}", RandomState::new().hash_one(0) >> 28);
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": dump(&arguments)}})
        }));
    }
    content += &text[done..];
    Ok((if calls.is_empty() { content } else { rstrip(&content).into() }, calls))
}

/// As the model would have written them. Every template with another syntax than these writes its own.
pub fn write_calls(calls: &[Value], form: &CallFormat) -> String {
    let functions = calls.iter().map(function);
    let objects = functions.clone().map(|each| json!({"name": each["name"], "arguments": each["arguments"]}));
    let python = |call: &Value| {
        let arguments = call["arguments"].as_object().into_iter().flatten();
        let arguments: Vec<_> = arguments.map(|(key, value)| format!("{key}={}", dump(value))).collect();
        format!("{}({})", call["name"].as_str().unwrap_or_default(), arguments.join(", "))
    };
    let parts = match form.syntax {
        CallSyntax::Python => vec![format!("[{}]", functions.map(python).collect::<Vec<_>>().join(", "))],
        CallSyntax::JsonList => vec![dump(&objects.collect())],
        _ => objects.map(|object| dump(&object)).collect(),
    };
    parts.iter().map(|part| format!("{}{part}{}", form.opening, form.closing)).collect::<Vec<_>>().join("\n")
}

fn of_pack(pattern: &str) -> Result<Regex> {
    Regex::new(pattern)
        .map_err(|cause| error!(Pack, "The pack's format of tool calls can't be used: {cause}."))
}

/// The closing may itself begin with white space.
fn after_closing<'a>(text: &'a str, closing: &str) -> Option<&'a str> {
    let spaces = text.len() - lstrip(text).len();
    (0..=spaces).rev().find_map(|at| text.get(at..)?.strip_prefix(closing)).filter(|_| !closing.is_empty())
}

fn read_own<'a>(text: &'a str, form: &CallFormat) -> Found<'a> {
    match form.syntax {
        CallSyntax::Named => {
            let head = NAME.captures(text)?;
            let (arguments, rest) = first_value(text[head[0].len()..].strip_prefix(&form.closing)?)?;
            Some((vec![(head[1].into(), arguments)], rest))
        }
        CallSyntax::Python => python_calls::read(text),
        _ => read_braces(text, &form.quote),
    }
}

fn read_json(text: &str) -> Found<'_> {
    let (value, rest) = first_value(text)?;
    let call = |item: &Value| {
        let arguments = match item.get("arguments").or(item.get("parameters"))? {
            Value::String(text) => whole_value(text)?,
            given => given.clone(),
        };
        Some((item["name"].as_str()?.to_owned(), arguments))
    };
    let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
    Some((items.iter().map(call).collect::<Option<_>>()?, rest))
}

/// As a pattern that takes either kind of quotation mark, and doesn't need the line breaks.
fn tag(text: &str) -> String {
    escape(text).replace('"', "[\"']").replace('\n', r"\n?")
}

struct Xml {
    head: Regex,
    key: Regex,
    /// Only if the format has it.
    cdata: Option<Regex>,
    value: Regex,
    unended_value: Regex,
    end: Regex,
}

impl Xml {
    fn new(form: &CallFormat) -> Result<Self> {
        const IN_TAG: &str = r#"([^<>"'\n]+)"#;
        let tags = Vec::from_iter(form.tags.iter().map(|each| tag(each)));
        let [function, after_name, parameter, after_key, value_end, end] = &tags[..] else {
            return Err(error!(Pack, "The pack's format of tool calls lacks its tags."));
        };
        let cdata = format!(r"(?s)^\s*<!\[CDATA\[(.*?)\]\]>\s*{value_end}");
        Ok(Self {
            head: of_pack(&format!("^{function}{IN_TAG}{after_name}"))?,
            key: of_pack(&format!(r"\s*{parameter}{IN_TAG}{after_key}"))?,
            cdata: (!form.quote.is_empty()).then(|| of_pack(&cdata)).transpose()?,
            value: of_pack(&format!("(?s)^(.*?){value_end}"))?,
            unended_value: of_pack(&format!(r"(?s)^(.*?)\n?(?:{parameter}|{end})"))?,
            end: of_pack(&format!(r"^\s*{end}"))?,
        })
    }

    fn read<'a>(&self, text: &'a str, schemas: &Map<String, Value>) -> Found<'a> {
        let head = self.head.captures(text)?;
        let (name, mut rest, mut arguments) = (head[1].trim(), &text[head[0].len()..], Map::new());
        let tool = Schema::new(schemas.get(name)?);
        while let Some(key) = self.key.captures(rest).filter(|key| key.get_match().start() == 0) {
            rest = &rest[key[0].len()..];
            let quoted = self.cdata.as_ref().and_then(|cdata| cdata.captures(rest));
            let has_entities = self.cdata.is_some() && quoted.is_none();
            let is_ended =
                |value: &Captures| !self.key.captures_iter(&value[1]).any(|next| tool.names(&next[1]));
            let (value, length) = match quoted.or_else(|| self.value.captures(rest).filter(is_ended)) {
                Some(value) => (value.get(1)?.as_str(), value[0].len()),
                // The model forgot to end the value.
                None => {
                    self.unended_value.captures(rest)?.get(1).map(|value| (value.as_str(), value.len()))?
                }
            };
            let value = if has_entities { ENTITY.replace_all(value, entity) } else { value.into() };
            arguments.insert(key[1].trim().into(), typed(&value, key[1].trim(), &tool));
            rest = &rest[length..];
        }
        Some((vec![(name.into(), arguments.into())], &rest[self.end.find(rest)?.end()..]))
    }
}

fn entity(found: &Captures) -> &'static str {
    match &found[0] {
        "&amp;" => "&",
        "&lt;" => "<",
        "&gt;" => ">",
        "&quot;" => "\"",
        _ => "'",
    }
}

/// XML has no quotes, so only the tool's schema tells the text 12 from the number.
fn typed(text: &str, key: &str, tool: &Schema) -> Value {
    let (schema, written) = (tool.argument(key), text.trim());
    // Such as TRUE. Anything longer may hold strings, whose case must stay.
    let word = written.bytes().all(|byte| byte.is_ascii_alphabetic()).then(|| text.to_lowercase());
    let readings = [whole_value(text), python_calls::literal(text), word.as_deref().and_then(whole_value)];
    let mut readings = Vec::from_iter(readings.into_iter().flatten());
    // Where both fit, the text stays if the other would lose something, as 1.10 and 007 would, or if an enum has it.
    let is_exact = readings.first().is_some_and(|first| match first {
        Value::String(_) => false,
        Value::Number(_) => written == dump(first),
        Value::Null | Value::Bool(_) => {
            written == dump(first) || ["None", "True", "False"].contains(&written)
        }
        _ => true,
    });
    let is_listed = tool.variants(&schema).iter().any(|each| listed(each, "enum").contains(&text.into()));
    readings.insert(usize::from(is_exact && !is_listed), text.into());
    readings.push(written.into());
    readings.into_iter().find(|each| tool.fits(each, &schema)).unwrap_or_else(|| text.into())
}

/// Becomes a literal once its strings and keys have JSON's quotes.
fn read_braces<'a>(text: &'a str, quote: &str) -> Found<'a> {
    let text = text.strip_prefix("call:")?;
    let name = NAME.captures(text)?.get(1)?.as_str();
    let mut rest = Some(&text[name.len()..]).filter(|rest| rest.starts_with('{') && !quote.is_empty())?;
    let (mut depth, mut converted) = (0, String::new());
    loop {
        let string = rest.strip_prefix(quote).and_then(|inside| inside.split_once(quote));
        let key = || BARE_KEY.captures(rest).and_then(|key| key.get(1)).map(|key| rest.split_at(key.end()));
        if let Some((text, after)) = string.or_else(key) {
            (converted, rest) = (converted + &json!(text).to_string(), after);
            continue;
        }
        let letter = rest.chars().next()?;
        converted.push(letter);
        rest = &rest[letter.len_utf8()..];
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        if depth == 0 {
            return Some((vec![(name.into(), python_calls::literal(&converted)?)], rest));
        }
    }
}
