//! The grammar of the calls of some tools: a format's pieces, filled in from the tools' schemas.
//!
//! Mirrors runner/sampling/call_rules.py.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value, json};

use super::grammar::make_numbers_exact;
use crate::text::chat::{CallGrammar, Notation};
use crate::text::pattern;
use crate::text::python_json::dump;
use crate::text::schemas::{BOUNDS, Schema, count, items, listed, mapped, required};

const MAX_DEPTH: usize = 24;
const MAX_RULES: usize = 10_000;
const MAX_ITEMS: usize = 1000;
const MAX_KEYS: usize = 64;
const OF_STRINGS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];
const ANY: &str = "(?s:.*)";
static HOLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$([a-z]+)"));
static LETTER: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s)\\.|."));

type Holes<'a> = [(&'a str, &'a str)];

/// In one pass, so that a user's text is never taken for a hole.
pub fn fill(piece: &str, holes: &Holes) -> String {
    let filling = |hole: &Captures| {
        holes.iter().find(|(name, _)| *name == &hole[1]).map_or(&hole[0], |(_, text)| text).to_owned()
    };
    HOLE.replace_all(piece, filling).into()
}

pub struct CallRules<'a> {
    form: &'a CallGrammar,
    /// An object may have keys that its schema is silent on.
    other_keys: bool,
    compiles: &'a dyn Fn(String) -> bool,
    lines: Vec<String>,
    /// The rule of each piece, and of each part of the current tool's schema.
    known: HashMap<String, String>,
    values: HashMap<(String, bool), String>,
    tool: Schema<'a>,
}

impl<'a> CallRules<'a> {
    pub fn new(form: &'a CallGrammar, other_keys: bool, compiles: &'a dyn Fn(String) -> bool) -> Self {
        let (lines, known, values) = Default::default();
        Self { form, other_keys, compiles, lines, known, values, tool: Schema::new(&Value::Null) }
    }

    /// Defines `call`, for these tools' names and parameters.
    pub fn of(mut self, schemas: &'a Map<String, Value>) -> String {
        let (mut calls, none) = (Vec::new(), json!({"properties": {}}));
        for (name, schema) in schemas {
            (self.tool, self.values) = (Schema::new(schema), HashMap::new());
            let is_given = schema.as_object().is_some_and(|keywords| !keywords.is_empty());
            let mut objects = self.tool.variants(if is_given { schema } else { &none });
            objects.retain(|each| each["type"] == "object");
            objects.extend(objects.is_empty().then(|| json!({})));
            let options =
                Vec::from_iter(objects.iter().map(|each| self.object(each, &self.form.arguments, 0)));
            let arguments = self.add("v$n: $options", &[("options", &options.join(" | "))]);
            calls.push(fill(&self.form.call, &[("name", &quoted(name)), ("arguments", &arguments)]));
        }
        format!("call: {}\n{}", calls.join(" | "), self.lines.join("\n"))
    }

    fn add(&mut self, piece: &str, holes: &Holes) -> String {
        let line = self.lines.len().to_string();
        let rule = self.known.entry(fill(piece, holes)).or_insert_with(|| {
            self.lines.push(fill(piece, &[holes, &[("n", &line)]].concat()));
            format!("v{line}")
        });
        rule.clone()
    }

    fn value(&mut self, schema: &Value, notation: &Notation, depth: usize) -> String {
        let schema = if depth > MAX_DEPTH || self.lines.len() > MAX_RULES { &Value::Null } else { schema };
        let (key, line) = ((schema.to_string(), *notation == self.form.values), self.lines.len());
        if let Some(rule) = self.values.get(&key) {
            return rule.clone();
        }
        self.lines.push(String::new()); // the rule may refer to itself
        self.values.insert(key, format!("v{line}"));
        let variants = Some(self.tool.variants(schema)).filter(|variants| !variants.is_empty());
        let variants = variants.unwrap_or_else(|| self.tool.variants(&Value::Null));
        let options = Vec::from_iter(variants.iter().map(|each| match each["type"] == "string" {
            true => self.text(each, notation),
            false => fill(&notation.other, &[("value", &format!("({})", self.other(each, depth + 1)))]),
        }));
        self.lines[line] = format!("v{line}: {}", options.join(" | "));
        format!("v{line}")
    }

