//! A session on disk, in the format of runner/session/saved.py: ids, keys and values, with the messages as metadata.
//!
//! Version 1 has one tensor for the keys of all layers and one for their values. Where a model's entries differ in
//! shape, or there are images, version 2 has a tensor for each. They are float32, up to four times the cache, so they pass through
//! memory one layer at a time.

use std::collections::HashSet;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::description::{CacheKind, Plan};
use super::tensors::{Checksum, Dtype, Tensor, TensorFile, floats};
use crate::{Result, ensure, error};

const FORMAT: &str = "qnn-llama session";
const STACKED: &str = "1";
const BY_NAME: &str = "2";
const IDS: &str = "ids";
const KINDS: [(&str, CacheKind); 2] = [("keys", CacheKind::Keys), ("values", CacheKind::Values)];

pub type Message = Map<String, Value>;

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
        match (model == self.model, adapter == self.adapter) {
            (true, _) => Ok(()),
            (_, true) => {
                Err(error!(Usage, "{name} was saved before {wanted} was replaced. Start a new session."))
            }
            _ => Err(error!(Usage, "{name} was saved with {wanted}. Restore it in a session with {wanted}.")),
        }
    }
}

/// An image's embeddings [rows, hidden], in a tensor named image:KEY:GRID.
pub struct SavedImage {
    pub key: String,
    pub grid: String,
    pub rows: Vec<f32>,
}

pub struct SavedSession {
    pub ids: Vec<u32>,
    pub messages: Vec<Message>,
    file: TensorFile,
    tensors: Vec<Stored>,
}

/// A float32 tensor of the file.
pub struct Stored {
    name: String,
    shape: Vec<usize>,
    /// What lies in it, one after the other, by the numbers of `Plan::kept`.
    parts: Vec<usize>,
}

pub fn can_stack(plan: &Plan) -> bool {
    let first = plan.caches.first().map(|first| (first.heads, first.size, None));
    plan.states.is_empty()
        && plan.caches.iter().all(|cache| Some((cache.heads, cache.size, cache.window)) == first)
}

/// The tensors for caches that hold `held` entries each, with the file's version.
pub fn tensors(plan: &Plan, held: &[usize], stacked: bool) -> (&'static str, Vec<Stored>) {
    let caches = plan
        .caches
        .iter()
        .zip(held)
        .map(|(cache, &held)| vec![cache.heads as usize, held, cache.size as usize]);
    let shapes: Vec<_> =
        caches.chain(plan.states.iter().map(|state| state.shape.map(|size| size as usize).into())).collect();
    if !stacked {
        let own = |(number, (name, shape)): (usize, (&str, _))| Stored {
            name: name.into(),
            shape,
            parts: vec![number],
        };
        return (BY_NAME, plan.kept().zip(shapes).enumerate().map(own).collect());
    }
    let stack = |(name, kind): (&str, CacheKind)| {
        let parts: Vec<_> =
            (0..plan.caches.len()).filter(|&number| plan.caches[number].kind == kind).collect();
        Some(Stored {
            name: name.into(),
            shape: [&[parts.len()], &shapes[*parts.first()?][..]].concat(),
            parts,
        })
    };
    (STACKED, KINDS.into_iter().filter_map(stack).collect())
}

/// Their parts are numbered on from those of `Plan::kept`.
pub fn image_tensors<'a>(plan: &Plan, images: &'a [SavedImage]) -> impl Iterator<Item = Stored> + use<'a> {
    let size = plan.hidden_size as usize;
    (plan.kept().count()..).zip(images).map(move |(number, SavedImage { key, grid, rows })| Stored {
        name: format!("image:{key}:{grid}"),
        shape: vec![rows.len() / size, size],
        parts: vec![number],
    })
}

impl SavedSession {
    pub fn open(path: &Path, owner: &Owner, plan: &Plan) -> Result<Self> {
        let name = path.display();
        ensure!(path.is_file(), Usage, "There is no file {name}. Give the path of a saved session.");
        let file = saved_file(path).ok_or_else(|| {
            error!(Usage, "{name} isn't a saved session, or is cut short. Give a file that save wrote.")
        })?;
        let version = file.metadata("version");
        ensure!(
            [STACKED, BY_NAME].contains(&version),
            Usage,
            "{name} has version {version}, which is too new. Upgrade qnn-llama."
        );
        owner.check(path, &file)?;
        let damaged = |cause: &str| error!(Usage, "{name} is damaged: {cause}. Restore another copy.");
        if !file.is_intact(file.metadata("messages")) {
            return Err(damaged("its checksum doesn't match"));
        }
        let messages = serde_json::from_str::<Vec<Message>>(file.metadata("messages")).ok();
        let messages =
            messages.filter(|all| all.iter().all(is_message)).ok_or_else(|| damaged("it has no messages"))?;
        let (ids, tensors) =
            checked_tensors(&file, plan).ok_or_else(|| damaged("its tensors don't fit the model"))?;
        if !images_fit(&file, plan, &messages) {
            return Err(damaged("its images don't fit the model"));
        }
        Ok(Self { ids, messages, file, tensors })
    }

    pub fn images(&self) -> Vec<SavedImage> {
        let read = |(key, grid, tensor): (_, _, Tensor)| SavedImage {
            key,
            grid,
            rows: floats(tensor.bytes).collect(),
        };
        images_in(&self.file).map(read).collect()
    }

    /// The values of a cache or a state, by its number in `Plan::kept`.
    pub fn entries(&self, number: usize) -> Vec<f32> {
        let found = self
            .tensors
            .iter()
            .find_map(|each| Some((each, each.parts.iter().position(|&part| part == number)?)));
        let (stored, index) = found.expect("a tensor for each");
        let bytes = self.file.tensor(&stored.name).expect("a checked tensor").bytes;
        let size = bytes.len() / stored.parts.len();
        floats(&bytes[index * size..][..size]).collect()
    }
}

