//! A session on disk. runner/session/saved.py describes the file.
//!
//! Its tensors are float32, up to four times the cache, so they pass through memory one at a time.

use std::borrow::Cow;
use std::collections::HashSet;
use std::error::Error;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::description::Plan;
use super::older;
use super::state::{Message, State, image_keys};
use super::tensors::{Checksum, Dtype, Tensor, TensorFile, floats, integers};
use crate::os::lock_folder;
use crate::{Result, ensure, error};

const FORMAT: &str = "qnn-llama session";
const VERSION: &str = "3";
const IDS: &str = "ids";

/// What a cache's values depend on.
pub struct Owner {
    /// The model's fingerprint and, after a plus sign, the adapter's checksum.
    pub model: String,
    /// The adapter's name, or nothing.
    pub adapter: String,
}

impl Owner {
    fn check(&self, path: &Path, file: &TensorFile) -> Result<()> {
        let (name, model, adapter) = (path.display(), file.metadata("model"), file.metadata("adapter"));
        ensure!(
            model.split('+').next() == self.model.split('+').next(),
            Usage,
            "{name} was saved with another bundle, or on the float engine. Restore it where it was saved."
        );
        let wanted =
            if adapter.is_empty() { "no adapter".into() } else { format!("the adapter {adapter:?}") };
        if model == self.model {
            return Ok(());
        }
        let replaced = adapter == self.adapter;
        ensure!(!replaced, Usage, "{name} was saved before {wanted} was replaced. Start a new session.");
        Err(error!(Usage, "{name} was saved with {wanted}. Restore it in a session with {wanted}."))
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
    file: TensorFile,
}

impl SavedSession {
    pub fn open(path: &Path, owner: &Owner, plan: &Plan) -> Result<Self> {
        let name = path.display();
        ensure!(path.is_file(), Usage, "There is no file {name}. Give the path of a saved session.");
        let file = saved_file(path).ok_or_else(|| {
            error!(Usage, "{name} isn't a saved session, or is cut short. Give a file that save wrote.")
        })?;
        let version = file.metadata("version");
        let known = version == VERSION || older::VERSIONS.contains(&version);
        ensure!(known, Usage, "{name} has version {version}, which is too new. Upgrade qnn-llama.");
        owner.check(path, &file)?;
        let damaged = |cause: &str| error!(Usage, "{name} is damaged: {cause}. Restore another copy.");
        if !file.is_intact(&[file.metadata("messages"), file.metadata("window")].concat())? {
            return Err(damaged("its checksum doesn't match"));
        }
        let state = read_state(&file).ok_or_else(|| damaged("it has no conversation"))?;
        if !(entries_fit(&file, plan, &state.tokens) && images_fit(&file, plan, &state.messages)) {
            return Err(damaged("its tensors don't fit the model"));
        }
        Ok(Self { state, file })
    }

    pub fn images(&self) -> Result<Vec<SavedImage>> {
        images_in(&self.file)
            .map(|(key, grid, rows)| Ok(SavedImage { key, grid, rows: rows.floats()? }))
            .collect()
    }

    /// The values of a cache or a state.
    pub fn entries(&self, plan: &Plan, name: &str) -> Result<Vec<f32>> {
        older::entries(&self.file, plan, name).expect("a checked tensor").floats()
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

fn entries_fit(file: &TensorFile, plan: &Plan, ids: &[u32]) -> bool {
    let shape =
        |name| older::entries(file, plan, name).filter(|it| it.dtype == Dtype::F32).map(|it| it.shape);
    let caches_fit = plan.caches.iter().all(|cache| {
        let needed = cache.window.map_or(ids.len(), |window| ids.len().min(window as usize - 1));
        let Some(&[heads, held, size]) = shape(&cache.name) else { return false };
        (heads, size) == (cache.heads as usize, cache.size as usize) && (needed..=ids.len()).contains(&held)
    });
    caches_fit
        && plan.states.iter().all(|state| shape(&state.name) == Some(&state.shape.map(|size| size as usize)))
        && ids.iter().all(|&id| id < plan.vocabulary)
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
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Box<dyn Fn() -> Vec<u8> + 'a>,
}

impl<'a> LazyTensor<'a> {
    pub fn new(name: &str, shape: Vec<usize>, values: impl Fn() -> Vec<f32> + 'a) -> Self {
        let bytes = Box::new(move || values().into_iter().flat_map(f32::to_le_bytes).collect());
        Self { name: name.into(), dtype: Dtype::F32, shape, bytes }
    }

    pub fn values(&self) -> Vec<f32> {
        floats(&(self.bytes)()).collect()
    }

    pub fn of_image(SavedImage { key, grid, rows }: SavedImage, columns: usize) -> Self {
        Self::new(&format!("image:{key}:{grid}"), vec![rows.len() / columns, columns], move || rows.clone())
    }
}

impl safetensors::View for &LazyTensor<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        (self.bytes)().into()
    }

    fn data_len(&self) -> usize {
        4 * self.shape.iter().product::<usize>()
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

/// Writes atomically. A new file is its owner's alone, and one that is replaced keeps its mode.
pub fn save<'a>(
    path: &Path,
    owner: &Owner,
    state: &'a State,
    mut tensors: Vec<LazyTensor<'a>>,
) -> Result<()> {
    let State { messages, tokens, dropped_turns, dropped_tokens, date } = state;
    let bytes = Box::new(|| tokens.iter().flat_map(|id| id.to_le_bytes()).collect());
    tensors.push(LazyTensor { name: IDS.into(), dtype: Dtype::I32, shape: vec![tokens.len()], bytes });
    tensors.sort_by(|a, b| a.name.cmp(&b.name)); // the order of the checksum
    let messages = json!(messages).to_string();
    let window =
        json!({"dropped_turns": dropped_turns, "dropped_tokens": dropped_tokens, "date": date}).to_string();
    let mut checksum = Checksum::new([&*messages, &window].concat());
    for tensor in &tensors {
        checksum.begin_tensor(&tensor.name, tensor.dtype, &tensor.shape);
        checksum.update(&(tensor.bytes)());
    }
    let metadata = [
        ("format", FORMAT),
        ("version", VERSION),
        ("model", &owner.model),
        ("adapter", &owner.adapter),
        ("messages", &messages),
        ("window", &window),
        ("sha256", &checksum.finish()),
    ];
    let metadata = metadata.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let write = || -> std::result::Result<(), Box<dyn Error>> {
        // The library renames its file into place before it is on the disk, so it gets a folder to do that in.
        let (folder, _lock) = scratch_folder(path)?;
        let scratch = folder.path().join("session");
        let named = tensors.iter().map(|each| (&each.name, each));
        safetensors::serialize_to_file(named, Some(metadata), &scratch)?;
        File::options().write(true).open(&scratch)?.sync_all()?; // Windows flushes only for a writer
        if let Ok(earlier) = path.metadata() {
            fs::set_permissions(&scratch, earlier.permissions())?;
        }
        Ok(fs::rename(scratch, path)?)
    };
    write().map_err(|cause| {
        error!(Usage, "{} can't be written ({cause}). Free some space, or save elsewhere.", path.display())
    })
}
