//! Reads a pack, and refuses one that is damaged or can't run here before any library is loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::chips::{CPU, Machine};
use super::description::{Binary, Description, Plan};
use super::tensors::Checksum;
use crate::{Error, ErrorKind, Result, ensure, error};

const MANIFEST: &str = "pack.json";
const DRAFT_FOLDER: &str = "draft";
const FORMAT: &str = "qnn-llama-pack";
const FORMAT_VERSION: u64 = 2;
const MAX_MANIFEST_BYTES: u64 = 64 << 20;
const REMEDY: &str = "Copy the pack again, or make it again with `qnn-llama pack --for app`.";
const X64_REMEDY: &str =
    " On a Snapdragon, build the runtime for aarch64-pc-windows-msvc: this x64 one can't reach the NPU.";

#[derive(Deserialize)]
pub struct Manifest {
    pub name: String,
    pub fingerprint: String,
    pub qairt_version: String,
    emulator: bool,
    /// For the self-test, which gives it its type. Null if the pack was made without one.
    #[serde(default)]
    pub expectation: Value,
    /// `Pack::parse` gives these two their types, which are the text module's.
    pub chat: Value,
    pub checks: Value,
    pub system: Option<String>,
    pub chips: BTreeMap<String, Chip>,
    pub draft: Option<Draft>,
    plan: Plan,
    pub binaries: Vec<Binary>,
    embedding: Vec<PathBuf>,
    files: BTreeMap<PathBuf, FileRecord>,
    /// The adapters that it was packed with, for a download. A pack loads without them.
    optional_files: BTreeMap<PathBuf, FileRecord>,
}

#[derive(Deserialize)]
pub struct Draft {
    /// The time of one of its steps, over that of the model's own.
    pub cost: f64,
}

#[derive(Deserialize)]
pub struct Chip {
    pub hexagon: u32,
    /// A device has this chip if its part number starts with one of these.
    parts: Vec<String>,
    estimated_seconds: BTreeMap<String, f64>,
    /// In place of the pack's.
    plan: Option<Plan>,
}

#[derive(Deserialize, Serialize)]
pub struct FileRecord {
    pub size: u64,
    pub sha256: String,
}

pub struct Pack {
    pub manifest: Manifest,
    folders: Vec<PathBuf>,
}

impl Pack {
    /// A file that isn't in `folder` is looked for in `more_folders`, as a store may deliver a pack in parts.
    pub fn open(folder: &Path, more_folders: &[PathBuf]) -> Result<Self> {
        let (path, shown) = (folder.join(MANIFEST), folder.display());
        if !path.is_file() {
            let remedy = "Make one with `qnn-llama pack BUNDLE --for app -o PACK`.";
            ensure!(
                !folder.join("manifest.json").exists(),
                Pack,
                "{shown} isn't a pack: it is a bundle. {remedy}"
            );
            let problem = if folder.exists() { "it has no pack.json" } else { "it doesn't exist" };
            return Err(error!(Missing, "{shown} isn't a pack: {problem}. {remedy}")
                .with(json!({"paths": [lossy(&path)]})));
        }
        let text = read_limited(&path, MAX_MANIFEST_BYTES)?;
        let checksum = read_limited(&folder.join("pack.sha256"), 1024);
        let manifest = parse_manifest(&path, &text, checksum)?;
        Ok(Self { manifest, folders: [&[folder.to_owned()], more_folders].concat() })
    }

    /// The name of the pack's chip that this machine runs.
    pub fn chip_for(&self, machine: &Machine) -> Result<&str> {
        let Manifest { chips, emulator, .. } = &self.manifest;
        let has_cpu = chips.contains_key(CPU) && (machine.emulated || !machine.forbids_cpu);
        let npus = chips.keys().filter(|&name| name != CPU).count();
        let may_guess = if machine.emulated { *emulator || !has_cpu } else { npus == 1 && !has_cpu };
        let chips = Vec::from_iter(chips.iter().map(|(name, chip)| (&**name, &chip.parts[..])));
        machine.choose(&chips, may_guess, &self.folders[0].display().to_string())
    }

