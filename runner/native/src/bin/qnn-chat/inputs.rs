//! Reads what a user gives a chat: a piped prompt, JSON files, and KEY=VALUE pairs. Mirrors qnn_llama/cli/inputs.py.

use std::io::{self, BufRead, IsTerminal, Read};
use std::iter;
use std::path::PathBuf;

use qnn_llama::text::exact_json::check_integers;
use qnn_llama::{Result, ensure, error};
use serde_json::{Map, Value, json};

const MAX_INPUT_BYTES: u64 = 4 << 20;

/// With ~ expanded, and without the quotes that a terminal puts around a file that is dropped on it.
pub fn user_path(text: &str) -> PathBuf {
    let text =
        ['\'', '"'].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text);
    match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => text.into(),
    }
}

/// The schema may lie in the wrapper that OpenAI's response_format has, which would otherwise allow anything.
pub fn read_schema(path: &str) -> Result<Value> {
    let unwrap = |outer: Value, wrapper: &str| outer.get(wrapper).cloned().unwrap_or(outer);
    let schema = ["response_format", "json_schema", "schema"].into_iter().fold(read_json(path)?.0, unwrap);
    ensure!(
        schema.is_object(),
        Usage,
        r#"{path} isn't a JSON schema. Give an object, such as {{"type": "object"}}."#
    );
    Ok(schema)
}

/// OpenAI's form, also from Anthropic's, Gemini's or bare functions, as in qnn_llama/data/row_tools.py.
pub fn read_tools(path: &str) -> Result<Value> {
    let (tools, text) = read_json(path)?;
    check_integers(&text)?;
    let tools = if tools.is_object() { tools.get("tools").cloned().unwrap_or(json!([tools])) } else { tools };
    let declared =
        |each: &Value| each["functionDeclarations"].as_array().cloned().unwrap_or(vec![each.clone()]);
    let wrapped = |tool: Value| {
        let fields = tool.get("function").unwrap_or(&tool).as_object()?.clone().into_iter();
        let renamed = |(key, value)| (if key == "input_schema" { "parameters".into() } else { key }, value);
        let function = Map::from_iter(fields.filter(|(key, _)| key != "type").map(renamed));
        Some(json!({"type": "function", "function": function}))
    };
    Ok(tools.as_array().and_then(|all| all.iter().flat_map(declared).map(wrapped).collect()).unwrap_or(tools))
}

pub fn read_pair(option: &str, text: &str) -> Result<(String, Value)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    let (key, value) = pair.ok_or_else(|| error!(Usage, "--{option} can't be {text:?}. Give KEY=VALUE."))?;
    Ok((key.trim().into(), read_value(value)?))
}

/// JSON, or else the text itself, since a shell takes the quotes away. False must never become a true text.
pub fn read_value(text: &str) -> Result<Value> {
    match (text.trim().to_lowercase().as_str(), serde_json::from_str(text)) {
        (word @ ("true" | "false"), _) => Ok((word == "true").into()),
        ("none", _) => Ok(Value::Null),
        (word, Err(cause)) if word.starts_with(['{', '[', '"']) => {
            Err(error!(Usage, "{text:.80} isn't valid JSON: {cause}. Correct it."))
        }
        (_, Ok(value)) => check_integers(text).map(|()| value),
        _ => Ok(text.into()),
    }
}

/// The value, and its text.
fn read_json(path: &str) -> Result<(Value, String)> {
    let file = std::fs::File::open(user_path(path))
        .map_err(|cause| error!(Usage, "{path} can't be read: {cause}. Check the path."))?;
    let text = read_text(file, path)?;
    let value = serde_json::from_str(&text)
        .map_err(|cause| error!(Usage, "{path} isn't valid JSON: {cause}. Correct it."))?;
    Ok((value, text))
}

pub type Lines = Box<dyn Iterator<Item = Result<String>>>;

/// Those of stdin, as they come. Nothing is read before the first is asked for.
pub fn lines() -> Lines {
    Box::new(
        iter::once_with(open_lines)
            .flat_map(|lines| lines.unwrap_or_else(|cause| Box::new(iter::once(Err(cause))))),
    )
}

/// UTF-16 is a file's, so it is read whole.
fn open_lines() -> Result<Lines> {
    let (mut input, name) = (io::stdin().lock(), "The input");
    if !input.is_terminal() && matches!(input.fill_buf(), Ok([0xFF, 0xFE, ..] | [0xFE, 0xFF, ..])) {
        return Ok(Box::new(
            Vec::from_iter(read_text(input, name)?.lines().map(|line| Ok(line.into()))).into_iter(),
        ));
    }
    let lines = input.split(b'\n').map_while(io::Result::ok);
    Ok(Box::new(lines.map(move |line| read_text(line.strip_suffix(b"\r").unwrap_or(&line), name))))
}

/// UTF-8, or whatever a byte order mark announces, as PowerShell writes one. Line ends become \n, as in Python.
pub fn read_text(source: impl Read, name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    let size = source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes);
    let size = size.map_err(|cause| error!(Usage, "{name} can't be read: {cause}. Check the path."))?;
    let fits = size as u64 <= MAX_INPUT_BYTES;
    ensure!(fits, Usage, "{name} has over {MAX_INPUT_BYTES} bytes. Give a shorter one.");
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed && !text.contains('\0'), Usage, "{name} isn't UTF-8 text. Save it as UTF-8.");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
