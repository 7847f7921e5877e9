//! All that a caller can ask of the runtime. docs/agent.md describes the requests, events and answers as JSON.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::handles::{Handle, Handles};
use super::{packs, self_test};
use crate::engines::backend::Loader;
use crate::files::chips::Machine;
use crate::files::state::{Message, State};
use crate::images::Pixels;
use crate::sampling::options::parse_options;
use crate::session::Progress;
use crate::text::exact_json::{check_integers, check_members};
use crate::text::messages::check_length;
use crate::{Canceller, LoadOptions, Model, Options, Piece, Prompt, Result, ensure, error, npu};

const PART_BYTES: usize = 1 << 20;
const MAX_SAVED_BYTES: usize = 8 << 30;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[rustfmt::skip]
pub enum Request {
    /// Which of these chips this device would run, with no pack at hand.
    CheckDevice { socs: Vec<String>, options: OptionsJson },
    FindPack { folders: Vec<PathBuf>, options: OptionsJson },
    Load { folders: Vec<PathBuf>, options: OptionsJson, #[serde(default)] progress: bool },
    SelfTest { folders: Vec<PathBuf>, options: OptionsJson },
    Info(Handle),
    Tokenize { model: Handle, text: String },
    Logits { model: Handle, ids: Vec<u32>, adapter: Option<String> },
    /// Embeds the texts or, with a query, scores them for it.
    Encode { model: Handle, texts: Vec<String>, query: Option<String>, options: OptionsJson },
    RunGraph { model: Handle, stage: String, graph: String },
    OpenSession { model: Handle, options: OptionsJson },
    AddImage { session: Handle, width: usize, height: usize, #[serde(default = "rgba")] channels: usize },
    /// Announces a `Generate`, so that a `Cancel` ends that reply even if it hasn't started.
    Begin(Handle),
    Generate { session: Handle, #[serde(with = "PromptJson")] prompt: Prompt, options: OptionsJson },
    Cancel(Handle),
    CountTokens { session: Handle, #[serde(with = "PromptJson")] prompt: Prompt, options: OptionsJson },
    Feed { session: Handle, ids: Vec<u32> },
    Score { session: Handle, ids: Vec<u32>, top: usize },
    State(Handle),
    SetState { session: Handle, state: State },
    SetMessages { session: Handle, messages: Vec<Message> },
    CopyFrom { session: Handle, other: Handle },
    Undo(Handle),
    Reset(Handle),
    Save { session: Handle, path: PathBuf },
    Restore { session: Handle, path: PathBuf },
    /// `Save` and `Restore` through the caller, and no file. Errors call the file `name`.
    Download(Handle),
    Upload { session: Handle, name: String },
    /// Frees the caches of a model's idle sessions and, with `weights`, its graphs.
    Trim { model: Handle, weights: bool },
    /// Closes a model's handle, and leaves its sessions open.
    Release(Handle),
    /// Closes a session, or a model with its sessions.
    Close(Handle),
}

fn rgba() -> usize {
    4
}

impl Request {
    pub fn parse(json: &[u8]) -> Result<Self> {
        // Options are checked as they are parsed.
        let check = |name: &str, value: &str| if name == "options" { Ok(()) } else { check_integers(value) };
        check_members(str::from_utf8(json).unwrap_or_default(), |_, fields| check_members(fields, check))?;
        serde_json::from_slice(json)
            .map_err(|cause| error!(Usage, "The arguments can't be read: {cause}. Correct them."))
    }
}

#[derive(Deserialize)]
#[serde(remote = "Prompt", rename_all = "snake_case")]
enum PromptJson {
    Message(String),
    Messages(Vec<Message>),
    Text(String),
    Ids(Vec<u32>),
}

/// Options stay text until they are used, so that an error names the option at fault.
#[derive(Deserialize)]
#[serde(from = "Box<RawValue>")]
pub struct OptionsJson(pub String);

impl From<Box<RawValue>> for OptionsJson {
    fn from(json: Box<RawValue>) -> Self {
        Self(json.get().into())
    }
}

impl OptionsJson {
    fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        parse_options(&self.0)
    }
}

/// What the runtime tells or asks the caller during a request.
pub enum Event<'a> {
    Piece(&'a Piece),
    Progress(Progress),
    /// The next part of a result that is too bulky for JSON.
    Output(&'a [u8]),
    /// Asks for the next part of such an input, or for nothing at its end.
    Input,
    /// Asks for one row of an image, which has `size` bytes.
    Row {
        row: usize,
        size: usize,
    },
}

/// Responds to an event. An error ends the request; at a piece it only cancels the reply.
pub type Listener<'a> = &'a dyn Fn(Event) -> Result<Vec<u8>>;

/// The runtime of this process, on its real NPU.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new(npu::this_machine, npu::loader));

pub struct Runtime {
    handles: Handles,
    machine: fn() -> Machine,
    loader: fn(npu::Options) -> Loader,
}

impl Runtime {
    pub fn new(machine: fn() -> Machine, loader: fn(npu::Options) -> Loader) -> Self {
        Self { handles: Handles::default(), machine, loader }
    }

    /// Does `Cancel`'s work with no lock, as a signal handler must.
    pub fn canceller(&self, session: Handle) -> Result<Canceller> {
        Ok(self.handles.session(session)?.canceller.clone())
    }

    /// A JSON object. A panic becomes an error.
    pub fn answer(&self, request: Request, listener: Listener) -> Result<Value> {
        caught(|| self.carry_out(request, listener))
    }

    fn carry_out(&self, request: Request, listener: Listener) -> Result<Value> {
        let handles = &self.handles;
        let output = |bytes: &[u8]| listener(Event::Output(bytes)).map(drop);
        let mut output_floats =
            |row: &[f32]| output(&Vec::from_iter(row.iter().flat_map(|x| x.to_le_bytes())));
        match request {
            Request::CheckDevice { socs, options } => {
                return Ok(json!({"soc": self.machine(&options.parse()?).choose_by_name(&socs)?}));
            }
            Request::FindPack { folders, options } => {
                return packs::find(&folders, self.machine(&options.parse()?))?.describe();
            }
            Request::Load { folders, options, progress } => {
                let tell = |news| if progress { listener(Event::Progress(news)).map(drop) } else { Ok(()) };
                return self.load(&folders, options.parse()?, &tell);
            }
            Request::SelfTest { folders, options } => return Ok(self.self_test(&folders, options.parse()?)),
            Request::Info(model) => return Ok(json!(handles.model(model)?.info())),
            Request::Tokenize { model, text } => {
                check_length(text.len())?;
                return Ok(json!({"tokens": handles.model(model)?.tokenizer().encode(&text, false)?}));
            }
            Request::Logits { model, ids, adapter } => {
                handles.model(model)?.logits(&ids, adapter.as_deref(), &mut output_floats)?
            }
            Request::Encode { model, texts, query, options } => {
                let encoded = handles.model(model)?.encode(&texts, query.as_deref(), &options.parse()?)?;
                encoded.vectors.chunks(PART_BYTES / 4).try_for_each(output_floats)?;
                return Ok(json!(encoded));
            }
            Request::RunGraph { model, stage, graph } => {
                output(&handles.model(model)?.run_graph(&stage, &graph, &listener(Event::Input)?)?)?
            }
            Request::OpenSession { model, options } => {
                let session = handles.model(model)?.session(options.parse()?)?;
                return Ok(json!({"handle": handles.add_session(model, session)?}));
            }
            Request::AddImage { session, width, height, channels } => {
                let row = |row| listener(Event::Row { row, size: width * channels });
                let pixels = Pixels::new((width, height), channels, row)?;
                return Ok(json!({"id": handles.session(session)?.lock()?.add_image(pixels)?}));
            }
            Request::Begin(session) => handles.session(session)?.canceller.announce(),
            Request::Generate { session, prompt, options } => {
                return self.generate(session, prompt, &options.parse()?, listener);
            }
            Request::Cancel(session) => {
                handles.session(session).iter().for_each(|open| open.canceller.cancel())
            }
            Request::CountTokens { session, prompt, options } => {
                let count = handles.session(session)?.lock()?.count_tokens(prompt, &options.parse()?)?;
                return Ok(json!({"count": count}));
            }
            Request::Feed { session, ids } => output_floats(&handles.session(session)?.lock()?.feed(&ids)?)?,
            Request::Score { session, ids, top } => {
                return Ok(json!({"logprobs": handles.session(session)?.lock()?.score(&ids, top)?}));
            }
            Request::State(session) => return Ok(json!(handles.session(session)?.lock()?.state())),
            Request::SetState { session, state } => handles.session(session)?.lock()?.set_state(state)?,
            Request::CopyFrom { session, other } => {
                handles.session(session)?.lock()?.copy_from(&mut *handles.session(other)?.lock()?)?
            }
            Request::SetMessages { session, messages } => {
                handles.session(session)?.lock()?.set_messages(messages)?
            }
            Request::Undo(session) => {
                return Ok(json!({"message": handles.session(session)?.lock()?.undo()?}));
            }
            Request::Reset(session) => handles.session(session)?.lock()?.reset(),
            Request::Save { session, path } => handles.session(session)?.lock()?.save(&path)?,
            Request::Restore { session, path } => handles.session(session)?.lock()?.restore(&path)?,
            Request::Download(session) => {
                handles.session(session)?.lock()?.to_bytes()?.chunks(PART_BYTES).try_for_each(output)?
            }
            Request::Upload { session, name } => {
                handles.session(session)?.lock()?.restore_bytes(whole_input(&name, listener)?, &name)?
            }
            Request::Trim { model, weights } => {
                handles.trim_sessions(model);
                handles.model(model)?.trim(weights)
            }
            Request::Release(model) => handles.release(model),
            Request::Close(handle) => handles.close(handle),
        }
        Ok(json!({}))
    }

    /// `passed`, and the `page`.
    pub fn self_test(&self, folders: &[PathBuf], options: LoadOptions) -> Value {
        self_test::run(folders, options, (self.machine)(), self.loader)
    }

    fn machine(&self, options: &LoadOptions) -> Machine {
        options.applied_to((self.machine)())
    }

    fn load(
        &self,
        folders: &[PathBuf],
        mut options: LoadOptions,
        progress: &dyn Fn(Progress) -> Result<()>,
    ) -> Result<Value> {
        let found = packs::find(folders, self.machine(&options))?;
        options.more_folders.extend(found.more_folders);
        let loader = (self.loader)(options.npu());
        let model = Model::load_on(&found.folder, &options, (self.machine)(), loader, progress)?;
        Ok(
            json!({"info": model.info(), "folder": found.folder.to_string_lossy(), "handle": self.handles.add_model(model)}),
        )
    }

    fn generate(
        &self,
        session: Handle,
        prompt: Prompt,
        options: &Options,
        listener: Listener,
    ) -> Result<Value> {
        let open = self.handles.session(session)?;
        let mut on_piece = |piece: &Piece| {
            if listener(Event::Piece(piece)).is_err() {
                open.canceller.cancel();
            }
        };
        let reply = open.lock()?.generate(prompt, options, &mut on_piece);
        Ok(json!(reply?))
    }
}

fn whole_input(name: &str, listener: Listener) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let part = listener(Event::Input)?
        && !part.is_empty()
    {
        let fits = bytes.len() + part.len() <= MAX_SAVED_BYTES && bytes.try_reserve(part.len()).is_ok();
        ensure!(
            fits,
            Usage,
            "{name} doesn't fit this device's memory, or is over 8 GiB. Restore it from a file."
        );
        bytes.extend(part);
    }
    Ok(bytes)
}

/// Turns a panic into an error.
pub fn caught<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let cause =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(error!(Internal, "qnn-llama has a fault: {}. Please report it.", cause.unwrap_or("a panic")))
    })
}
