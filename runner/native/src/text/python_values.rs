//! What templates use of Python's values, where MiniJinja lacks it or does it otherwise.

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, State, Value};

use super::python_json::{invalid, python_float};
use super::{is_space, lstrip, rstrip};

const MAX_WIDTH: usize = 1 << 20;

/// As Python's str(), which gives very small and very large floats an exponent.
pub fn python_str(value: &Value) -> String {
    match f64::try_from(value.clone()) {
        Ok(number) if value.kind() == ValueKind::Number && !value.is_integer() => python_float(number),
        _ => value.to_string(),
    }
}

/// The filter trim.
pub fn trim(value: &Value, letters: Option<&str>) -> String {
    let text = python_str(value);
    text.trim_matches(|letter| letters.map_or_else(|| is_space(letter), |all| all.contains(letter))).into()
}

/// The methods that minijinja-contrib lacks or has otherwise, and then its own.
pub fn python_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let one = || from_args::<(&str,)>(arguments).map(|(text,)| text);
    let three = |parts: [&str; 3]| parts.into_iter().map(Value::from).collect();
    Ok(match (value.as_str(), method) {
        (Some(text), "strip") if arguments.is_empty() => lstrip(rstrip(text)).into(),
        (Some(text), "lstrip") if arguments.is_empty() => lstrip(text).into(),
        (Some(text), "rstrip") if arguments.is_empty() => rstrip(text).into(),
        (Some(text), "removeprefix") => text.strip_prefix(one()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(one()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let mark = one()?;
            three(text.split_once(mark).map_or([text, "", ""], |(before, after)| [before, mark, after]))
        }
        (Some(text), "rpartition") => {
            let mark = one()?;
            three(text.rsplit_once(mark).map_or(["", "", text], |(before, after)| [before, mark, after]))
        }
        (Some(text), "split" | "rsplit") => split(text, arguments, method == "rsplit")?,
        (Some(text), "ljust" | "rjust") => {
            let (width, fill): (usize, Option<&str>) = from_args(arguments)?;
            if width > MAX_WIDTH {
                return Err(invalid("a text is padded too far"));
            }
            let padding = fill.unwrap_or(" ").repeat(width.saturating_sub(text.chars().count()));
            if method == "ljust" { format!("{text}{padding}") } else { format!("{padding}{text}") }.into()
        }
        (Some(text), "index") => {
            let start = text.find(one()?).ok_or_else(|| invalid("substring not found"))?;
            text[..start].chars().count().into()
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (Value,) = from_args(arguments)?;
            let position = value.try_iter()?.position(|item| item == wanted);
            position.ok_or_else(|| invalid("a value is not in the list"))?.into()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    })
}

/// Splitting from the right is splitting the reversed text, with each part turned back.
fn split(text: &str, arguments: &[Value], from_right: bool) -> Result<Value, Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(arguments)?;
    let (mark, splits): (Option<&str>, Option<i64>) = from_args(positional)?;
    let (mark, splits) = (mark.or(named.get("sep")?), splits.or(named.get("maxsplit")?));
    let most = splits.and_then(|count| usize::try_from(count).ok()).unwrap_or(usize::MAX);
    let turned = |text: &str| if from_right { text.chars().rev().collect() } else { text.to_owned() };
    let text = turned(text);
    let mut parts: Vec<_> = match mark {
        Some("") => return Err(invalid("empty separator")),
        Some(mark) => text.splitn(most.saturating_add(1), &turned(mark)).map(turned).collect(),
        None => {
            let (mut parts, mut rest) = (Vec::new(), lstrip(&text));
            while !rest.is_empty() {
                let end = rest.find(is_space).filter(|_| parts.len() < most).unwrap_or(rest.len());
                parts.push(turned(&rest[..end]));
                rest = lstrip(&rest[end..]);
            }
            parts
        }
    };
    if from_right {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}
