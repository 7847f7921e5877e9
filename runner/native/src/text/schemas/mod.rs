//! Reads a tool's JSON schema: whether a value fits it, and which kinds of value it leaves open.
//!
//! Mirrors qnn_llama/text/schemas/. A schema that is left out is null, which allows anything.

pub mod keywords;

use std::cell::{Cell, OnceCell};
use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Value, json};
use tokenizers::utils::SysRegex;

use crate::text::pattern;

const MAX_STEPS: usize = 200_000;
const MAX_DEPTH: usize = 100;
/// Of the schemas that a variant keeps for one key.
const MAX_SHARED: usize = 16;
static ESCAPE_OR_CLASS: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?s)\\([<>])|\\.|\[(\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*)\]"));
static IN_CLASS: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?s)\[:\w+:\]|(-?)(\\[dswDSW])(-?)|\\.|(\[)"));
const TYPES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
pub const BOUNDS: [&str; 4] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];

/// A tool's parameters. Its methods take any part of `root`, from which references start.
pub struct Schema<'a> {
    root: &'a Value,
    steps: Cell<usize>,
    /// The parts that have an $id or an $anchor, by the reference to each.
    named: OnceCell<HashMap<String, &'a Value>>,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, steps: MAX_STEPS.into(), named: OnceCell::new() }
    }

    pub fn fits(&self, value: &Value, schema: &Value) -> bool {
        self.fits_at(value, schema, 0) && self.steps.get() > 0
    }

    /// Schemas with one `type` each, no references or unions, and `const` as `enum`. They may allow more.
    pub fn variants(&self, schema: &Value) -> Vec<Value> {
        self.variants_at(schema, 0)
    }

    /// Whether the tool has an argument of this name.
    pub fn names(&self, key: &str) -> bool {
        self.variants(self.root).iter().any(|each| each["properties"].get(key).is_some())
    }

    /// The schema of an argument.
    pub fn argument(&self, key: &str) -> Value {
        let variants = self.variants(self.root);
        let objects = variants.iter().filter(|each| each["type"] == "object");
        let named = objects.clone().map(|each| of_key(each, key)).filter(|parts| !parts.is_empty());
        let mut found = Vec::from_iter(named.map(|parts| json!({"allOf": parts})));
        if found.is_empty() {
            found.extend(objects.map(|each| each["additionalProperties"].clone()));
        }
        json!({"anyOf": found})
    }

    fn spend(&self, steps: usize, depth: usize) -> bool {
        self.steps.set(if depth < MAX_DEPTH { self.steps.get().saturating_sub(steps) } else { 0 });
        self.steps.get() > 0
    }

    /// The other schemas that all apply too.
    fn parts<'b>(&'b self, schema: &'b Value) -> impl Iterator<Item = &'b Value> {
        let target: Option<&'b Value> = schema["$ref"].as_str().and_then(|reference| self.target(reference));
        target.into_iter().chain(listed(schema, "allOf"))
    }

    fn target(&self, reference: &str) -> Option<&'a Value> {
        if reference == "#" || reference.starts_with("#/") {
            return self.root.pointer(&unquoted(&reference[1..]));
        }
        self.named.get_or_init(|| named_parts(self.root)).get(reference).copied()
    }

    fn variants_at(&self, schema: &Value, depth: usize) -> Vec<Value> {
        let Some(mut own) = schema.as_object().filter(|_| self.spend(1, depth)).cloned() else {
            return TYPES.iter().filter(|_| *schema != false).map(|name| json!({"type": name})).collect();
        };
        own.retain(|key, _| !["$ref", "allOf", "anyOf", "oneOf", "$defs", "definitions"].contains(&&**key));
        if let Some(only) = own.shift_remove("const") {
            own.insert("enum".into(), json!([only]));
        }
        let mut own = Value::from(own);
        let mut found = Vec::from_iter(types(schema).into_iter().filter_map(|name| {
            own["type"] = name.into();
            both(&own, &json!({"type": name}))
        }));
        let unions = ["anyOf", "oneOf"].map(|keyword| listed(schema, keyword));
        for union in self.parts(schema).map(std::slice::from_ref).chain(unions) {
            let others = Vec::from_iter(union.iter().flat_map(|part| self.variants_at(part, depth + 1)));
            if !union.is_empty() && self.spend(found.len() * others.len(), depth) {
                found =
                    found.iter().flat_map(|one| others.iter().filter_map(|other| both(one, other))).collect();
            }
        }
        found.extend((schema["nullable"] == true).then(|| json!({"type": "null"})));
        found
    }

    fn fits_at(&self, value: &Value, schema: &Value, depth: usize) -> bool {
        if !schema.is_object() {
            return *schema != false;
        }
        // OpenAPI's keyword, with which transformers describes an Optional.
        let is_null = value.is_null() && schema["nullable"] == true;
        self.spend(1, depth) && (is_null || self.passes(value, schema, depth + 1))
    }

    fn passes(&self, value: &Value, schema: &Value, depth: usize) -> bool {
        let fits = |part: &Value| self.fits_at(value, part, depth);
        let [texts, any_of, one_of] = ["enum", "anyOf", "oneOf"].map(|keyword| listed(schema, keyword));
        types(schema).iter().any(|name| is(value, name))
            && schema.get("const").is_none_or(|only| equal(value, only))
            && (texts.is_empty() || among(value, texts))
            && self.parts(schema).all(fits)
            && (any_of.is_empty() || any_of.iter().any(fits))
            && (one_of.is_empty() || one_of.iter().filter(|part| fits(part)).count() == 1)
            && !schema.get("not").is_some_and(fits)
            && schema.get("if").is_none_or(|test| fits(&schema[if fits(test) { "then" } else { "else" }]))
            && match value {
                Value::Number(_) => number_fits(value, schema),
                Value::String(text) => {
                    let matched = schema["pattern"].as_str().and_then(|pattern| matches(pattern, text));
                    counted(text.chars().count(), schema, "Length") && matched != Some(false)
                }
                Value::Array(all) => self.items_fit(all, schema, depth),
                Value::Object(all) => {
                    counted(all.len(), schema, "Properties")
                        && required(schema).all(|key| all.contains_key(key))
                        && all.keys().all(|key| self.member_fits(value, key, schema, depth))
                }
                _ => true,
            }
    }

    fn items_fit(&self, all: &[Value], schema: &Value, depth: usize) -> bool {
        let (first, rest) = items(schema);
        let contains = |part| {
            let matching = all.iter().filter(|item| self.fits_at(item, part, depth)).count();
            counted(matching, schema, "Contains") && (matching > 0 || schema.get("minContains").is_some())
        };
        counted(all.len(), schema, "Items")
            && all.iter().enumerate().all(|(n, item)| self.fits_at(item, first.get(n).unwrap_or(rest), depth))
            && (schema["uniqueItems"] != true || !(0..all.len()).any(|n| among(&all[n], &all[..n])))
            && schema.get("contains").is_none_or(contains)
    }

    fn member_fits(&self, object: &Value, key: &str, schema: &Value, depth: usize) -> bool {
        let mut parts = of_key(schema, key);
        parts.extend(parts.is_empty().then(|| &schema["additionalProperties"]));
        let has_needed = |keyword: &&str| match &schema[*keyword][key] {
            Value::Array(needed) => self.fits_at(object, &json!({"required": needed}), depth),
            needed => self.fits_at(object, needed, depth),
        };
        parts.iter().all(|part| self.fits_at(&object[key], part, depth))
            && (self.fits_at(&object[key], &schema["unevaluatedProperties"], depth)
                || self.covers(object, key, schema, depth))
            && self.fits_at(&key.into(), &schema["propertyNames"], depth)
            && ["dependencies", "dependentRequired", "dependentSchemas"].iter().all(has_needed)
    }

    /// Whether the schema, or a part of it that the object fits, leaves the key no longer unevaluated.
    fn covers(&self, object: &Value, key: &str, schema: &Value, depth: usize) -> bool {
        if schema.get("additionalProperties").is_some() || !of_key(schema, key).is_empty() {
            return true;
        }
        let mut parts =
            Vec::from_iter(self.parts(schema).chain(listed(schema, "anyOf")).chain(listed(schema, "oneOf")));
        let dependent = mapped(schema, "dependentSchemas").filter(|(name, _)| object.get(name).is_some());
        parts.extend(dependent.map(|(_, part)| part));
        if let Some(test) = schema.get("if") {
            parts.extend([test, &schema[if self.fits_at(object, test, depth) { "then" } else { "else" }]]);
        }
        parts.into_iter().any(|part| {
            part.is_object()
                && self.fits_at(object, part, depth)
                && (part.get("unevaluatedProperties").is_some() || self.covers(object, key, part, depth + 1))
        })
    }
}

