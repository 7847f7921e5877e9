//! Reads a pack, and refuses one that is damaged or can't run here before any library is loaded.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::description::{Binary, Description, Plan};
use super::tensors::Checksum;
use crate::{Error, Result, ensure, error};

const MANIFEST: &str = "pack.json";
const DRAFT_FOLDER: &str = "draft";
const FORMAT: &str = "qnn-llama-pack";
const FORMAT_VERSION: u64 = 2;
const MAX_MANIFEST_BYTES: u64 = 64 << 20;
const REMEDY: &str = "Copy the pack again, or make it again with `qnn-llama pack --for app`.";
const X64_REMEDY: &str =
    " On a Snapdragon, build the runtime for aarch64-pc-windows-msvc: this x64 one can't reach the NPU.";

/// What the runtime runs on.
#[derive(Clone)]
pub struct Machine {
    /// An x86 machine has only Qualcomm's emulator.
    pub emulated: bool,
    /// The chip's part number, such as SM8650, if it is known.
    pub soc: Option<String>,
}

#[derive(Deserialize)]
pub struct Manifest {
    pub name: String,
    pub fingerprint: String,
    pub qairt_version: String,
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
}

#[derive(Deserialize)]
pub struct Draft {
    /// The bytes that one of its steps moves, over those of the model's own.
    pub cost: f64,
}

#[derive(Deserialize)]
pub struct Chip {
    pub hexagon: u32,
    /// A device has this chip if its part number starts with one of these.
    parts: Vec<String>,
}

#[derive(Deserialize)]
struct FileRecord {
    size: u64,
    sha256: String,
}

pub struct Pack {
    pub manifest: Manifest,
    folders: Vec<PathBuf>,
    verify: bool,
}

impl Pack {
    /// A file that isn't in `folder` is looked for in `more_folders`, as a store may deliver a pack in parts.
    /// Sizes are always checked, and with `verify` checksums too.
    pub fn open(folder: &Path, more_folders: &[PathBuf], verify: bool) -> Result<Self> {
        let (path, shown) = (folder.join(MANIFEST), folder.display());
        if !path.is_file() {
            let problem = match (folder.exists(), folder.join("manifest.json").exists()) {
                (false, _) => "it doesn't exist",
                (true, false) => "it has no pack.json",
                (true, true) => "it is a bundle",
            };
            let remedy = "Make one with `qnn-llama pack BUNDLE --for app -o PACK`.";
            return Err(error!(Pack, "{shown} isn't a pack: {problem}. {remedy}"));
        }
        let text = read_limited(&path, MAX_MANIFEST_BYTES)?;
        let checksum = read_limited(&folder.join("pack.sha256"), 1024);
        let manifest = parse_manifest(&path, &text, checksum)?;
        Ok(Self { manifest, folders: [&[folder.to_owned()], more_folders].concat(), verify })
    }

    /// The name of the pack's chip that this machine has.
    pub fn chip_for(&self, machine: &Machine) -> Result<&str> {
        let (chips, pack) = (&self.manifest.chips, self.folders[0].display());
        let names = chips.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let found = match machine.soc.as_deref().map(str::to_uppercase) {
            Some(soc) => chips.iter().find(|(_, chip)| chip.parts.iter().any(|part| soc.starts_with(part))),
            None => chips.iter().next().filter(|_| machine.emulated || chips.len() == 1),
        };
        found.map(|(name, _)| name.as_str()).ok_or_else(|| match &machine.soc {
            Some(soc) if !is_qualcomms(soc) => error!(
                Engine,
                "This device has {soc}, which is no Snapdragon, and there is no CPU fallback. Offer the model only \
                 on the chips of {pack}: {names}."
            ),
            Some(soc) => error!(
                Pack,
                "{pack} is compiled for {names}, and this device has {soc}. Export with `--soc {soc}`, and pack \
                 that."
            ),
            None => error!(Pack, "{pack} is for {names}, and this device doesn't name its chip. Choose one as soc."),
        })
    }

