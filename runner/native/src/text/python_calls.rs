//! Reads tool calls written as Python: [find(text='a', count=2)]. An argument must be a literal.
//!
//! Mirrors qnn_llama/text/python_calls.py, pattern for pattern.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

use super::pattern;
use super::python_json::dump;

const MAX_DEPTH: usize = 100;
const DIGITS: &str = "[0-9](?:_?[0-9])*";

macro_rules! patterns {
    ($($name:ident = $text:expr;)*) => {
        $(static $name: LazyLock<Regex> = LazyLock::new(|| pattern(&format!(r"^\s*(?:{})", $text)));)*
    };
}

patterns! {
    HEAD = r"[\s,]*([\w.-]+)\(";
    KEY = r#"[\s,]*([^\s=,:()\[\]{}<>"']+)\s*="#;
    COMMAS = r"[\s,]*";
    WORD = "([Tt]rue)|([Ff]alse)|None|null";
    INTEGER = format!("([-+]?)(?:0[xX]((?:_?[0-9a-fA-F])+)|0[oO]((?:_?[0-7])+)|0[bB]((?:_?[01])+)|({DIGITS}))");
    FLOAT = format!(r"[-+]?(?:(?:{DIGITS}\.(?:{DIGITS})?|\.{DIGITS})(?:[eE][-+]?{DIGITS})?|{DIGITS}[eE][-+]?{DIGITS})");
    STRING = concat!(
        r#"(?s:([rRuU]?)(?:"{3}((?:"{0,2}(?:\\.|[^"\\]))*)"{3}|'{3}((?:'{0,2}(?:\\.|[^'\\]))*)'{3}"#,
        r#"|"((?:\\.|[^"\\])*)"|'((?:\\.|' ?[A-Za-z]|[^'\\])*)'))"#
    );
}

static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r"(?s)\\(?:u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})",
        r"|(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|([0-7]{1,3})|N\{|.)"
    ))
});

/// The names and arguments of the calls at the start of `text`, in brackets or not, and the text after them.
pub fn read(text: &str) -> Option<(Vec<(String, Value)>, &str)> {
    let (mut parser, mut calls) = (Parser(text), Vec::new());
    let is_listed = parser.mark('[').is_some();
    while let Some(head) = parser.eat(&HEAD) {
        let mut arguments = Map::new();
        while let Some(key) = parser.eat(&KEY) {
            arguments.insert(key[1].into(), parser.literal(0)?);
            parser.0.trim_start().strip_prefix([',', ')'])?;
        }
        parser.eat(&COMMAS).and_then(|_| parser.mark(')'))?;
        calls.push((head[1].into(), arguments.into()));
    }
    if is_listed {
        parser.eat(&COMMAS).and_then(|_| parser.mark(']'))?;
    }
    Some((calls, parser.0))
}

/// The value of a whole text.
pub fn literal(text: &str) -> Option<Value> {
    let mut parser = Parser(text.trim());
    parser.literal(0).filter(|_| parser.0.is_empty())
}

/// Holds the text that is left.
struct Parser<'a>(&'a str);

impl<'a> Parser<'a> {
    fn mark(&mut self, mark: char) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(mark)?;
        Some(())
    }

    fn eat(&mut self, pattern: &Regex) -> Option<Captures<'a>> {
        pattern.captures(self.0).inspect(|found| self.0 = &self.0[found[0].len()..])
    }

    /// Up to `closing`, with commas between them and perhaps one after the last.
    fn items<T>(&mut self, closing: char, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while self.mark(closing).is_none() {
            items.push(item(self)?);
            if self.mark(',').is_none() {
                return self.mark(closing).map(|()| items);
            }
        }
        Some(items)
    }

    fn literal(&mut self, depth: usize) -> Option<Value> {
        let inner = |parser: &mut Self| parser.literal(depth + 1);
        if depth > MAX_DEPTH {
            None
        } else if self.mark('[').is_some() {
            self.items(']', inner).map(Value::from)
        } else if self.mark('(').is_some() {
            let start = self.0;
            let mut items = self.items(')', inner)?;
            let has_comma = start[..start.len() - self.0.len() - 1].trim_end().ends_with(',');
            if items.len() == 1 && !has_comma { items.pop() } else { Some(items.into()) }
        } else if self.mark('{').is_some() {
            let entry = |parser: &mut Self| {
                let key = match inner(parser)? {
                    Value::String(key) => key,
                    Value::Array(_) | Value::Object(_) => return None,
                    other => dump(&other),
                };
                parser.mark(':')?;
                Some((key, inner(parser)?))
            };
            Some(Map::from_iter(self.items('}', entry)?).into())
        } else if STRING.is_match(self.0) {
            std::iter::from_fn(|| self.eat(&STRING)).map(string).collect::<Option<String>>().map(Value::from)
        } else if let Some(word) = self.eat(&WORD) {
            Some(word.get(1).or(word.get(2)).map(|_| word.get(1).is_some()).into())
        } else {
            self.number()
        }
    }

    fn number(&mut self) -> Option<Value> {
        if let Some(real) = self.eat(&FLOAT) {
            return serde_json::Number::from_f64(real[0].trim().replace('_', "").parse().ok()?)
                .map(Value::from);
        }
        let found = self.eat(&INTEGER)?;
        let (digits, radix) =
            (2..).zip([16, 8, 2, 10]).find_map(|(at, radix)| Some((found.get(at)?, radix)))?;
        let whole = i128::from_str_radix(&(found[1].to_owned() + &digits.as_str().replace('_', "")), radix);
        serde_json::Number::from_i128(whole.ok()?).map(Value::from)
    }
}

fn string(found: Captures) -> Option<String> {
    let text = found.iter().flatten().last()?.as_str();
    if found[1].eq_ignore_ascii_case("r") {
        return Some(text.into());
    }
    let (mut plain, mut done) = (String::new(), 0);
    for escape in ESCAPE.captures_iter(text) {
        plain = plain + &text[done..escape.get_match().start()] + &unescaped(&escape)?;
        done = escape.get_match().end();
    }
    Some(plain + &text[done..])
}

/// A backslash that begins no escape stays, as in C:\users.
fn unescaped(found: &Captures) -> Option<String> {
    let number = |at, skipped, radix| u32::from_str_radix(&found.get(at)?.as_str()[skipped..], radix).ok();
    if let Some((high, low)) = number(1, 0, 16).zip(number(2, 0, 16)) {
        return String::from_utf16(&[high as u16, low as u16]).ok();
    }
    if let Some(code) = number(3, 1, 16).or(number(4, 0, 8)) {
        return char::from_u32(code).map(String::from);
    }
    match &found[0][1..] {
        "N{" => None,
        "\n" => Some(String::new()),
        letter => {
            let known = "\\'\"abfnrtv".find(letter).map(|at| &"\\'\"\x07\x08\x0c\n\r\t\x0b"[at..=at]);
            Some(known.unwrap_or(&found[0]).into())
        }
    }
}
