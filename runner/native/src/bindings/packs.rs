//! Chooses the pack for this device among the folders that an app has.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::files::chips::{CPU, Machine};
use crate::files::pack::{FileRecord, Pack};
use crate::{Error, Result, ensure, error};

pub struct Found {
    pub folder: PathBuf,
    /// The given folders that aren't packs themselves, in which its other files may be.
    pub more_folders: Vec<PathBuf>,
    pub soc: String,
    pack: Pack,
}

fn is_pack(folder: &Path) -> bool {
    folder.join("pack.json").exists()
}

fn packs_in(folder: &Path) -> Vec<PathBuf> {
    if is_pack(folder) {
        return vec![folder.to_owned()];
    }
    let children = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    children.filter(|child| is_pack(child)).collect()
}

/// Each folder is a pack, a folder of packs, or a further part of one.
pub fn find(folders: &[PathBuf], machine: Machine) -> Result<Found> {
    ensure!(!folders.is_empty(), Usage, "No folder was given. Give the one that holds the pack.");
    let more_folders: Vec<_> = folders.iter().filter(|folder| !is_pack(folder)).cloned().collect();
    let mut candidates: Vec<_> = folders.iter().flat_map(|folder| packs_in(folder)).collect();
    if candidates.is_empty() {
        candidates = folders.to_vec(); // opening each says why it isn't a pack
    }
    candidates.sort();
    candidates.dedup();

    let (mut fitting, mut refusals) = (Vec::new(), Vec::new());
    for folder in candidates {
        let opened = Pack::open(&folder, &more_folders);
        match opened.and_then(|pack| Ok((pack.chip_for(&machine)?.to_owned(), pack))) {
            Ok((soc, pack)) => fitting.push(Found { folder, more_folders: more_folders.clone(), soc, pack }),
            Err(refusal) => refusals.push(refusal),
        }
    }
    if fitting.iter().any(|found| found.soc != CPU) {
        fitting.retain(|found| found.soc != CPU);
    }
    if let [first, second, ..] = &fitting[..] {
        let (first, second) = (first.folder.display(), second.folder.display());
        return Err(error!(Usage, "Both {first} and {second} suit this device. Give only one of them."));
    }
    fitting.pop().ok_or_else(|| {
        let message = Vec::from_iter(refusals.iter().map(|refusal| &*refusal.message)).join("\n");
        Error { message, ..refusals[0].clone() }
    })
}

impl Found {
    /// With no name that its maker chose.
    pub fn summary(&self) -> String {
        let (manifest, soc) = (&self.pack.manifest, &self.soc);
        let binaries = Vec::from_iter(manifest.binaries.iter().filter(|binary| binary.soc == *soc));
        let graphs: usize = binaries.iter().map(|binary| binary.graphs.len()).sum();
        if soc == CPU {
            return format!("for the CPU: {graphs} graphs");
        }
        let (hexagon, compiler, count) =
            (manifest.chips[soc].hexagon, &manifest.qairt_version, binaries.len());
        format!("for {soc} (Hexagon v{hexagon}) by QAIRT {compiler}: {graphs} graphs in {count} binaries")
    }

    pub fn describe(&self) -> Result<Value> {
        let (needed, mut missing) = (self.pack.files_for(&self.soc)?, Vec::new());
        let file = |(path, record): (&Path, &FileRecord)| json!({"path": path, "size": record.size, "sha256": record.sha256});
        missing.extend(needed.iter().copied().filter(|(name, _)| self.pack.file(name).is_err()).map(file));
        let files = Vec::from_iter(needed.into_iter().chain(self.pack.optional_files()).map(file));
        Ok(json!({"folder": self.folder, "soc": self.soc, "files": files, "missing": missing}))
    }
}