    /// The model for this machine, with every file found and checked.
    pub fn description(&self, machine: &Machine) -> Result<Description> {
        let (manifest, soc) = (&self.manifest, self.chip_for(machine)?);
        let mut binaries: Vec<_> =
            manifest.binaries.iter().filter(|binary| binary.soc == soc).cloned().collect();
        ensure!(
            !(machine.emulated && binaries.iter().any(|binary| binary.shared_weights)),
            Pack,
            "{} shares weights between graphs, which only a device can load, and this machine has Qualcomm's \
             emulator. Make a pack for it with `qnn-llama pack BUNDLE --for app --emulator`.{}",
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
        Ok(Description { plan: manifest.plan.clone(), binaries, embedding, tables })
    }

    /// The draft model's pack.
    pub fn draft(&self) -> Result<Self> {
        let manifest = self.file(Path::new(DRAFT_FOLDER).join(MANIFEST))?;
        let folders: Vec<_> = self.folders.iter().map(|folder| folder.join(DRAFT_FOLDER)).collect();
        Self::open(manifest.parent().expect("a file in a folder"), &folders, self.verify)
    }

    pub fn lists(&self, name: &str) -> bool {
        self.manifest.files.contains_key(Path::new(name))
    }

    /// The path of a file that the manifest lists, once it is found to be intact.
    pub fn file(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let name = name.as_ref();
        let (record, path) = self.locate(name)?;
        let path = path
            .ok_or_else(|| error!(Pack, "{} is missing. {REMEDY}", self.folders[0].join(name).display()))?;
        let size = path.metadata().map_err(|cause| damaged(&path, cause))?.len();
        if size != record.size {
            return Err(damaged(&path, format!("it has {size} bytes, not {}", record.size)));
        }
        if self.verify && file_checksum(&path).map_err(|cause| damaged(&path, cause))? != record.sha256 {
            return Err(damaged(&path, "its checksum doesn't match"));
        }
        Ok(path)
    }

    /// The names and sizes of the files that a device with this chip needs, and lacks or has only a part of.
    pub fn missing(&self, soc: &str) -> Result<Vec<(&Path, u64)>> {
        let others = self.manifest.chips.keys().filter(|&chip| chip != soc);
        let is_for_others =
            |name: &Path| others.clone().any(|chip| name.iter().any(|part| part == chip.as_str()));
        let mut missing = Vec::new();
        for name in self.manifest.files.keys().filter(|name| !is_for_others(name)) {
            let (record, path) = self.locate(name)?;
            if path.and_then(|path| path.metadata().ok()).is_none_or(|file| file.len() != record.size) {
                missing.push((name.as_path(), record.size));
            }
        }
        Ok(missing)
    }

    /// A name that leads out of the pack's folder is refused.
    fn locate(&self, name: &Path) -> Result<(&FileRecord, Option<PathBuf>)> {
        let inside = name.components().all(|part| matches!(part, Component::Normal(_)));
        let record = self.manifest.files.get(name).filter(|_| inside);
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
        damaged(&self.folders[0], cause)
    }
}

/// Qualcomm's part numbers are a few letters and a number: SM8650, QCS6490, X1E80100. Exynos's are s5e9945.
fn is_qualcomms(soc: &str) -> bool {
    let upper = soc.to_uppercase();
    let family = upper.split(char::is_numeric).next().unwrap_or_default();
    ["SM", "SC", "SA", "SAR", "SDM", "SG", "SSG", "SW", "SXR", "QCM", "QCS", "QRB", "CQ", "X"]
        .contains(&family)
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
    error!(Pack, "{} is damaged: {cause}. {REMEDY}", path.display())
}

fn read_limited(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let metadata = path.metadata().map_err(|cause| damaged(path, cause))?;
    if !metadata.is_file() || metadata.len() > limit {
        return Err(damaged(path, format!("it isn't a file of at most {limit} bytes")));
    }
    fs::read(path).map_err(|cause| damaged(path, cause))
}

fn file_checksum(path: &Path) -> io::Result<String> {
    let (mut file, mut checksum, mut piece) = (File::open(path)?, Checksum::new(""), vec![0; 1 << 18]);
    loop {
        match file.read(&mut piece)? {
            0 => return Ok(checksum.finish()),
            size => checksum.update(&piece[..size]),
        }
    }
}
