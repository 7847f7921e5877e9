//! What the Kotlin library can ask for. Options pass through as JSON, and are checked as those of the C API are.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::handles::{self, Handle};
use super::packs;
use crate::files::saved::Message;
use crate::images::Picture;
use crate::session::parse_options;
use crate::{Canceller, LoadOptions, Model, Piece, Prompt, Result, Session, error};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Request {
    FindPack {
        folders: Vec<PathBuf>,
        soc: Option<String>,
    },
    Load {
        folders: Vec<PathBuf>,
        options: Box<RawValue>,
    },
    Tokenize {
        model: Handle,
        text: String,
    },
    OpenSession {
        model: Handle,
        options: Box<RawValue>,
    },
    /// The listener is asked for each `row`, and responds with its RGBA bytes.
    AddImage {
        session: Handle,
        width: usize,
        height: usize,
    },
    /// Comes before each `Generate`. From then on, a `Cancel` ends that reply.
    Begin(Handle),
    Generate {
        session: Handle,
        prompt: GivenPrompt,
        options: Box<RawValue>,
    },
    Cancel(Handle),
    State(Handle),
    Undo(Handle),
    Reset(Handle),
    Save {
        session: Handle,
        path: PathBuf,
    },
    Restore {
        session: Handle,
        path: PathBuf,
    },
    Close(Handle),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum GivenPrompt {
    Message(String),
    Messages(Vec<Message>),
    Text(String),
}

/// Calls back into Kotlin. It fails if that throws.
type Listener<'a> = &'a dyn Fn(&Value) -> Result<Vec<u8>>;

/// A JSON object.
pub fn answer(request: &[u8], listener: Listener) -> Result<Value> {
    let request = serde_json::from_slice(request)
        .map_err(|cause| error!(Usage, "The arguments can't be read: {cause}. Correct them."))?;
    match request {
        Request::FindPack { folders, soc } => return packs::find(&folders, soc)?.describe(),
        Request::Load { folders, options } => return load(&folders, parse_options(options.get())?),
        Request::Tokenize { model, text } => {
            return Ok(json!({"tokens": handles::model(model)?.tokenizer().encode(&text, false)?}));
        }
        Request::OpenSession { model, options } => {
            let session = handles::model(model)?.session(parse_options(options.get())?)?;
            return Ok(json!({"handle": handles::add_session(model, session)?}));
        }
        Request::Generate { session, prompt, options } => {
            return generate(session, prompt, &options, listener);
        }
        Request::AddImage { session, width, height } => {
            let picture = Picture::new((width, height), 4, |row| listener(&json!({"row": row})))?;
            return Ok(json!({"id": with(session, |session| session.add_image(picture))?}));
        }
        Request::State(session) => return with(session, |session| Ok(session.state())),
        Request::Undo(session) => return Ok(json!({"message": with(session, Session::undo)?})),
        Request::Begin(session) => *handles::session(session)?.canceller() = Canceller::default(),
        Request::Cancel(session) => {
            handles::session(session).iter().for_each(|open| open.canceller().cancel())
        }
        Request::Reset(session) => with(session, |session| {
            session.reset();
            Ok(())
        })?,
        Request::Save { session, path } => with(session, |session| session.save(&path))?,
        Request::Restore { session, path } => with(session, |session| session.restore(&path))?,
        Request::Close(handle) => handles::close(handle),
    }
    Ok(json!({}))
}

fn with<T>(session: Handle, call: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
    handles::session(session)?.shared.with(call)
}

fn load(folders: &[PathBuf], options: LoadOptions) -> Result<Value> {
    let packs::Found { folder, more_folders, .. } = packs::find(folders, options.soc.clone())?;
    let model = Model::load(&folder, &LoadOptions { more_folders, ..options })?;
    Ok(json!({"info": model.info(), "handle": handles::add_model(model)}))
}

fn generate(session: Handle, prompt: GivenPrompt, options: &RawValue, listener: Listener) -> Result<Value> {
    let (open, options) = (handles::session(session)?, parse_options(options.get())?);
    let canceller = open.canceller().clone();
    let prompt = match prompt {
        GivenPrompt::Message(text) => Prompt::Message(text),
        GivenPrompt::Messages(messages) => Prompt::Messages(messages),
        GivenPrompt::Text(text) => Prompt::Text(text),
    };
    let mut on_piece = |piece: &Piece| {
        if listener(&json!(piece)).is_err() {
            canceller.cancel();
        }
    };
    Ok(json!(open.shared.with(|session| session.generate_until(
        &canceller,
        prompt,
        &options,
        &mut on_piece
    ))?))
}
