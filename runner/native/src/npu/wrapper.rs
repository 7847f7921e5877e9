//! Finds and reads the ONNX model that packing wrote for a chain of graphs. See qnn_llama/targets/app/wrappers.py.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use super::api::c_string;
use crate::engines::wiring::Chain;
use crate::files::description::{Binary, Port, Role};
use crate::{Result, ensure, error};

/// A step's wrapper names each binary behind a dot and slashes of this length.
const FOLDER_ROOM: usize = 512;

/// An input or output of the model, and the index of its memory among the chain's regions.
pub struct Value {
    pub name: CString,
    pub region: usize,
    pub port: Port,
}

pub struct Wrapper {
    pub bytes: Vec<u8>,
    /// The one that it names the binaries from.
    pub folder: PathBuf,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

impl Wrapper {
    pub fn read(binaries: &[Binary], chain: &Chain) -> Result<Self> {
        let (first, graphs) = (&binaries[chain[0].binary], || chain.iter().map(|call| call.graph(binaries)));
        let file = first.wrapper(graphs().map(|graph| &graph.name));
        let file = file.ok_or_else(|| error!(Pack, "it has no wrapper"))?;
        let mut bytes = std::fs::read(file).map_err(|cause| error!(Pack, "{}: {cause}", file.display()))?;

        let files = chain.iter().map(|call| std::path::absolute(&binaries[call.binary].file));
        let files = files.collect::<std::io::Result<Vec<_>>>().map_err(|cause| error!(Pack, "{cause}"))?;
        let mut folders = files[0].ancestors().skip(1);
        let folder =
            folders.find(|folder| files.iter().all(|file| file.starts_with(folder))).expect("a root");
        for file in files.iter().filter(|file| file.parent() != Some(folder)) {
            relocate(&mut bytes, file.strip_prefix(folder).expect("a file in the folder"))?;
        }

        let (mut inputs, mut outputs, mut region) = (Vec::new(), Vec::new(), 0);
        for (number, graph) in graphs().enumerate() {
            let prefix = if number == 0 { String::new() } else { format!("call_{number}_") };
            for (index, port) in graph.inputs.iter().chain(&graph.outputs).enumerate() {
                let value =
                    Value { name: c_string(prefix.clone() + &port.name)?, region, port: port.clone() };
                match port.role {
                    _ if index >= graph.inputs.len() => outputs.push(value),
                    Role::Hidden | Role::Entries if number > 0 => {} // from an earlier node
                    _ => inputs.push(value),
                }
                region += 1;
            }
        }
        Ok(Self { bytes, folder: folder.to_owned(), inputs, outputs })
    }
}

/// Writes a binary's folder into the room before its name. The plugin takes only a relative path without "..".
fn relocate(model: &mut [u8], file: &Path) -> Result<()> {
    let [folder, name] = [file.parent().map(Path::as_os_str), file.file_name()];
    let (folder, name) =
        (folder.unwrap_or_default().as_encoded_bytes(), name.unwrap_or_default().as_encoded_bytes());
    ensure!(folder.len() < FOLDER_ROOM, Pack, "the pack's folders lie too far apart");
    let path = [b".", &[b'/'; FOLDER_ROOM - 1][..], name].concat();
    let start = model.windows(path.len()).position(|bytes| bytes == path);
    let start = start.ok_or_else(|| error!(Pack, "its wrapper doesn't name {}", file.display()))?;
    model[start..][..folder.len()].copy_from_slice(folder);
    Ok(())
}