    /// The model for this machine, with every file found and checked.
    pub fn description(&self, machine: &Machine) -> Result<Description> {
        let (manifest, soc) = (&self.manifest, self.chip_for(machine)?);
        let mut binaries: Vec<_> =
            manifest.binaries.iter().filter(|binary| binary.soc == soc).cloned().collect();
        ensure!(
            !(machine.emulated && binaries.iter().any(|binary| binary.shared_weights)),
            Unsupported,
            "{} shares weights between graphs, which only a device can load, and this machine has Qualcomm's \
             emulator. Make a pack for it with `qnn-llama pack BUNDLE --for app --emulator`, or add cpu \
             to the export's --soc.{}",
            self.folders[0].display(),
            if cfg!(windows) { X64_REMEDY } else { "" }
        );
        for binary in &mut binaries {
            (binary.file, binary.hexagon) = (self.file(&binary.file)?, manifest.chips[soc].hexagon);
            for wrapper in &mut binary.wrappers {
                wrapper.file = self.file(&wrapper.file)?;
            }
        }
        let embedding = manifest.embedding.iter().map(|name| self.file(name)).collect::<Result<_>>()?;
        let tables = self.file("tables.safetensors")?;
        let plan = manifest.chips[soc].plan.as_ref().unwrap_or(&manifest.plan).clone();
        let estimated_seconds = manifest.chips[soc].estimated_seconds.clone();
        Ok(Description { plan, binaries, embedding, tables, estimated_seconds })
    }

    /// The draft model's pack.
    pub fn draft(&self) -> Result<Self> {
        let manifest = self.file(Path::new(DRAFT_FOLDER).join(MANIFEST))?;
        let folders: Vec<_> = self.folders.iter().map(|folder| folder.join(DRAFT_FOLDER)).collect();
        Self::open(manifest.parent().expect("a file in a folder"), &folders)
    }

    pub fn lists(&self, name: &str) -> bool {
        self.manifest.files.contains_key(Path::new(name))
    }

    /// The path of a file that the manifest lists, once it is found to be there at its size.
    pub fn file(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let name = name.as_ref();
        let (record, path) = self.locate(name)?;
        let path = path.ok_or_else(|| absent(&[self.folders[0].join(name)], record.size))?;
        let size = path.metadata().map_err(|cause| damaged(&path, cause))?.len();
        if size != record.size {
            return Err(damaged(&path, format!("it has {size} bytes, not {}", record.size)));
        }
        Ok(path)
    }

    /// Those that a device with this chip needs. A name that leads out of the pack's folder is refused.
    pub fn files_for(&self, soc: &str) -> Result<Vec<(&Path, &FileRecord)>> {
        let others = self.manifest.chips.keys().filter(|&chip| chip != soc);
        let is_for_others =
            |name: &Path| others.clone().any(|chip| name.iter().any(|part| part == chip.as_str()));
        let names = self.manifest.files.keys().filter(|name| !is_for_others(name));
        names.map(|name| Ok((name.as_path(), self.locate(name)?.0))).collect()
    }

    pub fn optional_files(&self) -> impl Iterator<Item = (&Path, &FileRecord)> {
        self.manifest
            .optional_files
            .iter()
            .map(|(name, record)| (&**name, record))
            .filter(|each| is_inside(each.0))
    }

    /// Finds all of this chip's files that are absent, or else all that are damaged. Checksums are computed only
    /// with `verify`, and `progress` then gets the bytes that are done and their total.
    pub fn check(&self, soc: &str, verify: bool, progress: &dyn Fn(u64, u64) -> Result<()>) -> Result<()> {
        let files = self.files_for(soc)?;
        let bytes = |files: &[(&Path, &FileRecord)]| {
            files.iter().map(|each| each.1.size).fold(0, u64::saturating_add)
        };
        let is_absent = |(name, _): &(&Path, _)| self.locate(name).is_ok_and(|(_, path)| path.is_none());
        let lacking = Vec::from_iter(files.iter().copied().filter(is_absent));
        if !lacking.is_empty() {
            let paths = Vec::from_iter(lacking.iter().map(|(name, _)| self.folders[0].join(name)));
            return Err(absent(&paths, bytes(&lacking)));
        }
        let (mut done, total, mut faults, mut broken) = (0, bytes(&files), Vec::new(), Vec::new());
        for (name, record) in files {
            let checked = self.file(name).and_then(|path| {
                let report = |read: u64| progress(done + read, total);
                let is_intact = !verify || file_checksum(&path, report)? == record.sha256;
                is_intact.then_some(()).ok_or_else(|| damaged(&path, "its checksum doesn't match"))
            });
            match checked {
                Err(fault) if fault.kind == ErrorKind::Damaged => {
                    faults.push(fault);
                    broken.push((name, record));
                }
                other => other?,
            }
            done = done.saturating_add(record.size);
        }
        let paths = Vec::from_iter(faults.iter().map(|fault| fault.fields["paths"][0].clone()));
        let first = faults.into_iter().next();
        first.map_or(Ok(()), |fault| Err(fault.with(json!({"paths": paths, "bytes": bytes(&broken)}))))
    }

