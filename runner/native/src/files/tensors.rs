//! A safetensors file, read as it is needed. It is never mapped, as a copy over a mapped file ends the process.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

pub use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

use crate::os::read_at;
use crate::{Error, Result, error};

const MAX_HEADER_BYTES: u64 = 100_000_000; // the format's own limit

/// A file's size and the time of its last change, which a write into it alters and a rename doesn't.
pub type Stamp = (u64, Option<SystemTime>);

pub fn stamp(file: fs::Metadata) -> Stamp {
    (file.len(), file.modified().ok())
}

pub fn changed(path: &Path) -> Error {
    error!(
        Pack,
        "{} has changed since it was opened. Wait until it is whole, and load it again.",
        path.display()
    )
}

enum Source {
    File(File, PathBuf, Stamp),
    Memory(Vec<u8>),
}

impl Source {
    fn read(&self, start: u64, size: usize) -> Result<Vec<u8>> {
        match self {
            Self::File(file, path, opened) => {
                let mut bytes = vec![0; size];
                let after = read_at(file, &mut bytes, start).and_then(|()| file.metadata());
                if after.is_ok_and(|now| stamp(now) == *opened) { Ok(bytes) } else { Err(changed(path)) }
            }
            Self::Memory(bytes) => Ok(bytes[start as usize..][..size].into()),
        }
    }
}

pub struct TensorFile {
    source: Source,
    data_start: u64,
    header: Metadata,
}

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub dtype: Dtype,
    pub shape: &'a [usize],
    file: &'a TensorFile,
    start: u64,
    size: usize,
}

impl Tensor<'_> {
    /// A run of its first dimension, to read.
    pub fn rows(self, first: usize, count: usize) -> Self {
        let size = self.size / self.shape[0];
        assert!(first + count <= self.shape[0]);
        Self { start: self.start + (first * size) as u64, size: count * size, ..self }
    }

    pub fn row(self, row: usize) -> Self {
        Self { shape: &self.shape[1..], ..self.rows(row, 1) }
    }

    pub fn read(self) -> Result<Vec<u8>> {
        self.file.source.read(self.start, self.size)
    }

    pub fn floats(self) -> Result<Vec<f32>> {
        Ok(floats(&self.read()?).collect())
    }
}

impl TensorFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it isn't a plain file")); // opening a pipe would wait for ever
        }
        let file = File::open(path)?;
        let stamp = stamp(file.metadata()?);
        Self::new(stamp.0, Source::File(file, path.into(), stamp))
    }

    pub fn in_memory(bytes: Vec<u8>) -> io::Result<Self> {
        Self::new(bytes.len() as u64, Source::Memory(bytes))
    }

    fn new(whole: u64, source: Source) -> io::Result<Self> {
        let read = |start, size| source.read(start, size).map_err(io::Error::other);
        let size = if whole < 8 { u64::MAX } else { u64::from_le_bytes(read(0, 8)?.as_chunks().0[0]) };
        if size > whole.saturating_sub(8).min(MAX_HEADER_BYTES) {
            return Err(io::Error::other("it has no header"));
        }
        // This checks that each tensor's shape agrees with its bytes, and that they follow each other.
        let header: Metadata = serde_json::from_slice(&read(8, size as usize)?)?;
        if whole - 8 - size != header.data_len() as u64 {
            return Err(io::Error::other("its size isn't that of its tensors"));
        }
        Ok(Self { source, data_start: 8 + size, header })
    }

    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        let info = self.header.info(name)?;
        let (start, size) =
            (self.data_start + info.data_offsets.0 as u64, info.data_offsets.1 - info.data_offsets.0);
        Some(Tensor { dtype: info.dtype, shape: &info.shape, file: self, start, size })
    }

    /// In alphabetical order.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.header.offset_keys();
        names.sort();
        names
    }

    /// Empty for a key that the file lacks.
    pub fn metadata(&self, key: &str) -> &str {
        self.header.metadata().as_ref().and_then(|metadata| metadata.get(key)).map_or("", String::as_str)
    }

    /// Whether the metadata's `sha256` is that of `preamble` and the tensors.
    pub fn is_intact(&self, preamble: &str) -> Result<bool> {
        Ok(self.checksum(preamble)? == self.metadata("sha256"))
    }

    pub fn checksum(&self, preamble: &str) -> Result<String> {
        let mut checksum = Checksum::new(preamble);
        for name in self.names() {
            let tensor = self.tensor(&name).expect("a listed tensor");
            checksum.begin_tensor(&name, tensor.dtype, tensor.shape);
            checksum.update(&tensor.read()?);
        }
        Ok(checksum.finish())
    }
}

pub fn integers(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes))
}

pub fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes))
}

/// SHA-256. With tensors in alphabetical order, it equals the checksum in runner/session/saved.py.
pub struct Checksum(Sha256);

impl Checksum {
    pub fn new(preamble: impl AsRef<[u8]>) -> Self {
        Self(Sha256::new_with_prefix(preamble))
    }

    /// The type and shape are written as numpy prints them.
    pub fn begin_tensor(&mut self, name: &str, dtype: Dtype, shape: &[usize]) {
        let dtype = match dtype {
            Dtype::U8 => "uint8",
            Dtype::U16 => "uint16",
            Dtype::I32 => "int32",
            Dtype::F16 => "float16",
            Dtype::F32 => "float32",
            _ => "other",
        };
        let sizes: Vec<_> = shape.iter().map(usize::to_string).collect();
        let comma = if shape.len() == 1 { "," } else { "" };
        self.0.update(format!("{name} {dtype} ({}{comma})", sizes.join(", ")));
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> String {
        self.0.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
