//! Carries a saved session to or from a caller on another machine, through a file that is gone afterwards.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::{env, process};

use tempfile::TempDir;

use crate::{Error, Result, Session, error, os};

const PREFIX: &str = "qnn-llama-transfer-";
const PART_BYTES: u64 = 4 << 20;

pub fn download(session: &mut Session, output: impl Fn(&[u8]) -> Result<()>) -> Result<()> {
    let scratch = scratch_folder()?;
    let path = scratch.path().join("session");
    session.save(&path)?;
    let file = File::open(path).map_err(failed)?;
    drop(scratch); // the open file stays readable
    loop {
        let mut part = Vec::new();
        if (&file).take(PART_BYTES).read_to_end(&mut part).map_err(failed)? == 0 {
            return Ok(());
        }
        output(&part)?;
    }
}

pub fn upload(session: &mut Session, name: &str, input: impl Fn() -> Result<Vec<u8>>) -> Result<()> {
    let scratch = scratch_folder()?;
    let path = scratch.path().join("session");
    let mut file = File::create(&path).map_err(failed)?;
    while let part = input()?
        && !part.is_empty()
    {
        file.write_all(&part).map_err(failed)?;
    }
    let renamed =
        |error: Error| Error { message: error.message.replace(&*path.to_string_lossy(), name), ..error };
    session.restore(&path).map_err(renamed)
}

/// Deletes what a process that was killed during a transfer has left.
pub fn clean_up() {
    for entry in fs::read_dir(env::temp_dir()).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split('-').next());
        if owner.is_some_and(os::has_ended) {
            let _ = fs::remove_dir_all(entry.path()); // another process may be at it too
        }
    }
}

fn failed(cause: io::Error) -> Error {
    error!(
        Usage,
        "The session's file can't pass through the device's storage: {cause}. Free some space there."
    )
}

/// A private folder, named after this process, that is deleted when it is dropped.
fn scratch_folder() -> Result<TempDir> {
    os::private_folder(&format!("{PREFIX}{}-", process::id())).map_err(failed)
}
