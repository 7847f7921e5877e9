//! JSON as Python's json.dumps writes it, which is the form that models were trained on.

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Error, Value};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(minijinja::ErrorKind::InvalidOperation, message.into())
}

const MAX_JSON_DEPTH: usize = 200;

/// With a space after commas and colons, and letters as they are.
pub fn dump(value: &serde_json::Value) -> String {
    let style =
        JsonStyle { indent: None, comma: ", ".into(), colon: ": ".into(), ascii: false, sorted: false };
    style.write(&Serde(value).into(), 0).expect("JSON that was parsed, and so is shallow")
}

/// The filter tojson.
pub fn to_json(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(count) => " ".repeat(count.min(64)),
        None => indent.to_string(),
    });
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        _ => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sorted = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    JsonStyle { indent, comma, colon, ascii, sorted }.write(value, 0)
}

struct JsonStyle {
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sorted: bool,
}

impl JsonStyle {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (brackets, items): (_, Result<Vec<_>, _>) = match value.kind() {
            _ if depth > MAX_JSON_DEPTH => return Err(invalid("a value is nested too deeply")),
            ValueKind::None => return Ok("null".into()),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number if value.is_integer() => return Ok(value.to_string()),
            ValueKind::Number => return Ok(python_float(value.clone().try_into()?)),
            ValueKind::String => return Ok(self.quoted(value.as_str().unwrap_or_default())),
            ValueKind::Seq | ValueKind::Iterable => {
                (["[", "]"], value.try_iter()?.map(|item| self.write(&item, depth + 1)).collect())
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorted {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.write(&value.get_item(key)?, depth + 1)?;
                    Ok(self.quoted(&key.to_string()) + &self.colon + &item)
                };
                (["{", "}"], keys.iter().map(entry).collect())
            }
            kind => return Err(invalid(format!("a value of type {kind} can't be written as JSON"))),
        };
        let (items, [open, close]) = (items?, brackets);
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let line = |depth| indent.map_or(String::new(), |indent| format!("\n{}", indent.repeat(depth)));
        let inner = items.join(&(self.comma.clone() + &line(depth + 1)));
        Ok(format!("{open}{}{inner}{}{close}", line(depth + 1), line(depth)))
    }

    fn quoted(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ascii {
            return quoted;
        }
        let escaped =
            |unit: u16| if unit < 0x7F { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        quoted.encode_utf16().map(escaped).collect()
    }
}

/// Rust switches to an exponent at the same sizes as Python, but gives it no plus sign and no leading zero.
pub fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
