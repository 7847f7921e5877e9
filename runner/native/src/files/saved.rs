//! A session on disk. runner/session/saved.py describes the file.
//!
//! A file's tensors pass through memory one at a time.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::error::Error;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use safetensors::View;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::description::Plan;
use super::encoding::Encoding;
use super::older;
use super::state::{Message, State, image_keys};
use super::tensors::{Checksum, Dtype, Tensor, TensorFile, integers};
use crate::os::lock_folder;
use crate::{Result, ensure, error};

const FORMAT: &str = "qnn-llama session";
const VERSION: &str = "3";
const IDS: &str = "ids";
/// The metadata that the checksum covers, beside the tensors.
pub const CHECKED: [&str; 3] = ["messages", "window", "encodings"];

/// What a cache's values depend on.
pub struct Owner {
    /// The model's fingerprint and, after a plus sign, the adapter's checksum.
    pub model: String,
    /// The adapter's name, or nothing.
    pub adapter: String,
}

impl Owner {
    /// Whether the file's cache is of use. After an update of the model or the adapter, only its conversation is.
    fn made(&self, name: &str, file: &TensorFile, state: &State) -> Result<bool> {
        let adapter = file.metadata("adapter");
        if file.metadata("model") == self.model {
            return Ok(true);
        }
        let wanted =
            if adapter.is_empty() { "no adapter".into() } else { format!("the adapter {adapter:?}") };
        ensure!(
            adapter == self.adapter,
            Usage,
            "{name} was saved with {wanted}. Restore it in a session with {wanted}."
        );
        let is_plain = state.turns().is_empty() && !state.tokens.is_empty();
        let what = if is_plain { "plain tokens" } else { "what that one saw of its images" };
        ensure!(
            !is_plain && image_keys(&state.messages).next().is_none(),
            Usage,
            "{name} was saved with another model or adapter, and holds only {what}. Restore it where it was saved."
        );
        Ok(false)
    }
}

/// An image's embeddings [rows, hidden], in a tensor named image:KEY:GRID.
pub struct SavedImage {
    pub key: String,
    pub grid: String,
    pub rows: Vec<f32>,
}

pub struct SavedSession {
    pub state: State,
    /// False if another release of the model saved it. It then has no tokens.
    pub has_cache: bool,
    /// Of the tensors that aren't float32.
    encodings: HashMap<String, Encoding>,
    file: TensorFile,
}

impl SavedSession {
    pub fn open(path: &Path, owner: &Owner, plan: &Plan) -> Result<Self> {
        let name = path.display().to_string();
        ensure!(path.is_file(), Usage, "There is no file {name}. Give the path of a saved session.");
        Self::new(TensorFile::open(path), &name, owner, plan)
    }

    /// Errors call it `name`.
    pub fn new(file: io::Result<TensorFile>, name: &str, owner: &Owner, plan: &Plan) -> Result<Self> {
        let file = file.ok().filter(|file| file.metadata("format") == FORMAT).ok_or_else(|| {
            error!(Usage, "{name} isn't a saved session, or is cut short. Give a file that save wrote.")
        })?;
        let version = file.metadata("version");
        let known = version == VERSION || older::VERSIONS.contains(&version);
        ensure!(known, Usage, "{name} has version {version}, which is too new. Upgrade qnn-llama.");
        let damaged = |cause: &str| error!(Usage, "{name} is damaged: {cause}. Restore another copy.");
        if !file.is_intact(&CHECKED.map(|key| file.metadata(key)).concat())? {
            return Err(damaged("its checksum doesn't match"));
        }
        let mut state = read_state(&file).ok_or_else(|| damaged("it has no conversation"))?;
        let has_cache = owner.made(name, &file, &state)?;
        if !has_cache {
            state.tokens.clear();
        }
        let encodings = serde_json::from_str(file.metadata("encodings")).unwrap_or_default();
        let saved = Self { state, has_cache, encodings, file };
        if has_cache && !(saved.entries_fit(plan) && images_fit(&saved.file, plan, &saved.state.messages)) {
            return Err(damaged("its tensors don't fit the model"));
        }
        Ok(saved)
    }

    pub fn images(&self) -> Result<Vec<SavedImage>> {
        images_in(&self.file)
            .map(|(key, grid, rows)| Ok(SavedImage { key, grid, rows: rows.floats()? }))
            .collect()
    }

    /// The codes of a cache or a state.
    pub fn entries(&self, plan: &Plan, name: &str) -> Result<(Encoding, Vec<u8>)> {
        Ok((self.encoding(name), older::entries(&self.file, plan, name).expect("a checked tensor").read()?))
    }

