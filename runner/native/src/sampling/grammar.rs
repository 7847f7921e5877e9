//! Holds a reply to a JSON schema, a regular expression or a choice of texts. Mirrors runner/sampling/grammar.py.

use std::collections::HashMap;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::options::Options;
use crate::text::schemas::BOUNDS;
use crate::text::token_trie;
use crate::text::tokenizer::Tokenizer;
use crate::{Error, Result, error};

const MAX_CONSTRAINT_BYTES: usize = 1 << 20;
const MAX_SCHEMA_DEPTH: usize = 100;
/// llguidance follows references by recursion. No chain of them is deeper than the depths of all the different
/// ones added up, which is what this limits.
const MAX_REFERENCE_LEVELS: usize = 1200;
/// For that recursion. An app's own threads may have only 1 MB.
const COMPILER_STACK_BYTES: usize = 32 << 20;
/// Its time to intersect patterns doubles with each one. This limits both the patterns that a schema combines with
/// others, and the parts of one allOf, which may be references to patterns.
const MAX_INTERSECTED: usize = 16;
/// It reads every number as a float.
const MAX_EXACT: f64 = ((1u64 << 53) - 1) as f64;
const BY_NAME: &str = "properties patternProperties $defs definitions";
const ANNOTATIONS: &str = "$schema $id $comment title description default examples x-guidance";
const KEYWORDS: &str = "type enum const $ref anyOf oneOf allOf not if properties required items additionalProperties \
                        patternProperties prefixItems pattern format multipleOf uniqueItems";

/// How a JSON value usually ends. Little in a prompt predicts these, and forced tokens often follow them.
const VALUE_ENDS: [&str; 6] = ["\",", "\"}", "\"]", "\"],", ",", "}"];
const VALUE_END_CHANCE: f64 = 0.15;

/// Tokens and their chances, or their weights.
pub type Guesses = Vec<(u32, f64)>;

/// What all the grammars of a model share.
pub struct Grammars {
    factory: ParserFactory,
    value_ends: Vec<u32>,
}

impl Grammars {
    pub fn new(tokenizer: &Arc<Tokenizer>) -> Result<Self> {
        let tokens = token_trie::build(tokenizer)?;
        let ends = VALUE_ENDS.iter().map(|text| tokens.tokenize(text)).filter(|ids| ids.len() == 1);
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| refusal("constraint", cause))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, value_ends: ends.flatten().collect() })
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.factory.tok_env().tokenize(text)
    }
}

pub struct Grammar<'a> {
    matcher: Matcher,
    name: &'static str,
    value_ends: &'a [u32],
}

impl<'a> Grammar<'a> {
    pub fn new(shared: &'a Grammars, options: &Options) -> Result<Self> {
        let (name, value_ends) = match (&options.json_schema, &options.choice) {
            (Some(_), _) => ("JSON schema", &shared.value_ends[..]),
            (_, Some(_)) => ("choice", &[][..]),
            _ => ("regex", &[][..]),
        };
        Self::compile(shared, name, value_ends, source(options).map_err(|cause| refusal(name, cause))?)
    }

    pub fn of_calls(shared: &'a Grammars, lark: String) -> Result<Self> {
        const NAME: &str = "tools' schema";
        if lark.len() > MAX_CONSTRAINT_BYTES {
            return Err(refusal(NAME, "it is too long"));
        }
        Self::compile(shared, NAME, &shared.value_ends, TopLevelGrammar::from_lark(lark))
    }