pub fn listed<'a>(schema: &'a Value, keyword: &str) -> &'a [Value] {
    schema[keyword].as_array().map_or(&[], Vec::as_slice)
}

pub fn mapped<'a>(
    schema: &'a Value,
    keyword: &str,
) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
    schema[keyword].as_object().into_iter().flatten()
}

pub fn count(schema: &Value, keyword: &str) -> Option<usize> {
    whole(&schema[keyword])?.try_into().ok()
}

pub fn required(schema: &Value) -> impl Iterator<Item = &str> {
    listed(schema, "required").iter().filter_map(Value::as_str)
}

/// The schemas of an array's first items, and of the rest. Before 2020, `items` could be the first.
pub fn items(schema: &Value) -> (&[Value], &Value) {
    match &schema["items"] {
        Value::Array(first) => (first, &schema["additionalItems"]),
        rest => (listed(schema, "prefixItems"), rest),
    }
}

/// The schemas that an object's schema has for a key, by a pattern or by name.
fn of_key<'a>(schema: &'a Value, key: &str) -> Vec<&'a Value> {
    let patterns = mapped(schema, "patternProperties").filter(|(each, _)| matches(each, key) == Some(true));
    patterns.map(|(_, part)| part).chain(schema["properties"].get(key)).collect()
}

