//! Messages and tools as clients give them, in the one form that templates read.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use super::exact_json::check_integers;
use super::schemas::keywords::malformed_keyword;
pub use crate::files::state::{Message, has_role, image_keys};
use crate::{Result, ensure, error};

/// In a prompt, or the part of a conversation that the model sees. Tokenizing takes up to 300 times as much memory.
const MAX_TEXT_BYTES: usize = 1 << 20;
const FORM: &str = r#"Give a message as text, or a list of {"role": text, "content": text}."#;

pub fn message(role: &str, content: &str) -> Message {
    Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())])
}

/// The text of a message with images too, whose content is a list of parts.
pub fn text_of(message: &Message) -> Cow<'_, str> {
    match message.get("content") {
        Some(Value::Array(parts)) => {
            Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n").into()
        }
        _ => content(message).into(),
    }
}

/// The images come first, as the models' own processors put them.
pub fn user_message(text: &str, image_keys: &[String]) -> Message {
    let images = image_keys.iter().map(|key| json!({"type": "image", "id": key}));
    let parts = images.chain([json!({"type": "text", "text": text})]).collect();
    Map::from_iter([("role".into(), "user".into()), ("content".into(), parts)])
}

/// Empty for a message with images.
pub fn content(message: &Message) -> &str {
    message.get("content").and_then(Value::as_str).unwrap_or_default()
}

/// A tool or a call may be wrapped as OpenAI does it, or not.
pub fn function(tool: &Value) -> &Value {
    tool.get("function").unwrap_or(tool)
}

/// Comes before tokenizing, which would run out of memory first.
pub fn check_length(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_TEXT_BYTES,
        ContextOverflow,
        "The text has over {MAX_TEXT_BYTES} bytes, more than any context holds. Shorten it."
    );
    Ok(())
}

pub fn checked_messages(messages: Vec<Message>) -> Result<Vec<Message>> {
    ensure!(!messages.is_empty(), Usage, "{FORM}");
    messages.into_iter().map(checked_message).collect()
}

pub fn check_tools(tools: &[Value]) -> Result<()> {
    ensure!(
        tools.iter().all(|tool| function(tool)["name"].is_string()),
        Usage,
        r#"Give tools as a list of {{"type": "function", "function": {{"name": text, ...}}}}."#
    );
    for function in tools.iter().map(function) {
        if let Some(problem) = malformed_keyword(function) {
            let name = function["name"].as_str().unwrap_or_default();
            return Err(error!(Usage, "In the schema of the tool {name}, {problem}. Correct it."));
        }
    }
    Ok(())
}

pub fn checked_message(mut message: Message) -> Result<Message> {
    let has_content = message.contains_key("content");
    // Templates test whether a key is there, so one with no value must not be.
    message.retain(|_, value| !value.is_null() && *value != json!([]));
    ensure!(message.get("role").is_some_and(Value::is_string), Usage, "{FORM}");
    match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => calls.iter_mut().try_for_each(check_call)?,
        Some(_) => check_call(&mut Value::Null)?,
        None => ensure!(has_content, Usage, "{FORM}"),
    }
    let may_have_images = has_role(&message, "user") || has_role(&message, "tool");
    let checked = match message.get("content") {
        Some(Value::String(_)) => return Ok(message),
        Some(Value::Array(parts)) if !parts.iter().all(is_text) => {
            parts.iter().map(|part| checked_part(part, may_have_images)).collect::<Result<_>>()?
        }
        None | Some(Value::Array(_)) => text_of(&message).into(),
        Some(_) => return Err(error!(Usage, "{FORM}")),
    };
    message.insert("content".into(), checked);
    Ok(message)
}

/// Its type decides, since some clients send every kind of part with an empty text.
fn is_text(part: &Value) -> bool {
    let is_empty =
        |value: &Value| json!([null, false, 0, "", [], {}]).as_array().is_some_and(|all| all.contains(value));
    let is_alone = || {
        part.as_object().is_some_and(|all| all.iter().all(|(key, value)| key == "text" || is_empty(value)))
    };
    let says_so = matches!(part["type"].as_str(), Some("text" | "input_text" | "output_text"));
    part["text"].is_string() && (says_so || is_alone())
}

fn checked_part(part: &Value, may_be_image: bool) -> Result<Value> {
    match (&part["text"], &part["id"]) {
        (Value::String(text), _) if is_text(part) => Ok(json!({"type": "text", "text": text})),
        (_, Value::String(key)) if may_be_image && part["type"] == "image" => {
            Ok(json!({"type": "image", "id": key}))
        }
        _ => Err(error!(
            Usage,
            r#"A message has only text parts, and a user's also images. Add an image to the session as pixels, and name it as {{"type": "image", "id": ID}}."#
        )),
    }
}

/// Arguments are JSON text on the wire, and templates expect the object.
fn check_call(call: &mut Value) -> Result<()> {
    let function = if call.get("function").is_some() { &mut call["function"] } else { call };
    let Some(name) = function["name"].as_str() else {
        return Err(error!(
            Usage,
            r#"Give tool_calls as a list of {{"function": {{"name": text, "arguments": object}}}}."#
        ));
    };
    let arguments = match &function["arguments"] {
        Value::Null => json!({}),
        Value::String(text) if text.is_empty() => json!({}),
        Value::String(text) => {
            check_integers(text)?;
            serde_json::from_str(text).unwrap_or_default()
        }
        given => given.clone(),
    };
    let is_object = arguments.is_object();
    ensure!(is_object, Usage, "The arguments of a call of {name} aren't a JSON object. Correct them.");
    let mut parsed = Map::from_iter([("name".into(), name.into())]);
    parsed.extend(function.as_object().cloned().unwrap_or_default());
    parsed.insert("arguments".into(), arguments);
    *function = parsed.into();
    Ok(())
}