    fn compile(
        shared: &Grammars,
        name: &'static str,
        value_ends: &'a [u32],
        source: TopLevelGrammar,
    ) -> Result<Self> {
        let compile = || {
            let mut grammar =
                Self { matcher: Matcher::new(shared.factory.create_parser(source)), name, value_ends };
            grammar.allowed().map(|_| grammar)
        };
        std::thread::scope(|scope| {
            let thread =
                std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            let thread =
                thread.map_err(|cause| error!(Engine, "No thread can be started: {cause}. Try again."))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    pub fn finished(&self) -> bool {
        self.matcher.is_stopped()
    }

    /// A bit for each id that may come next.
    pub fn allowed(&mut self) -> Result<Vec<u8>> {
        let mask = self.matcher.compute_mask_or_eos().map_err(|cause| refusal(self.name, cause))?;
        Ok(mask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(|cause| refusal(self.name, cause))
    }

    pub fn is_complete(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(true)
    }

    pub fn allows(&mut self, token: u32) -> bool {
        !self.finished() && self.matcher.validate_tokens(&[token]).is_ok_and(|count| count == 1)
    }

    /// Advances, if the token is allowed.
    pub fn takes(&mut self, token: u32) -> bool {
        self.allows(token) && self.advance(token).is_ok()
    }

    /// What to draft after `branch`: the token that is forced there, or else the guesses that are allowed.
    pub fn narrow(&self, branch: &[u32], mut guesses: Guesses) -> Guesses {
        let mut ahead = self.matcher.deep_clone();
        if ahead.consume_tokens(branch).is_err() || ahead.is_stopped() {
            return Vec::new();
        }
        if let Some(&forced) = ahead.compute_ff_tokens().first() {
            return vec![(forced, 1.0)];
        }
        for &end in self.value_ends {
            match guesses.iter_mut().find(|(token, _)| *token == end) {
                Some((_, chance)) => *chance = chance.max(VALUE_END_CHANCE),
                None => guesses.push((end, VALUE_END_CHANCE)),
            }
        }
        guesses.retain(|&(token, _)| ahead.validate_tokens(&[token]).is_ok_and(|count| count > 0));
        guesses.sort_by(|a, b| b.1.total_cmp(&a.1));
        guesses
    }
}

fn refusal(name: &str, cause: impl ToString) -> Error {
    error!(Usage, "The {name} can't be enforced: {:.500}. Correct or simplify it.", cause.to_string().trim())
}

fn source(options: &Options) -> std::result::Result<TopLevelGrammar, String> {
    let within_limit = |text: String| match text.len() {
        ..=MAX_CONSTRAINT_BYTES => Ok(text),
        _ => Err(format!("it has over {MAX_CONSTRAINT_BYTES} bytes")),
    };
    if let Some(schema) = &options.json_schema {
        let mut schema = Value::from(schema.clone());
        check_schema(&schema)?;
        make_numbers_exact(&mut schema)?;
        within_limit(schema.to_string())?;
        // Given free whitespace, a small model can write it for ever.
        let mut style = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        for (key, value) in schema["x-guidance"].as_object().into_iter().flatten() {
            style[key] = value.clone();
        }
        style["lenient"] = false.into();
        schema["x-guidance"] = style;
        return Ok(TopLevelGrammar::from_json_schema(schema));
    }
    if let Some(choice) = &options.choice {
        let texts: Vec<_> = choice.iter().map(|text| json!(text).to_string()).collect();
        return within_limit(format!("start: CHOICE\nCHOICE: {}", texts.join(" | ")))
            .map(TopLevelGrammar::from_lark);
    }
    Ok(TopLevelGrammar::from_regex(&within_limit(options.regex.clone().unwrap_or_default())?))
}

fn is_in(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known == name)
}

/// Refuses a schema that needs a number which a float would round. A bound that far out moves in a little.
pub fn make_numbers_exact(schema: &mut Value) -> std::result::Result<(), String> {
    if let Value::Array(parts) = schema {
        return parts.iter_mut().try_for_each(make_numbers_exact);
    }
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        let far = value.as_f64().filter(|bound| BOUNDS.contains(&key.as_str()) && bound.abs() > MAX_EXACT);
        match (far.map(|bound| bound.clamp(-1e308, 1e308)), value) {
            (Some(bound @ 0.0..), value) if key.ends_with("aximum") => *value = bound.next_down().into(),
            (Some(bound @ ..0.0), value) if key.ends_with("inimum") => *value = bound.next_up().into(),
            (_, value) if far.is_some() || is_in("const enum", key) => check_literal(value)?,
            (_, Value::Object(all)) if is_in(BY_NAME, key) => {
                all.values_mut().try_for_each(make_numbers_exact)?
            }
            (_, value) if !is_in(ANNOTATIONS, key) => make_numbers_exact(value)?,
            _ => {}
        }
    }
    Ok(())
}

fn check_literal(value: &Value) -> std::result::Result<(), String> {
    match value {
        Value::Array(all) => all.iter().try_for_each(check_literal),
        Value::Object(all) => all.values().try_for_each(check_literal),
        _ if value.as_f64().is_some_and(|number| number.abs() > MAX_EXACT) => {
            Err(format!("{value} is beyond ±{MAX_EXACT}, and would be rounded. Write it as a string"))
        }
        _ => Ok(()),
    }
}

fn check_schema(schema: &Value) -> std::result::Result<(), String> {
    let is_keyword = |name: &&String| {
        is_in(KEYWORDS, name) || ["min", "max", "exclusive"].iter().any(|start| name.starts_with(start))
    };
    let names: Vec<_> = schema
        .as_object()
        .into_iter()
        .flat_map(|map| map.keys())
        .filter(|name| !is_in(ANNOTATIONS, name))
        .collect();
    if !names.is_empty() && !names.iter().any(is_keyword) {
        return Err(r#"it has no keyword such as "type" or "properties", so it would allow any JSON"#.into());
    }
    let mut patterns = 0;
    // The deepest use of each reference, by the $id that it starts from.
    let (mut references, mut pending) = (HashMap::new(), vec![(schema, Arc::<str>::from(""), 1)]);
    while let Some((value, mut base, depth)) = pending.pop() {
        if depth > MAX_SCHEMA_DEPTH {
            return Err(format!("it is nested over {MAX_SCHEMA_DEPTH} levels deep"));
        }
        if let Some(id) = value["$id"].as_str() {
            base = format!("{base}{id}").into();
        }
        if let Some(target) = value["$ref"].as_str() {
            let deepest = references.entry((base.clone(), target)).or_insert(0);
            *deepest = depth.max(*deepest);
        }
        let parts = value["allOf"].as_array().map_or(&[][..], Vec::as_slice);
        if ["allOf", "anyOf", "oneOf", "$ref"].iter().any(|&key| value.get(key).is_some()) {
            patterns += parts.iter().chain([value]).filter(|part| part.get("pattern").is_some()).count();
        }
        if parts.len().max(patterns) > MAX_INTERSECTED {
            return Err(format!("it combines over {MAX_INTERSECTED} patterns, or parts of an allOf"));
        }
        let children = value
            .as_object()
            .into_iter()
            .flat_map(|map| map.values())
            .chain(value.as_array().into_iter().flatten());
        pending.extend(
            children
                .filter(|child| child.is_object() || child.is_array())
                .map(|child| (child, base.clone(), depth + 1)),
        );
    }
    match references.values().sum() {
        ..=MAX_REFERENCE_LEVELS => Ok(()),
        _ => Err(format!(
            "its {} different $ref could nest over {MAX_REFERENCE_LEVELS} levels deep",
            references.len()
        )),
    }
}