fn named_parts(root: &Value) -> HashMap<String, &Value> {
    let (mut found, mut pending) = (HashMap::new(), vec![root]);
    while let Some(part) = pending.pop() {
        for (prefix, keyword) in [("", "$id"), ("#", "$anchor")] {
            found.extend(part[keyword].as_str().map(|name| (format!("{prefix}{name}"), part)));
        }
        pending.extend(part.as_array().into_iter().flatten());
        pending.extend(part.as_object().into_iter().flat_map(|all| all.values()));
    }
    found
}

/// A reference is a URI, in which %3C stands for <.
fn unquoted(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let code = piece
            .split_at_checked(2)
            .and_then(|(code, rest)| Some((u8::from_str_radix(code, 16).ok()?, rest)));
        let (byte, rest) = code.unwrap_or((b'%', piece));
        bytes.push(byte);
        bytes.extend(rest.bytes());
    }
    String::from_utf8_lossy(&bytes).into()
}

fn types(schema: &Value) -> Vec<&'static str> {
    let known = |name: &Value| match name.as_str()?.to_lowercase().as_str() {
        "str" => Some("string"),
        "int" | "integer" => Some("integer"),
        "float" => Some("number"),
        "bool" => Some("boolean"),
        "list" | "tuple" => Some("array"),
        "dict" => Some("object"),
        name => TYPES.into_iter().find(|each| *each == name),
    };
    let given = Some(listed(schema, "type")).filter(|names| !names.is_empty());
    let given = given.unwrap_or(std::slice::from_ref(&schema["type"]));
    given.iter().map(known).collect::<Option<_>>().unwrap_or_else(|| TYPES.into())
}

fn is(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(_) => name == "number" || (name == "integer" && real(value).fract() == 0.0),
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}

fn real(number: &Value) -> f64 {
    number.as_f64().unwrap_or(f64::NAN)
}

/// Also of a float such as 3.0, which is all that protobuf has.
fn whole(number: &Value) -> Option<i128> {
    let float = Some(real(number)).filter(|float| float.fract() == 0.0 && float.abs() < 1e38);
    number.as_number()?.as_i128().or(float.map(|float| float as i128))
}

/// None unless both are numbers.
fn compare(one: &Value, other: &Value) -> Option<Ordering> {
    whole(one).zip(whole(other)).map_or_else(|| real(one).partial_cmp(&real(other)), |(a, b)| Some(a.cmp(&b)))
}

fn equal(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| equal(a, b)))
        }
        _ => one == other || compare(one, other) == Some(Ordering::Equal),
    }
}

