//! MiniJinja, set up to render a chat template as transformers does with Jinja2.

use std::ffi::CString;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::pattern;
use super::python_json::{invalid, to_json};
use super::python_values::{center, escape, python_method, python_str, trim};
use crate::error;
use crate::os::{strftime, wall_clock};

/// Instructions that one rendering may take. A thousand messages take under a million in real templates.
const FUEL: u64 = 20_000_000;
const MAX_TEXT_BYTES: usize = 24 << 20;
const NAME: &str = "chat";
/// The variable that holds the `wall_clock` for strftime_now to print. No template can spell its name.
pub const DATE: &str = "the date";

pub struct Template(Environment<'static>);

impl Template {
    pub fn new(template: &str) -> Result<Self, Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(python_method);
        minijinja_contrib::add_to_environment(&mut jinja);
        jinja.set_formatter(|out, _, value| Ok(out.write_str(&python_str(value))?));
        jinja.add_filter("string", python_str);
        jinja.add_filter("trim", trim);
        jinja.add_filter("center", center);
        jinja.add_filter("escape", escape);
        jinja.add_filter("e", escape);
        jinja.add_filter("tojson", to_json);
        jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
        });
        jinja.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
        // transformers' own `generation` block only marks what a model is trained on.
        let generation = pattern(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})");
        let source =
            generation.replace_all(template, "${1}with${2}").replace("\r\n", "\n").replace('\r', "\n");
        jinja.add_template_owned(NAME, source)?;
        Ok(Self(jinja))
    }

    pub fn reads(&self, variable: &str) -> bool {
        self.0.get_template(NAME).expect("a compiled template").undeclared_variables(false).contains(variable)
    }

    pub fn render(&self, variables: impl serde::Serialize) -> crate::Result<String> {
        let mut text = LimitedText(Vec::new());
        let template = self.0.get_template(NAME).expect("a compiled template");
        let Err(cause) = template.render_captured_to(Serde(variables), &mut text) else {
            return Ok(String::from_utf8(text.0).expect("text"));
        };
        let shorten = "Shorten the messages, or correct the template.";
        let problem = match cause.kind() {
            ErrorKind::OutOfFuel => format!("runs for too long. {shorten}"),
            ErrorKind::WriteFailure => format!("builds too long a text. {shorten}"),
            _ => {
                let cause = cause.detail().map_or_else(|| cause.to_string(), str::to_owned);
                format!("refused the messages ({cause}). Change them to suit it.")
            }
        };
        Err(error!(Usage, "The model's chat template {problem}"))
    }
}

struct LimitedText(Vec<u8>);

impl io::Write for LimitedText {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.0.len() + bytes.len() {
            ..=MAX_TEXT_BYTES => self.0.write(bytes),
            _ => Err(io::ErrorKind::FileTooLarge.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let date = state.lookup(DATE).and_then(|date| date.as_i64()).unwrap_or_else(wall_clock);
    Ok(strftime(date, &CString::new(format).map_err(|cause| invalid(cause.to_string()))?))
}
