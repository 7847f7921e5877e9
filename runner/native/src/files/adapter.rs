//! A LoRA adapter as `qnn-llama adapt` writes it: the codes for each graph input of the role `adapter`.

use std::path::Path;

use super::description::Port;
use super::tensors::TensorFile;
use crate::{Result, ensure, error};

const FORMAT: &str = "qnn-llama adapter";
const VERSION: &str = "1";
const REMEDY: &str = "Add it to this model's bundle with `qnn-llama adapt`, and take the file from there.";

pub struct Adapter {
    file: TensorFile,
    shown_path: String,
}

impl Adapter {
    /// `fingerprint` is the model's.
    pub fn open(path: &Path, fingerprint: &str) -> Result<Self> {
        let name = path.display().to_string();
        let file = TensorFile::open(path)
            .map_err(|cause| error!(Usage, "{name} can't be read as an adapter: {cause}. {REMEDY}"))?;
        let version = file.metadata("version");
        ensure!(file.metadata("format") == FORMAT, Usage, "{name} isn't a qnn-llama adapter. {REMEDY}");
        ensure!(version == VERSION, Usage, "{name} has version {version}, not {VERSION}. Upgrade qnn-llama.");
        ensure!(file.metadata("model") == fingerprint, Usage, "{name} was made for another model. {REMEDY}");
        ensure!(file.is_intact("")?, Usage, "{name} is damaged: its checksum doesn't match. Copy it again.");
        Ok(Self { file, shown_path: name })
    }

    pub fn sha256(&self) -> &str {
        self.file.metadata("sha256")
    }

    /// None for a part of the model that it leaves as it is.
    pub fn codes(&self, port: &Port) -> Result<Option<Vec<u8>>> {
        let (source, shape) = (port.source.as_deref().unwrap_or_default(), &port.shape);
        let Some(tensor) = self.file.tensor(source) else { return Ok(None) };
        let stored = port.stored.unwrap_or(port.encoding);
        let sizes = tensor.shape.iter().rev().copied(); // the CPU's ports lack the first axis
        let fits = tensor.dtype == stored.file_dtype()
            && tensor.shape.iter().product::<usize>() == port.count()
            && sizes.zip(shape.iter().rev()).all(|(size, &wanted)| size == wanted as usize);
        ensure!(fits, Usage, "{} has no {source} of shape {shape:?}. {REMEDY}", self.shown_path);
        Ok(Some(stored.converted(tensor.read()?, port.encoding)))
    }

    pub fn has(&self, port: &Port) -> bool {
        port.source.as_deref().is_some_and(|source| self.file.tensor(source).is_some())
    }
}