fn among(value: &Value, others: &[Value]) -> bool {
    others.iter().any(|other| equal(value, other))
}

/// What two variants have in common, or a little more.
fn both(one: &Value, other: &Value) -> Option<Value> {
    let kind = match (one["type"].as_str()?, other["type"].as_str()?) {
        ("integer", "number") | ("number", "integer") => "integer",
        (ours, theirs) => (ours == theirs).then_some(ours)?,
    };
    let mut both = one.clone();
    both.as_object_mut()?.extend(other.as_object()?.clone());
    both["type"] = kind.into();
    let mut seen = HashSet::new();
    both["required"] = required(one).chain(required(other)).filter(|key| seen.insert(*key)).collect();
    if mapped(one, "properties").next().is_some() {
        both["properties"] = one["properties"].clone();
        for (key, theirs) in mapped(other, "properties") {
            let shared = one["properties"].get(key).map(|ours| all_of([ours, theirs]));
            both["properties"][key] = shared.unwrap_or_else(|| theirs.clone());
        }
    }
    let mut enums = [one, other].map(|each| listed(each, "enum")).into_iter().filter(|all| !all.is_empty());
    if let (Some(first), second) = (enums.next(), enums.next()) {
        let kept = first.iter().filter(|each| is(each, kind) && second.is_none_or(|all| among(each, all)));
        both["enum"] = Some(Vec::from_iter(kept.cloned())).filter(|kept| !kept.is_empty())?.into();
    }
    Some(both)
}

/// Flat and short, or it would grow with each part of a long allOf.
fn all_of(schemas: [&Value; 2]) -> Value {
    let parts = schemas.into_iter().flat_map(|each| match each.as_object() {
        Some(keywords) if keywords.keys().eq(["allOf"]) => listed(each, "allOf"),
        _ => std::slice::from_ref(each),
    });
    json!({"allOf": Vec::from_iter(parts.take(MAX_SHARED))})
}

fn counted(found: usize, schema: &Value, what: &str) -> bool {
    let [least, most] = ["min", "max"].map(|end| count(schema, &format!("{end}{what}")));
    (least.unwrap_or(0)..=most.unwrap_or(usize::MAX)).contains(&found)
}

fn number_fits(value: &Value, schema: &Value) -> bool {
    let tests = [Ordering::is_ge, Ordering::is_le, Ordering::is_gt, Ordering::is_lt];
    let within = |index: usize| {
        // In draft 4, exclusiveMinimum only says how to read minimum.
        let keyword = BOUNDS[if schema[BOUNDS[index]] == true { index % 2 } else { index }];
        compare(value, &schema[keyword]).is_none_or(tests[index])
    };
    let (step, times) = (&schema["multipleOf"], real(value) / real(&schema["multipleOf"]));
    let is_multiple = || match whole(value).zip(whole(step)) {
        Some((value, step)) => value % step == 0,
        None => (times - times.round()).abs() <= 4.0 * f64::EPSILON * times.abs(), // 0.3 / 0.1 isn't quite 3
    };
    (0..BOUNDS.len()).all(within) && (step.as_f64().is_none_or(|step| step <= 0.0) || is_multiple())
}

/// None for what isn't a pattern. The tokenizer's engine has look-ahead, and limits its own backtracking.
fn matches(pattern: &str, text: &str) -> Option<bool> {
    Some(SysRegex::new(&in_rusts_syntax(pattern)).ok()?.find_iter(text).next().is_some())
}

/// To JavaScript and Python, \< is a plain character, and so are the hyphen of [\w-.] and the second [ of [[a].
fn in_rusts_syntax(pattern: &str) -> String {
    let in_class = |part: &Captures| match (part.get(2), part.get(4)) {
        (Some(class), _) => [&part[1], class.as_str(), &part[3]].concat().replace('-', r"\-"),
        (_, Some(_)) => r"\[".into(),
        _ => part[0].to_owned(),
    };
    let outside = |part: &Captures| match (part.get(1), part.get(2)) {
        (Some(angle), _) => angle.as_str().to_owned(),
        (_, Some(class)) => format!("[{}]", IN_CLASS.replace_all(class.as_str(), in_class)),
        _ => part[0].to_owned(),
    };
    ESCAPE_OR_CLASS.replace_all(pattern, outside).into()
}