    fn text(&mut self, schema: &Value, notation: &Notation) -> String {
        if let texts @ [_, ..] = listed(schema, "enum") {
            let characters = Vec::from_iter(texts.iter().map(Value::to_string)).join(" | ");
            let schema = as_json(json!({"enum": texts}));
            return self
                .add(&notation.text, &[("characters", &characters), ("length", "{0}"), ("schema", &schema)]);
        }
        // zod's patterns have look-ahead, and pydantic has formats of its own.
        let rule = [&[][..], &["pattern"], &["format"], &["pattern", "format"]].iter().find_map(|left_out| {
            let kept = only(schema, OF_STRINGS.into_iter().filter(|key| !left_out.contains(key)))?;
            let is_plain = kept.get("pattern").or(kept.get("format")).is_none();
            let (length, characters) =
                (if is_plain { length(&kept) } else { "{0}".into() }, characters(&kept));
            self.tried(
                &notation.text,
                &[("characters", &characters), ("length", &length), ("schema", &as_json(kept))],
            )
        });
        rule.unwrap_or_else(|| self.add(&notation.any_text, &[]))
    }

    fn tried(&mut self, piece: &str, holes: &Holes) -> Option<String> {
        let (rule, shared) = (fill(piece, &[holes, &[("n", "0")]].concat()), &self.form.tight);
        let alone = format!("start: v0\n{rule}\n{}", shared.replace("start:", "unused:"));
        (self.known.contains_key(&fill(piece, holes)) || (self.compiles)(alone))
            .then(|| self.add(piece, holes))
    }

    fn other(&mut self, schema: &Value, depth: usize) -> String {
        let options = |write: fn(&Value) -> String| Vec::from_iter(listed(schema, "enum").iter().map(write));
        match (schema["type"].as_str().unwrap_or_default(), listed(schema, "enum")) {
            ("array", _) => fill(&self.form.values.array, &[("items", &self.items(schema, depth))]),
            ("object", _) => self.object(schema, &self.form.values, depth),
            ("null", _) => "NULL".into(),
            ("boolean", []) => "TRUE | FALSE".into(),
            ("boolean", _) => options(|each| each.to_string().to_uppercase()).join(" | "),
            (_, [_, ..]) => options(|each| quoted(&dump(each))).join(" | "),
            (kind, _) => {
                let bounded = only(schema, BOUNDS.into_iter().chain(["multipleOf"])).and_then(|mut kept| {
                    make_numbers_exact(&mut kept).ok()?;
                    self.tried("v$n: %json $schema", &[("schema", &as_json(kept))])
                });
                bounded.unwrap_or_else(|| kind.to_uppercase())
            }
        }
    }