    fn encoding(&self, name: &str) -> Encoding {
        self.encodings.get(name).copied().unwrap_or(Encoding::FLOAT32)
    }

    fn entries_fit(&self, plan: &Plan) -> bool {
        let shape = |name| {
            let tensor = older::entries(&self.file, plan, name)?;
            (tensor.dtype == self.encoding(name).file_dtype()).then_some(tensor.shape)
        };
        let ids = &self.state.tokens;
        let caches_fit = plan.caches.iter().all(|cache| {
            let needed = cache.window.map_or(ids.len(), |window| ids.len().min(window as usize - 1));
            let Some(&[heads, held, size]) = shape(&cache.name) else { return false };
            (heads, size) == (cache.heads as usize, cache.size as usize)
                && (needed..=ids.len()).contains(&held)
        });
        caches_fit
            && plan
                .states
                .iter()
                .all(|state| shape(&state.name) == Some(&state.shape.map(|size| size as usize)))
            && ids.iter().all(|&id| id < plan.vocabulary)
    }
}

fn read_state(file: &TensorFile) -> Option<State> {
    let is_message = |message: &Message| {
        let content = message.get("content").is_some_and(|content| content.is_string() || content.is_array());
        content && message.get("role").is_some_and(Value::is_string)
    };
    let messages: Vec<Message> = serde_json::from_str(file.metadata("messages")).ok()?;
    let ids = file.tensor(IDS).filter(|ids| ids.dtype == Dtype::I32 && ids.shape.len() == 1)?;
    let tokens = integers(&ids.read().ok()?).collect();
    let state = State { messages, tokens, ..serde_json::from_str(older::window(file)).ok()? };
    state.messages.iter().all(is_message).then_some(state)
}

/// The key, grid and tensor of each.
fn images_in(file: &TensorFile) -> impl Iterator<Item = (String, String, Tensor<'_>)> {
    file.names().into_iter().filter_map(|name| {
        let (key, grid) = name.strip_prefix("image:")?.split_once(':')?;
        Some((key.into(), grid.into(), file.tensor(&name)?))
    })
}

fn images_fit(file: &TensorFile, plan: &Plan, messages: &[Message]) -> bool {
    let mut keys = HashSet::new();
    let shapes_fit = images_in(file).all(|(key, grid, tensor)| {
        let rows = plan.images.as_ref().map_or(0, |format| format.image_rows(&grid));
        let fits = tensor.dtype == Dtype::F32 && tensor.shape == [rows, plan.hidden_size as usize];
        keys.insert(key) && rows > 0 && fits
    });
    shapes_fit && image_keys(messages).all(|key| keys.contains(key))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

pub fn check_writable(path: &Path) -> Result<()> {
    let (name, folder) = (path.display(), folder_of(path));
    let shown = folder.display();
    ensure!(folder.is_dir(), Usage, "The folder {shown} doesn't exist. Create it, or save elsewhere.");
    let is_free = path.file_name().is_some() && (!path.exists() || saved_file(path).is_some());
    ensure!(is_free, Usage, "{name} exists and isn't a saved session. Choose another name.");
    Ok(())
}

fn saved_file(path: &Path) -> Option<TensorFile> {
    TensorFile::open(path).ok().filter(|file| file.metadata("format") == FORMAT)
}

/// A tensor whose bytes are made only when they are needed.
pub struct LazyTensor<'a> {
    pub name: String,
    /// None for the ids.
    encoding: Option<Encoding>,
    shape: Vec<usize>,
    bytes: Box<dyn Fn() -> Vec<u8> + 'a>,
}

impl<'a> LazyTensor<'a> {
    pub fn new(name: &str, shape: Vec<usize>, encoding: Encoding, codes: impl Fn() -> Vec<u8> + 'a) -> Self {
        Self { name: name.into(), encoding: Some(encoding), shape, bytes: Box::new(codes) }
    }

    pub fn codes(&self) -> (Encoding, Vec<u8>) {
        (self.encoding.expect("a cache or a state"), (self.bytes)())
    }

    pub fn of_image(SavedImage { key, grid, rows }: SavedImage, columns: usize) -> Self {
        let (name, shape) = (format!("image:{key}:{grid}"), vec![rows.len() / columns, columns]);
        Self::new(&name, shape, Encoding::FLOAT32, move || {
            rows.iter().flat_map(|x| x.to_le_bytes()).collect()
        })
    }
}

