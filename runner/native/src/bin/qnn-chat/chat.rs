//! A session at a terminal. Mirrors qnn_llama/cli/chat.py.

use std::io::Write;
use std::sync::Mutex;

use qnn_llama::session::FinishReason;
use qnn_llama::text::messages::{content, has_role, message};
use qnn_llama::{Canceller, Piece, Prompt, Reply, Result, Session, SessionOptions, ensure, error};
use serde_json::{Map, Value, json};

use crate::arguments::{Arguments, reply_options};
use crate::images;
use crate::inputs::{Lines, read_schema, read_value, user_path};

const HELP: &str = "\
/undo                take back the last turn
/retry               answer the last message again
/reset               start anew, with the same system prompt
/system [TEXT]       show or replace the system prompt
/set [NAME [VALUE]]  show the options, clear one, or set one, as in /set temperature 0.7
/schema [FILE]       hold replies to a JSON schema, or stop that
/adapter [NAME]      go on with an adapter, or with none
/image FILE          show an image with the next message
/save FILE           save the conversation and its cache
/load FILE           restore them
/quit                leave, as Ctrl-D does
Ctrl-C ends a reply. End a line with \\ to go on in the next. Begin with // to send a /.";

pub struct Chat {
    pub session: Session,
    pub arguments: Arguments,
    pub output: Box<dyn Write + Send>,
    pub on_terminal: bool,
}

impl Chat {
    pub fn ask(&mut self, text: &str) -> Result<FinishReason> {
        self.answer(if self.arguments.raw { Prompt::Text(text.into()) } else { Prompt::Message(text.into()) })
    }

    pub fn interact(&mut self, mut lines: Lines) {
        let engine = self.session.model().info().engine;
        note(&format!("Chatting on the {engine} engine. /help lists the commands."));
        while let Some(line) =
            read_message(&mut lines).filter(|line| !matches!(line.trim(), "/quit" | "/exit"))
        {
            let outcome = match line.strip_prefix('/') {
                Some(command) if !command.starts_with('/') => self.command(command.trim()),
                _ if line.trim().is_empty() => Ok(()),
                unescaped => self.ask(unescaped.unwrap_or(&line)).map(drop),
            };
            outcome.unwrap_or_else(|error| note(&format!("error: {error}")));
        }
    }

    fn answer(&mut self, prompt: Prompt) -> Result<FinishReason> {
        let (output, json, canceller) = (&mut self.output, self.arguments.json, self.session.canceller());
        let on_terminal = self.on_terminal;
        let (mut options, mut printed, mut reasoning) =
            (reply_options(&self.arguments.reply)?, Ok(()), false);
        if matches!(prompt, Prompt::Message(_)) {
            let paths = std::mem::take(&mut self.arguments.images);
            options.images =
                paths.iter().map(|path| images::add(path, &mut self.session)).collect::<Result<_>>()?;
        }
        let mut print = |text: &str| {
            let shown = if on_terminal { &harmless(text) } else { text };
            if let Err(cause) = output.write_all(shown.as_bytes()).and_then(|()| output.flush()) {
                printed = Err(error!(Usage, "The reply can't be written: {cause}."));
                canceller.cancel();
            }
        };
        let mut on_piece = |piece: &Piece| {
            if !json {
                reasoning |= !piece.reasoning.is_empty();
                let ends = !piece.text.is_empty() && std::mem::take(&mut reasoning);
                eprint!("{}{}", harmless(&piece.reasoning), if ends { "\n\n" } else { "" });
                print(&piece.text);
            }
        };
        let reply =
            cancelled_by_interrupt(&canceller, || self.session.generate(prompt, &options, &mut on_piece))?;
        print(&if json { format!("{}\n", json!(reply)) } else { "\n".into() });
        if reply.dropped_tokens > 0 {
            let count = reply.dropped_tokens;
            note(&format!("[The context was full, so the oldest {count} tokens were dropped.]"));
        }
        note(&summary(&reply));
        self.keep().and(printed).map(|()| reply.finish_reason)
    }

    fn command(&mut self, line: &str) -> Result<()> {
        let (name, argument) =
            line.split_once(char::is_whitespace).map_or((line, ""), |(name, rest)| (name, rest.trim()));
        let path = user_path(argument);
        let lacks_messages = self.arguments.raw && matches!(name, "undo" | "retry" | "system" | "image");
        ensure!(!lacks_messages, Usage, "With --raw there are no messages, which /{name} needs.");
        match (name, argument.is_empty()) {
            ("help", _) => note(HELP),
            ("undo", true) => note(&format!("Took back: {}", self.session.undo()?)),
            ("retry", true) => {
                let mut messages = self.session.state().messages.to_vec();
                let replied = messages.pop().is_some_and(|last| last["role"] == "assistant");
                ensure!(replied, Usage, "There is no reply to retry.");
                return self.answer(Prompt::Messages(messages)).map(drop);
            }
            ("reset", true) => {
                self.session.reset();
                note("The conversation is empty again.");
            }
            ("system", true) => {
                let system = self.session.state().messages.iter().find(|each| has_role(each, "system"));
                note(system.map_or("There is no system prompt.", content));
            }
            ("system", false) => {
                let mut messages = self.session.state().messages.clone();
                messages.retain(|each| !has_role(each, "system"));
                messages.insert(0, message("system", argument));
                self.session.set_messages(messages)?;
                note("The system prompt is replaced.");
            }
            ("set", _) => self.set(argument)?,
            ("schema", free) => {
                let read = if argument.starts_with('{') { read_value } else { read_schema };
                let schema = if free { Value::Null } else { read(argument)? };
                self.arguments.reply.retain(|name, _| !matches!(name.as_str(), "choice" | "regex"));
                self.arguments.reply.insert("json_schema".into(), schema);
                note(if free { "Replies are free text." } else { "Replies now follow the schema." });
            }
            ("adapter", none) => {
                // A cache never crosses adapters, so the conversation is prefilled again in a new session.
                let adapter = (!none).then(|| argument.into());
                let options = SessionOptions { adapter, ..self.arguments.session.clone() };
                let mut session = self.session.model().session(options)?;
                session.copy_from(&mut self.session)?;
                self.session = session;
                let which = if none { "no adapter".into() } else { format!("the adapter {argument}") };
                note(&format!("Going on with {which}."));
            }
            ("image", false) => {
                images::check(&path)?;
                self.arguments.images.push(path);
                note("The next message will have the image.");
            }
            ("save", false) => {
                self.session.save(&path)?;
                note(&format!("Saved to {}.", path.display()));
            }
            ("load", false) => {
                self.session.restore(&path)?;
                let count = self.session.state().tokens.len();
                note(&format!("Restored {count} tokens from {}.", path.display()));
                if let Some(file) =
                    self.arguments.file.take_if(|file| file.canonicalize().ok() != path.canonicalize().ok())
                {
                    note(&format!(
                        "{} keeps the earlier conversation. Use /save for this one.",
                        file.display()
                    ));
                }
            }
            _ => return Err(error!(Usage, "The commands are:\n{HELP}")),
        }
        self.keep()
    }