    fn items(&mut self, schema: &Value, depth: usize) -> String {
        let ((first, rest), values) = (items(schema), &self.form.values);
        let least = count(schema, "minItems").unwrap_or(0).min(MAX_ITEMS);
        let most = count(schema, "maxItems").unwrap_or(usize::MAX);
        let most = if *rest == false { most.min(first.len()) } else { most };
        let first = if first.is_empty() { std::slice::from_ref(rest) } else { first };
        let (first, mut rules) = (&first[..first.len().min(most).min(MAX_KEYS)], r#""""#.to_owned());
        if most > first.len() {
            let limit =
                if most > MAX_ITEMS { String::new() } else { (most.max(least) - first.len()).to_string() };
            let each = self.value(rest, values, depth);
            rules = format!("({} {each}){{{},{limit}}}", values.comma, least.saturating_sub(first.len()));
        }
        for (index, item) in first.iter().enumerate().rev() {
            let (comma, each) = (when(index > 0, &values.comma), self.value(item, values, depth));
            rules = self.add(&format!("v$n: ({comma} {each} {rules}){}", when(index >= least, "?")), &[]);
        }
        rules
    }

    fn member(&mut self, key: &str, schema: &Value, notation: &Notation, depth: usize) -> String {
        let value = self.value(schema, notation, depth);
        self.add(&notation.member, &[("key", key), ("value", &value)])
    }

    fn object(&mut self, schema: &Value, notation: &Notation, depth: usize) -> String {
        let (properties, others) = (&schema["properties"], &schema["additionalProperties"]);
        let named = |key: &str| (key.to_owned(), properties.get(key).unwrap_or(others).clone());
        let mut keys = Map::from_iter(required(schema).map(named));
        let needed = keys.len();
        keys.extend(mapped(schema, "properties").map(|(key, _)| named(key)));
        let spelled =
            Vec::from_iter(keys.keys().map(|key| quoted(key)).map(|key| quoted(&key[1..key.len() - 1])));
        let mut once = Vec::new();
        for (index, value) in keys.values().enumerate() {
            if index < needed || !self.tool.variants(value).is_empty() {
                once.push(self.member(&spelled[index], value, notation, depth));
            }
        }
        let mut repeated = once.split_off(once.len().min(MAX_KEYS));
        let is_silent = others.is_null() && !self.other_keys && schema.get("properties").is_some();
        let patterns = mapped(schema, "patternProperties").map(|(_, part)| part);
        let values = Vec::from_iter(patterns.chain((*others != false && !is_silent).then_some(others)));
        if !values.is_empty() {
            let key =
                notation.any_key.clone() + when(!keys.is_empty(), &format!(" & ~({})", spelled.join(" | ")));
            repeated.push(self.member(&key, &json!({"anyOf": values}), notation, depth));
        }
        let comma = &notation.comma;
        if once.is_empty() {
            let listing =
                repeated.first().map_or(r#""""#.into(), |each| format!("({each} ({comma} {each})*)?"));
            return fill(&notation.object, &[("members", &listing)]);
        }
        // v is the next member and r the rest. Their parameter has a bit for each key so far, the required first.
        let ticked = |(bit, each)| format!("{each} r$n::set_bit({bit}) %if bit_clear({bit})");
        let options =
            once.iter().enumerate().map(ticked).chain(repeated.iter().map(|each| format!("{each} r$n::_")));
        let may_end = format!(" %if is_ones([0:{}])", needed.min(MAX_KEYS));
        let may_go_on = format!(" %if not(is_ones([0:{}]))", once.len());
        let (may_end, may_go_on) = (when(needed > 0, &may_end), when(repeated.is_empty(), &may_go_on));
        let rest = format!(r#"r$n::_ : ""{may_end} | {comma} v$n::_{may_go_on}"#);
        let first = self.add(&format!("v$n::_ : {}\n{rest}", Vec::from_iter(options).join(" | ")), &[]);
        fill(&notation.object, &[("members", &format!("({first}::0x0){}", when(needed == 0, "?")))])
    }
}

fn when(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

/// The schema with only its type and these keywords, if it has any of them.
fn only<'a>(schema: &Value, keywords: impl Iterator<Item = &'a str>) -> Option<Value> {
    let kept =
        ["type"].into_iter().chain(keywords).filter_map(|key| Some((key.into(), schema.get(key)?.clone())));
    Some(Map::from_iter(kept)).filter(|kept| kept.len() > 1).map(Value::from)
}

fn length(schema: &Value) -> String {
    let most = count(schema, "maxLength").map(|most| most.to_string()).unwrap_or_default();
    format!("{{{},{most}}}", count(schema, "minLength").unwrap_or(0))
}

fn characters(schema: &Value) -> String {
    let mut terminal = format!("/(?s:.{})/", length(schema));
    if let Some(pattern) = schema["pattern"].as_str() {
        let pattern = String::from_iter(LETTER.find_iter(pattern).map(|part| match part.as_str() {
            "/" | r"\/" => r"\x2f",
            "\n" => r"\n",
            r"\d" => "[0-9]",
            r"\$" => r"\x24",
            other => other,
        }));
        // A schema's pattern is searched for, and a terminal matches whole.
        let (before, pattern) = pattern.strip_prefix('^').map_or((ANY, &*pattern), |rest| ("", rest));
        let (pattern, after) = pattern.strip_suffix('$').map_or((pattern, ANY), |rest| (rest, ""));
        terminal += &format!(" & /{before}(?:{pattern}){after}/");
    }
    if let Some(name) = schema["format"].as_str() {
        terminal += " & FORMAT_";
        terminal += &name.replace(|letter: char| !letter.is_ascii_alphabetic(), "_").to_uppercase();
    }
    terminal
}

fn as_json(mut schema: Value) -> String {
    schema["x-guidance"] = json!({"whitespace_flexible": false});
    schema.to_string()
}

fn quoted(text: &str) -> String {
    json!(text).to_string()
}
