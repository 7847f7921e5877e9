//! Carries out the conformance suite's commands, a line of JSON each. tests/support/runners.py has the same
//! commands for the Python reference.

use std::collections::HashMap;
use std::error::Error;
use std::io::stdin;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use qnn_llama::files::pack::Machine;
use qnn_llama::files::saved::Message;
use qnn_llama::images::{ImageFormat, Picture};
use qnn_llama::session::parse_options;
use qnn_llama::text::chat::Chat;
use qnn_llama::text::tokenizer::{Extras, Tokenizer};
use qnn_llama::text::tool_calls::split_calls;
use qnn_llama::{Model, Piece, Prompt, Result, Session, error, npu};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::hash::{self, Counts, Script};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Command {
    Tokenizer {
        file: PathBuf,
        chat: Box<Chat>,
    },
    Encode {
        text: String,
        special: bool,
    },
    Decode {
        ids: Vec<u32>,
    },
    EncodeChat {
        messages: Vec<Message>,
        generation_prompt: bool,
        tools: Vec<Value>,
        template_args: Map<String, Value>,
        continues: bool,
    },
    /// Gives the grid, and the encoder's input for each tile.
    CutImage {
        format: ImageFormat,
        image: Pixels,
    },
    SplitCalls {
        text: String,
        tools: Vec<Value>,
    },
    /// With no script, on the real back end.
    Load {
        pack: PathBuf,
        options: Value,
        script: Option<Script>,
    },
    Counts {},
    Open {
        session: u32,
        options: Value,
    },
    Close {
        session: u32,
    },
    AddImage {
        session: u32,
        image: Pixels,
    },
    /// `cancel_after` counts pieces.
    Generate {
        session: u32,
        prompt: Value,
        #[serde(default)]
        raw: bool,
        options: Value,
        cancel_after: Option<usize>,
    },
    Feed {
        session: u32,
        ids: Vec<u32>,
    },
    Undo {
        session: u32,
    },
    Reset {
        session: u32,
    },
    Save {
        session: u32,
        path: PathBuf,
    },
    Restore {
        session: u32,
        path: PathBuf,
    },
    State {
        session: u32,
    },
}

/// A file of bytes [height, width, channels].
#[derive(Deserialize)]
struct Pixels {
    file: PathBuf,
    shape: [usize; 3],
}

impl Pixels {
    fn picture(&self) -> Result<Picture<'static>> {
        let (bytes, [height, width, channels]) = (std::fs::read(&self.file).expect("a file"), self.shape);
        let stride = width * channels;
        Picture::new((width, height), channels, move |y| Ok(bytes[y * stride..][..stride].to_vec()))
    }
}

#[derive(Default)]
struct Driver {
    tokenizer: Option<Tokenizer>,
    model: Option<Model>,
    counts: Arc<Counts>,
    /// They outlive the next load, so that several models can be open at once.
    sessions: HashMap<u32, Session>,
}

pub fn serve() -> std::result::Result<(), Box<dyn Error>> {
    use std::io::Write;
    let (mut driver, mut output) = (Driver::default(), qnn_llama::bindings::agent::take_stdout()?);
    for line in stdin().lines() {
        let result = match driver.carry_out(serde_json::from_str(&line?)?) {
            Ok(value) => json!({"value": value}),
            Err(error) => json!({"error": format!("{:?}", error.kind), "message": error.message}),
        };
        output.write_all(format!("{result}\n").as_bytes())?;
    }
    Ok(())
}

impl Driver {
    fn carry_out(&mut self, command: Command) -> Result<Value> {
        let tokenizer = || self.tokenizer.as_ref().expect("a tokenizer");
        Ok(match command {
            Command::Tokenizer { file, chat } => {
                let read = Tokenizer::new(&std::fs::read(file).expect("a file"), &chat);
                self.tokenizer = Some(read.map_err(|cause| error!(Pack, "{cause}"))?);
                Value::Null
            }
            Command::Encode { text, special } => json!(tokenizer().encode(&text, special)?),
            Command::Decode { ids } => json!(tokenizer().decode(&ids, &Default::default())?),
            Command::EncodeChat { messages, generation_prompt, tools, template_args, continues } => {
                let extras = Extras {
                    tools: &tools,
                    template_args: Some(&template_args),
                    continue_final_message: continues,
                };
                json!(tokenizer().encode_chat(&messages, generation_prompt, extras)?)
            }
            Command::CutImage { format, image } => {
                let cut = format.cut(image.picture()?)?;
                json!([cut.grid, Vec::from_iter(cut.tiles.iter().map(|tile| format.patch_rows(tile)))])
            }
            Command::SplitCalls { text, tools } => {
                json!(split_calls(&text, &tools, &tokenizer().chat.conventions.calls)?)
            }
            Command::Load { pack, options, script } => {
                let options: qnn_llama::LoadOptions = parse_options(&options.to_string())?;
                self.counts = Arc::default();
                let loader = match script {
                    Some(script) => hash::loader(script, self.counts.clone()),
                    None => npu::loader(options.library_folder.clone()),
                };
                json!(
                    self.model
                        .insert(Model::load_on(
                            &pack,
                            &options,
                            Machine { emulated: true, soc: None },
                            loader
                        )?)
                        .info()
                )
            }
            Command::Counts {} => json!({
                "loads": self.counts.loads.load(Relaxed),
                "runs": self.counts.runs.load(Relaxed),
                "live_shared_buffers": self.counts.live_shared_buffers.load(Relaxed),
                "unshared_regions": self.counts.unshared_regions.load(Relaxed),
            }),
            Command::Open { session, options } => {
                let opened =
                    self.model.as_ref().expect("a model").session(parse_options(&options.to_string())?)?;
                self.sessions.insert(session, opened);
                Value::Null
            }
            Command::Close { session } => json!(self.sessions.remove(&session).map(drop)),
            Command::Generate { session, prompt, raw, options, cancel_after } => {
                generate(self.session(session), prompt, raw, &options, cancel_after)?
            }
            Command::AddImage { session, image } => json!(self.session(session).add_image(image.picture()?)?),
            Command::Feed { session, ids } => json!(self.session(session).feed(&ids)?),
            Command::Undo { session } => json!(self.session(session).undo()?),
            Command::Reset { session } => {
                self.session(session).reset();
                Value::Null
            }
            Command::Save { session, path } => json!(self.session(session).save(&path)?),
            Command::Restore { session, path } => json!(self.session(session).restore(&path)?),
            Command::State { session } => self.session(session).state(),
        })
    }

    fn session(&mut self, number: u32) -> &mut Session {
        self.sessions.get_mut(&number).expect("an open session")
    }
}

fn generate(
    session: &mut Session,
    prompt: Value,
    raw: bool,
    options: &Value,
    cancel_after: Option<usize>,
) -> Result<Value> {
    let prompt = match (prompt, raw) {
        (Value::String(text), false) => Prompt::Message(text),
        (Value::String(text), true) => Prompt::Text(text),
        (messages, false) => Prompt::parse_messages(&messages.to_string())?,
        (ids, true) => Prompt::Ids(serde_json::from_value(ids).expect("ids")),
    };
    let (canceller, mut pieces) = (session.canceller(), Vec::new());
    let mut on_piece = |piece: &Piece| {
        pieces.push(json!(piece));
        if cancel_after == Some(pieces.len()) {
            canceller.cancel();
        }
    };
    let reply = session.generate(prompt, &parse_options(&options.to_string())?, &mut on_piece)?;
    Ok(json!({"reply": reply, "pieces": pieces}))
}
