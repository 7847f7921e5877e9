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

/// The filter center.
pub fn center(value: &Value, width: Option<usize>, named: Kwargs) -> Result<String, Error> {
    padded(&python_str(value), "center", width.or(named.get("width")?).unwrap_or(80), " ")
}

/// The filter escape, with MarkupSafe's spellings.
pub fn escape(value: &Value) -> Value {
    if value.is_safe() {
        return value.clone();
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    Value::from_safe_string(
        entities.iter().fold(python_str(value), |text, (from, to)| text.replace(*from, to)),
    )
}

fn padded(text: &str, method: &str, width: usize, fill: &str) -> Result<String, Error> {
    if width > MAX_WIDTH {
        return Err(invalid("a text is padded too far"));
    }
    let missing = width.saturating_sub(text.chars().count());
    let before = match method {
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    Ok(fill.repeat(before) + text + &fill.repeat(missing - before))
}

/// To Python, unlike Jinja's filter, any letter without a case ends a word.
fn title(text: &str) -> String {
    let words = text.split_inclusive(|letter: char| !letter.is_lowercase() && !letter.is_uppercase());
    let titled = |word: &str| {
        let first = word.chars().next().unwrap_or_default();
        let (mut upper, skipped) = (first.to_uppercase(), first.to_lowercase().count());
        let start = upper.next().into_iter().chain(upper.flat_map(char::to_lowercase));
        String::from_iter(start.chain(word.to_lowercase().chars().skip(skipped)))
    };
    words.map(titled).collect()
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
        (Some(text), "ljust" | "rjust" | "center") => {
            let (width, fill): (usize, Option<&str>) = from_args(arguments)?;
            padded(text, method, width, fill.unwrap_or(" "))?.into()
        }
        (Some(text), "zfill") => {
            let (sign, digits) = text.split_at(text.starts_with(['+', '-']).into());
            let (width,): (usize,) = from_args(arguments)?;
            (sign.to_owned() + &padded(digits, "rjust", width.saturating_sub(sign.len()), "0")?).into()
        }
        (Some(text), "title") => title(text).into(),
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
