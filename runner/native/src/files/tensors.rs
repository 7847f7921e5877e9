//! A safetensors file, mapped in place, so that the system can drop its pages when memory is short.

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::Mmap;
pub use safetensors::Dtype;
use safetensors::SafeTensors;
use safetensors::tensor::Metadata;
use sha2::{Digest, Sha256};

pub struct TensorFile {
    map: Mmap,
    data_start: usize,
    header: Metadata,
}

pub struct Tensor<'a> {
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl TensorFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it isn't a plain file")); // opening a pipe would wait for ever
        }
        // SAFETY: qnn-llama replaces these files by renaming, and never writes into one.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        // This checks that each tensor's shape agrees with its bytes, and that those lie inside the file.
        let (size, header) = SafeTensors::read_metadata(&map).map_err(io::Error::other)?;
        Ok(Self { map, data_start: 8 + size, header })
    }

    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        let info = self.header.info(name)?;
        let bytes = &self.map[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        Some(Tensor { dtype: info.dtype, shape: &info.shape, bytes })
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
    pub fn is_intact(&self, preamble: &str) -> bool {
        self.checksum(preamble) == self.metadata("sha256")
    }

    pub fn checksum(&self, preamble: &str) -> String {
        let mut checksum = Checksum::new(preamble);
        for name in self.names() {
            let tensor = self.tensor(&name).expect("a listed tensor");
            checksum.begin_tensor(&name, tensor.dtype, tensor.shape);
            checksum.update(tensor.bytes);
        }
        checksum.finish()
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
