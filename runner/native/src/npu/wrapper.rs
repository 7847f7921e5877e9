//! Finds and reads the ONNX model that packing wrote for a chain of graphs. See qnn_llama/targets/app/wrappers.py.

use std::ffi::CString;
use std::path::{Path, PathBuf};

use crate::engines::wiring::Chain;
use crate::files::description::{Binary, Port, Role};
use crate::ort::api::c_string;
use crate::os::plugin_folder;
use crate::{Result, ensure, error};

/// A step's wrapper names each binary behind a dot and slashes of this length.
const FOLDER_ROOM: usize = 512;
/// Field 13 of an AttributeProto.
const DOC_STRING_TAG: u8 = 13 << 3 | 2;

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

        let files = chain.iter().map(|call| {
            let file =
                std::path::absolute(&binaries[call.binary].file).map_err(|cause| error!(Pack, "{cause}"))?;
            Ok(plugin_folder(file.parent().expect("a file"))?.join(file.file_name().expect("a file")))
        });
        let files = files.collect::<Result<Vec<_>>>()?;
        let mut folders = files[0].ancestors().skip(1);
        let folder = folders.find(|folder| files.iter().all(|file| file.starts_with(folder)));
        let folder = folder.ok_or_else(|| error!(Pack, "its parts must lie on one drive"))?;
        for file in &files {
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

/// Writes a binary's path in place of the room and its name. The plugin takes only a relative path without "..".
///
/// Windows may refuse a path of over 260 characters, so the rest of the room becomes the attribute's doc_string,
/// and no message around it changes its size.
fn relocate(model: &mut [u8], file: &Path) -> Result<()> {
    let (path, name) = (file.as_os_str().as_encoded_bytes(), file.file_name().unwrap_or_default());
    let sized = |bytes: &[u8]| [&[bytes.len() as u8 | 0x80, (bytes.len() >> 7) as u8], bytes].concat();
    let old = sized(&[b".", &[b'/'; FOLDER_ROOM - 1][..], name.as_encoded_bytes()].concat());
    let Some(start) = model.windows(old.len()).position(|bytes| bytes == old) else {
        // That of a single graph has the name alone.
        ensure!(file == name, Pack, "its wrapper doesn't name {}", file.display());
        return Ok(());
    };
    let rest = old.len().checked_sub(path.len() + 5);
    let rest = rest.ok_or_else(|| error!(Pack, "the pack's folders lie too far apart"))?;
    let new = [sized(path), vec![DOC_STRING_TAG], sized(&vec![b' '; rest])].concat();
    model[start..][..old.len()].copy_from_slice(&new);
    Ok(())
}