    fn set(&mut self, argument: &str) -> Result<()> {
        let (name, text) = argument.split_once([' ', '=']).unwrap_or((argument, ""));
        let (name, text) = (name.replace('-', "_"), text.trim_start_matches([' ', '=']));
        let refusal = reply_options(&Map::from_iter([(name.clone(), json!([]))])).err();
        let is_option = refusal.is_none_or(|refusal| !refusal.message.contains("unknown field"));
        if !is_option && self.session.model().tokenizer().template_reads(&name) {
            let value = (!text.is_empty()).then(|| read_value(text)).transpose()?;
            self.arguments.session.template_args = self.session.set_template_arg(&name, value)?.clone();
            note(&format!("The template's arguments are {}", json!(self.arguments.session.template_args)));
            return Ok(());
        }
        let is_text = name == "regex" || (name == "stop" && !text.starts_with(['[', '"']));
        let mut options = self.arguments.reply.clone();
        match (text.is_empty(), is_text) {
            (true, _) => options.shift_remove(&name),
            (_, true) => options.insert(name, text.into()),
            _ => options.insert(name, read_value(text)?),
        };
        reply_options(&options)?;
        note(&format!("The options are {}", json!(options)));
        self.arguments.reply = options;
        Ok(())
    }

    /// The file of --session follows every change.
    fn keep(&mut self) -> Result<()> {
        self.arguments.file.as_deref().map_or(Ok(()), |file| self.session.save(file))
    }
}

/// Of the reply that is being generated.
static REPLY: Mutex<Option<Canceller>> = Mutex::new(None);

/// Ctrl-C ends a reply after the running call, which keeps the cache. Any other ends the program.
pub fn handle_interrupts() -> Result<()> {
    let on_interrupt = || match REPLY.lock().expect("no panic").take() {
        Some(reply) => reply.cancel(),
        None => qnn_llama::os::exit_at_once(130),
    };
    ctrlc::set_handler(on_interrupt).map_err(|cause| error!(Internal, "Ctrl-C can't be handled: {cause}."))
}

fn cancelled_by_interrupt<T>(canceller: &Canceller, generate: impl FnOnce() -> T) -> T {
    canceller.announce();
    *REPLY.lock().expect("no panic") = Some(canceller.clone());
    let result = generate();
    *REPLY.lock().expect("no panic") = None;
    result
}

/// None at the end of the input.
fn read_message(input: &mut Lines) -> Option<String> {
    let mut lines = Vec::new();
    loop {
        eprint!("{}", if lines.is_empty() { "> " } else { ". " });
        let line = match input.next()? {
            Ok(line) => line,
            Err(cause) => {
                note(&format!("error: {cause}"));
                return Some(String::new());
            }
        };
        lines.push(line.strip_suffix('\\').unwrap_or(&line).to_owned());
        if !line.ends_with('\\') {
            return Some(lines.join("\n"));
        }
    }
}

/// A control character in a reply could otherwise drive the terminal.
fn harmless(text: &str) -> String {
    let escaped = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    let symbol =
        |letter: char| char::from_u32(0x2400 + letter as u32).filter(|_| letter < ' ').unwrap_or('\u{FFFD}');
    text.chars().map(|letter| if escaped(letter) { symbol(letter) } else { letter }).collect()
}

pub fn note(text: &str) {
    eprintln!("{}", harmless(text));
}

fn summary(reply: &Reply) -> String {
    let stats = &reply.stats;
    let clock = if stats.timed_on_device { "the device" } else { "this host, not a phone" };
    let ending = match reply.finish_reason {
        FinishReason::Stop => "",
        FinishReason::StopString => "; ended by a stop string",
        FinishReason::Length => "; cut off at the token limit",
        FinishReason::ContextFull => "; cut off by a full context",
        FinishReason::Cancelled => "; cancelled",
    };
    let prefill = format!("{} tokens in {:.2} s", stats.prefill_tokens, stats.prefill_seconds);
    let decode = format!("{} tokens in {} calls", stats.generated_tokens, stats.decode_calls);
    format!(
        "[{}: prefill {prefill}, decode {decode} and {:.2} s, on {clock}{ending}]",
        reply.engine, stats.decode_seconds
    )
}
