//! Finds a keyword of a tool's schema whose value can't be read. Mirrors qnn_llama/text/schemas/keywords.py.

use serde_json::Value;

/// What is wrong in the schema of a tool's function, if anything is.
pub fn malformed_keyword(function: &Value) -> Option<String> {
    ["parameters", "input_schema"].into_iter().find_map(|keyword| problem(keyword, &function[keyword]))
}

fn problem(keyword: &str, value: &Value) -> Option<String> {
    if let Some((kind, false)) = rule(keyword, value)
        && !(value.is_null() || value.is_object())
    {
        return Some(format!("{keyword} must be {kind}, and is {:.80}", value.to_string()));
    }
    match keyword {
        "properties" | "patternProperties" | "$defs" | "definitions" | "dependentSchemas" => {
            value.as_object()?.values().find_map(problem_within)
        }
        "parameters" | "input_schema" | "items" | "prefixItems" | "additionalItems" => problem_within(value),
        "additionalProperties" | "contains" | "propertyNames" => problem_within(value),
        "anyOf" | "oneOf" | "allOf" | "not" | "if" | "then" | "else" => problem_within(value),
        _ => None,
    }
}

fn problem_within(schema: &Value) -> Option<String> {
    match schema {
        Value::Array(parts) => parts.iter().find_map(problem_within),
        _ => schema.as_object()?.iter().find_map(|(keyword, value)| problem(keyword, value)),
    }
}

/// The kind of value that the keyword takes, and whether this is one.
fn rule(keyword: &str, value: &Value) -> Option<(&'static str, bool)> {
    let counted = keyword.strip_prefix("min").or(keyword.strip_prefix("max"));
    Some(match keyword {
        "minimum" | "maximum" | "multipleOf" => ("a number", value.is_number()),
        "exclusiveMinimum" | "exclusiveMaximum" => ("a number", value.is_number() || value.is_boolean()),
        _ if matches!(counted, Some("Length" | "Items" | "Properties" | "Contains")) => {
            ("a count", value.as_f64().is_some_and(|count| count >= 0.0 && count.fract() == 0.0))
        }
        "enum" | "anyOf" | "oneOf" | "allOf" | "prefixItems" => ("a list", value.is_array()),
        "required" => ("a list", value.is_array() || value.is_boolean()),
        "pattern" => ("text", value.is_string()),
        "uniqueItems" | "additionalProperties" => ("true or false", value.is_boolean()),
        "parameters" | "input_schema" | "properties" | "items" => {
            ("an object", value.is_array() || value.is_boolean())
        }
        _ => return None,
    })
}