pub fn is_message(message: &Message) -> bool {
    let content = message.get("content").is_some_and(|content| content.is_string() || content.is_array());
    content && message.get("role").is_some_and(Value::is_string)
}

/// Content is text, unless it has images. Then it is a list of parts, in which a key names each image.
pub fn image_keys(messages: &[Message]) -> impl Iterator<Item = &str> {
    let parts = messages.iter().filter_map(|message| message.get("content")?.as_array()).flatten();
    parts.filter(|part| part["type"] == "image").map(|part| part["id"].as_str().unwrap_or_default())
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
        keys.insert(key)
            && rows > 0
            && tensor.dtype == Dtype::F32
            && tensor.shape == [rows, plan.hidden_size as usize]
    });
    shapes_fit && image_keys(messages).all(|key| keys.contains(key))
}

pub fn check_writable(path: &Path) -> Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    ensure!(
        folder.is_dir(),
        Usage,
        "The folder {} doesn't exist. Create it, or save elsewhere.",
        folder.display()
    );
    ensure!(
        path.file_name().is_some() && (!path.exists() || saved_file(path).is_some()),
        Usage,
        "{} exists and isn't a saved session. Choose another name.",
        path.display()
    );
    Ok(())
}

/// Writes atomically. `entries` gives the values of each part of the tensors.
pub fn save(
    path: &Path,
    owner: &Owner,
    ids: &[u32],
    messages: &[Message],
    tensors: (&str, Vec<Stored>),
    entries: impl Fn(usize) -> Vec<f32>,
) -> Result<()> {
    let scratch = path.with_file_name(format!(".session.{:x}.partial", RandomState::new().hash_one(path)));
    let written = File::create_new(&scratch).and_then(|mut file| {
        if let Ok(earlier) = path.metadata() {
            file.set_permissions(earlier.permissions())?;
        }
        write(&mut file, owner, ids, &json!(messages).to_string(), tensors, entries)?;
        file.sync_all()?;
        fs::rename(&scratch, path)
    });
    written.map_err(|cause| {
        let _ = fs::remove_file(&scratch); // it may never have been made
        error!(Usage, "{} can't be written ({cause}). Free some space, or save elsewhere.", path.display())
    })
}

fn write(
    file: &mut File,
    owner: &Owner,
    ids: &[u32],
    messages: &str,
    (version, mut tensors): (&str, Vec<Stored>),
    entries: impl Fn(usize) -> Vec<f32>,
) -> io::Result<()> {
    tensors.push(Stored { name: IDS.into(), shape: vec![ids.len()], parts: Vec::new() });
    tensors.sort_by(|a, b| a.name.cmp(&b.name)); // the order of the checksum
    let dtype = |tensor: &Stored| if tensor.name == IDS { Dtype::I32 } else { Dtype::F32 };
    let header = |sha256: &str| {
        let metadata = json!({
            "format": FORMAT, "version": version, "model": owner.model, "adapter": owner.adapter,
            "messages": messages, "sha256": sha256,
        });
        let (mut header, mut end) = (json!({"__metadata__": metadata}), 0);
        for tensor in &tensors {
            let start = end;
            end += 4 * tensor.shape.iter().product::<usize>();
            header[&tensor.name] =
                json!({"dtype": dtype(tensor), "shape": tensor.shape, "data_offsets": [start, end]});
        }
        let mut text = header.to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        [&(text.len() as u64).to_le_bytes()[..], &text].concat()
    };
    // The header holds the checksum of what follows it, so it is written last.
    file.seek(SeekFrom::Start(header(&"0".repeat(64)).len() as u64))?;
    let mut checksum = Checksum::new(messages);
    for tensor in &tensors {
        checksum.begin_tensor(&tensor.name, dtype(tensor), &tensor.shape);
        let ids = (tensor.name == IDS).then(|| ids.iter().flat_map(|id| id.to_le_bytes()).collect());
        let parts = tensor
            .parts
            .iter()
            .map(|&part| entries(part).iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
        for bytes in parts.chain(ids) {
            checksum.update(&bytes);
            file.write_all(&bytes)?;
        }
    }
    file.rewind()?;
    file.write_all(&header(&checksum.finish()))
}

fn saved_file(path: &Path) -> Option<TensorFile> {
    TensorFile::open(path).ok().filter(|file| file.metadata("format") == FORMAT)
}

fn checked_tensors(file: &TensorFile, plan: &Plan) -> Option<(Vec<u32>, Vec<Stored>)> {
    let ids = file.tensor(IDS).filter(|ids| ids.dtype == Dtype::I32 && ids.shape.len() == 1)?;
    let ids: Vec<u32> = ids.bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect();
    let stacked = file.metadata("version") == STACKED;
    let held = plan.caches.iter().map(|cache| {
        let held = if stacked { ids.len() } else { *file.tensor(&cache.name)?.shape.get(1)? };
        let needed = cache.window.map_or(ids.len(), |window| ids.len().min(window as usize - 1));
        (needed..=ids.len()).contains(&held).then_some(held)
    });
    let (_, tensors) = tensors(plan, &held.collect::<Option<Vec<_>>>()?, stacked);
    let fits = |stored: &Stored| {
        file.tensor(&stored.name).is_some_and(|it| it.dtype == Dtype::F32 && it.shape == stored.shape)
    };
    let whole = !stacked
        || (plan.states.is_empty()
            && plan.caches.windows(2).all(|two| (two[0].heads, two[0].size) == (two[1].heads, two[1].size)));
    (whole && tensors.iter().all(fits) && ids.iter().all(|&id| id < plan.vocabulary))
        .then_some((ids, tensors))
}