    /// A name that leads out of the pack's folder is refused.
    fn locate(&self, name: &Path) -> Result<(&FileRecord, Option<PathBuf>)> {
        let record = self.manifest.files.get(name).filter(|_| is_inside(name));
        let record =
            record.ok_or_else(|| self.contradiction(&format!("it has no file {}", name.display())))?;
        Ok((record, self.folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file())))
    }

    /// Found by listing, so that an app can add one after the pack was made.
    pub fn adapters(&self) -> BTreeSet<String> {
        let entries = self.folders.iter().flat_map(|folder| fs::read_dir(folder.join("adapters"))).flatten();
        let names = entries.flatten().flat_map(|entry| entry.file_name().into_string());
        // A Mac leaves a hidden file beside each one that it copies.
        let names = names.filter(|name| !name.starts_with('.'));
        names.filter_map(|name| Some(name.strip_suffix(".safetensors")?.to_owned())).collect()
    }

    pub fn adapter_file(&self, name: &str) -> Result<PathBuf> {
        let names = self.adapters();
        let mut paths = self.folders.iter().map(|folder| folder.join(format!("adapters/{name}.safetensors")));
        if let Some(path) = paths.find(|path| names.contains(name) && path.is_file()) {
            return Ok(path);
        }
        let names = Vec::from_iter(names).join(", ");
        let remedy = "Add one with `qnn-llama adapt`.";
        ensure!(!names.is_empty(), Usage, "There is no adapter {name:?}: the pack has none. {remedy}");
        Err(error!(Usage, "There is no adapter {name:?}. Use one of {names}."))
    }

    pub fn parse<'a, T: Deserialize<'a>>(&self, part: &'a Value) -> Result<T> {
        T::deserialize(part).map_err(|cause| unknown(&self.folders[0].join(MANIFEST), cause))
    }

    /// For a manifest that is whole, but describes no model that could run.
    pub fn contradiction(&self, cause: &str) -> Error {
        error!(Pack, "{} is damaged: {cause}. {REMEDY}", self.folders[0].display())
    }
}

fn is_inside(name: &Path) -> bool {
    name.components().all(|part| matches!(part, Component::Normal(_)))
}

/// JSON holds only text.
fn lossy(path: &Path) -> String {
    path.display().to_string()
}

fn absent(paths: &[PathBuf], bytes: u64) -> Error {
    let more = if paths.len() > 1 { format!(", and {} more", paths.len() - 1) } else { String::new() };
    let fields = json!({"paths": Vec::from_iter(paths.iter().map(|path| lossy(path))), "bytes": bytes});
    error!(Missing, "{} is missing{more}. {REMEDY}", paths[0].display()).with(fields)
}

/// The version comes first, since a later format may have other fields and another kind of checksum.
fn parse_manifest(path: &Path, text: &[u8], checksum: Result<Vec<u8>>) -> Result<Manifest> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Format {
        format: String,
        format_version: u64,
    }
    let shown = path.display();
    let Format { format, format_version } =
        serde_json::from_slice(text).map_err(|cause| damaged(path, cause))?;
    ensure!(format == FORMAT, Pack, "{shown} belongs to another program. {REMEDY}");
    ensure!(
        format_version >= FORMAT_VERSION,
        Pack,
        "{shown} has the older pack format {format_version}. Convert it with `qnn-llama upgrade {}`.",
        path.parent().unwrap_or(path).display()
    );
    ensure!(
        format_version == FORMAT_VERSION,
        Pack,
        "{shown} has pack format {format_version}, and this runtime reads format {FORMAT_VERSION}. Upgrade it."
    );
    if checksum?.trim_ascii() != Checksum::new(text).finish().as_bytes() {
        return Err(damaged(path, "its checksum doesn't match"));
    }
    serde_json::from_slice(text).map_err(|cause| unknown(path, cause))
}

fn unknown(path: &Path, cause: serde_json::Error) -> Error {
    let remedy = "Build it with the qnn-llama that made the pack.";
    error!(Pack, "{} has what this runtime doesn't know: {cause}. {remedy}", path.display())
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(Damaged, "{} is damaged: {cause}. {REMEDY}", path.display()).with(json!({"paths": [lossy(path)]}))
}

fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let metadata = path.metadata().map_err(|_| absent(&[path.into()], 0))?;
    if !metadata.is_file() || metadata.len() > limit {
        return Err(damaged(path, format!("it isn't a file of at most {limit} bytes")));
    }
    fs::read(path).map_err(|cause| damaged(path, cause))
}

fn file_checksum(path: &Path, progress: impl Fn(u64) -> Result<()>) -> Result<String> {
    const REPORT_BYTES: u64 = 16 << 20;
    let failed = |cause: io::Error| damaged(path, cause);
    let (mut file, mut checksum) = (File::open(path).map_err(failed)?, Checksum::new(""));
    let (mut piece, mut done) = (vec![0; 1 << 18], 0);
    loop {
        let size = file.read(&mut piece).map_err(failed)?;
        checksum.update(&piece[..size]);
        done += size as u64;
        if size == 0 || done % REPORT_BYTES < size as u64 {
            progress(done)?;
        }
        if size == 0 {
            return Ok(checksum.finish());
        }
    }
}