impl View for &LazyTensor<'_> {
    fn dtype(&self) -> Dtype {
        self.encoding.map_or(Dtype::I32, |encoding| encoding.file_dtype())
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        (self.bytes)().into()
    }

    fn data_len(&self) -> usize {
        self.dtype().bitsize() / 8 * self.shape.iter().product::<usize>()
    }
}

/// Beside `path`, and locked while it is in use. Those that killed saves left are deleted, as in qnn_llama/files.py.
fn scratch_folder(path: &Path) -> io::Result<(TempDir, Option<File>)> {
    let prefix = format!(".{}.", path.file_name().unwrap_or_default().display());
    for entry in fs::read_dir(folder_of(path)).into_iter().flatten().flatten() {
        let (left, name) = (entry.path(), entry.file_name().display().to_string());
        let is_ours = name.starts_with(&prefix) && name.ends_with(".scratch");
        // An empty one may be about to be locked.
        let is_filled = || fs::read_dir(&left).is_ok_and(|mut inside| inside.next().is_some());
        if is_ours && is_filled() && lock_folder(&left).is_some() {
            let _ = fs::remove_dir_all(left);
        }
    }
    let folder = tempfile::Builder::new().prefix(&prefix).suffix(".scratch").tempdir_in(folder_of(path))?;
    let held = lock_folder(folder.path());
    Ok((folder, held))
}

/// A session that is about to be saved.
pub struct Snapshot<'a> {
    tensors: Vec<LazyTensor<'a>>,
    metadata: HashMap<String, String>,
}

impl<'a> Snapshot<'a> {
    pub fn new(owner: &Owner, state: &'a State, mut tensors: Vec<LazyTensor<'a>>) -> Self {
        let State { messages, tokens, dropped_turns, dropped_tokens, date } = state;
        let coded = tensors.iter().filter_map(|each| Some((&each.name, each.encoding?)));
        let encodings =
            json!(BTreeMap::from_iter(coded.filter(|each| each.1 != Encoding::FLOAT32))).to_string();
        let bytes = Box::new(|| tokens.iter().flat_map(|id| id.to_le_bytes()).collect());
        tensors.push(LazyTensor { name: IDS.into(), encoding: None, shape: vec![tokens.len()], bytes });
        tensors.sort_by(|a, b| a.name.cmp(&b.name)); // the order of the checksum
        let messages = json!(messages).to_string();
        let window = json!({"dropped_turns": dropped_turns, "dropped_tokens": dropped_tokens, "date": date})
            .to_string();
        let mut checksum = Checksum::new([&*messages, &window, &encodings].concat());
        for tensor in &tensors {
            checksum.begin_tensor(&tensor.name, tensor.dtype(), &tensor.shape);
            checksum.update(&(tensor.bytes)());
        }
        let metadata = [
            ("format", FORMAT),
            ("version", VERSION),
            ("model", &owner.model),
            ("adapter", &owner.adapter),
            ("messages", &messages),
            ("window", &window),
            ("encodings", &encodings),
            ("sha256", &checksum.finish()),
        ];
        Self { tensors, metadata: metadata.map(|(key, value)| (key.to_owned(), value.to_owned())).into() }
    }

    pub fn bytes(self) -> Result<Vec<u8>> {
        safetensors::serialize(self.tensors.iter().map(|each| (&each.name, each)), Some(self.metadata))
            .map_err(|cause| error!(Usage, "The session can't be saved ({cause}). Start a new one."))
    }

    /// Atomically. A new file is its owner's alone, and one that is replaced keeps its mode.
    pub fn write(self, path: &Path) -> Result<()> {
        let write = || -> std::result::Result<(), Box<dyn Error>> {
            // The library renames its file into place before it is on the disk, so it gets a folder to do that in.
            let (folder, _lock) = scratch_folder(path)?;
            let scratch = folder.path().join("session");
            let named = self.tensors.iter().map(|each| (&each.name, each));
            safetensors::serialize_to_file(named, Some(self.metadata), &scratch)?;
            File::options().write(true).open(&scratch)?.sync_all()?; // Windows flushes only for a writer
            if let Ok(earlier) = path.metadata() {
                fs::set_permissions(&scratch, earlier.permissions())?;
            }
            Ok(fs::rename(scratch, path)?)
        };
        write().map_err(|cause| {
            error!(
                Usage,
                "{} can't be written ({cause}). Free some space, or save elsewhere.",
                path.display()
            )
        })
    }
}
