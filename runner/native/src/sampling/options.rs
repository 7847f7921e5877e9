//! What a user asks of a reply. Mirrors `Options` in runner/sampling/options.py.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::distribution::Sampling;
use crate::text::chat::Generation;
use crate::text::exact_json::{check_integers, check_members};
use crate::text::messages::{check_tools, function};
use crate::text::tokenizer::check_template_args;
use crate::text::tool_calls::parameters_of;
use crate::{Result, ensure, error};

/// The keyword arguments of Python's `chat`, by the same names. None takes the model's setting, or the default.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    pub max_new_tokens: Option<usize>,
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub logit_bias: BTreeMap<u32, f64>,
    #[serde(deserialize_with = "any_integer")]
    pub seed: Option<u64>,
    #[serde(deserialize_with = "one_or_many")]
    pub stop: Vec<String>,
    pub json_schema: Option<Map<String, Value>>,
    pub choice: Option<Vec<String>>,
    pub regex: Option<String>,
    pub logprobs: Option<usize>,
    pub reasoning_budget: Option<usize>,
    pub skip_special_tokens: Option<bool>,
    pub speculate: Option<bool>,
    pub tools: Vec<Value>,
    /// auto, none, required, or a tool: its name, or an object as OpenAI's.
    pub tool_choice: Option<Value>,
    /// For the user's next message: ids that `Session::add_image` gave.
    pub images: Vec<String>,
    /// They take the place of the session's arguments of the same names.
    pub template_args: Map<String, Value>,
    pub continue_final_message: bool,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        let within =
            |value: Option<f64>, low: f64, high: f64| value.is_none_or(|value| (low..=high).contains(&value));
        let stops_fit =
            self.stop.len() <= 64 && self.stop.iter().all(|stop| (1..=1024).contains(&stop.chars().count()));
        let has_choices = |texts: &Vec<String>| !texts.is_empty() && !texts.contains(&String::new());
        let rules = [
            ("max_new_tokens", self.max_new_tokens != Some(0), "1 or more"),
            ("temperature", within(self.temperature, 0.0, f64::MAX), "0 or more"),
            ("top_k", self.top_k < Some(1 << 31), "below 2147483648"),
            ("top_p", within(self.top_p, 0.0, 1.0), "from 0 to 1"),
            ("min_p", within(self.min_p, 0.0, 1.0), "from 0 to 1"),
            ("repetition_penalty", within(self.repetition_penalty, 0.01, 100.0), "from 0.01 to 100"),
            ("frequency_penalty", within(self.frequency_penalty, -2.0, 2.0), "from -2 to 2"),
            ("presence_penalty", within(self.presence_penalty, -2.0, 2.0), "from -2 to 2"),
            ("logit_bias", self.logit_bias.values().all(|bias| bias.abs() <= 1e9), "from -1e9 to 1e9"),
            ("logprobs", self.logprobs <= Some(20), "from 0 to 20"),
            ("stop", stops_fit, "at most 64 strings of 1 to 1024 characters"),
            ("choice", self.choice.as_ref().is_none_or(has_choices), "one or more texts, none of them empty"),
            ("regex", self.regex.as_deref() != Some(""), "one or more characters"),
        ];
        if let Some((name, _, rule)) = rules.iter().find(|(_, holds, _)| !holds) {
            return Err(error!(Usage, "{name} is out of range. It must be {rule}."));
        }
        ensure!(
            self.constraints() < 2,
            Usage,
            "A reply can follow only one of json_schema, choice and regex. Give one."
        );
        check_tools(&self.tools)?;
        self.callable()?;
        check_template_args(&self.template_args)
    }

    pub(crate) fn is_constrained(&self) -> bool {
        self.constraints() > 0
    }

    pub(crate) fn must_call(&self) -> bool {
        self.tool_choice.as_ref().is_some_and(|choice| choice != "auto" && choice != "none")
    }

    /// The name that `tool_choice` gives.
    pub(crate) fn chosen_tool(&self) -> Option<&Value> {
        let choice = self.tool_choice.as_ref().filter(|&choice| self.must_call() && choice != "required")?;
        Some(if choice.is_string() { choice } else { &function(choice)["name"] })
    }

    /// The schemas of the tools that `tool_choice` lets a reply call, by their names.
    pub(crate) fn callable(&self) -> Result<Map<String, Value>> {
        let mut schemas = parameters_of(&self.tools);
        schemas.retain(|name, _| self.chosen_tool().is_none_or(|chosen| chosen == name));
        ensure!(
            !(self.must_call() && schemas.is_empty()),
            Usage,
            "No tool in tools matches tool_choice. Give tools, and auto, none, required or one's name."
        );
        let conflicts = self.must_call() && (self.regex.is_some() || self.choice.is_some());
        ensure!(
            !conflicts,
            Usage,
            "A reply that must be a call can't follow a regex or choice. Leave one out."
        );
        Ok(schemas)
    }

    fn constraints(&self) -> usize {
        [self.json_schema.is_some(), self.choice.is_some(), self.regex.is_some()]
            .map(usize::from)
            .iter()
            .sum()
    }

    /// Checked, and with the settings of the model's generation_config.json.
    pub(crate) fn resolved(&self, model: &Generation) -> Result<Self> {
        let defaults: Self = parse_options(&Value::from(model.sampling.clone()).to_string())?;
        let mut options = Self {
            max_new_tokens: self.max_new_tokens.or(defaults.max_new_tokens),
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            ..self.clone()
        };
        options.check()?;
        options.tools.retain(|_| self.tool_choice != Some("none".into()));
        options.stop.extend(model.stop.iter().cloned());
        options.logit_bias = model.logit_bias.clone().into_iter().chain(options.logit_bias).collect();
        Ok(options)
    }

    pub(crate) fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(0.0),
            top_k: self.top_k.unwrap_or(0),
            top_p: self.top_p.unwrap_or(1.0),
            min_p: self.min_p.unwrap_or(0.0),
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
        }
    }
}

/// Options from a JSON object. A null stands for the default, and an unknown name is refused.
pub fn parse_options<T: DeserializeOwned>(json: &str) -> Result<T> {
    let mut given: Map<String, Value> = serde_json::from_str(json)
        .map_err(|cause| error!(Usage, "The options aren't a JSON object: {cause}. Correct them."))?;
    // A json_schema has its own rule, under which a bound that far out moves in.
    check_members(json, |name, value| {
        if matches!(name, "tools" | "template_args") { check_integers(value) } else { Ok(()) }
    })?;
    given.retain(|_, value| !value.is_null());
    T::deserialize(&given).map_err(|cause| {
        // serde's message doesn't say which option it was reading.
        let alone =
            |name: &&String| T::deserialize(&Map::from_iter([((*name).clone(), given[*name].clone())]));
        let name = given.keys().find(|name| alone(name).is_err()).map_or("An option", String::as_str);
        error!(Usage, "{name} can't be used as given: {cause}.")
    })
}

/// Python takes a seed modulo 2**64.
fn any_integer<'de, D: Deserializer<'de>>(source: D) -> std::result::Result<Option<u64>, D::Error> {
    Ok(Some(i128::deserialize(source)? as u64))
}

fn one_or_many<'de, D: Deserializer<'de>>(source: D) -> std::result::Result<Vec<String>, D::Error> {
    match Value::deserialize(source)? {
        Value::String(one) => Ok(vec![one]),
        many => Vec::deserialize(many).map_err(serde::de::Error::custom),
    }
}
