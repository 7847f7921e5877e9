//! Runs one graph alone on given codes, for `verify` to compare with the simulation.

use super::backend::{Buffer, Failure};
use super::host::Engine;
use super::wiring::Call;
use crate::{Result, ensure, error};

impl Engine {
    /// From the codes of a graph's inputs, one after the other, to those of its outputs.
    ///
    /// An app's shards load as one model, so the graph's binary is loaded for this call. The others make room for it,
    /// and are loaded again by the next step.
    pub fn run_graph(&mut self, stage: &str, name: &str, mut inputs: &[u8]) -> Result<Vec<u8>> {
        let binaries = &self.description.binaries;
        let found = binaries.iter().position(|binary| binary.stage.name() == stage).and_then(|binary| {
            let graph = binaries[binary].graphs.iter().position(|graph| graph.name == name)?;
            Some(Call { binary, graph, inputs: Vec::new(), outputs: Vec::new() })
        });
        let call = found.ok_or_else(|| error!(Usage, "The pack has no graph {name} in {stage}."))?;
        let graph = call.graph(binaries);
        let size: usize = graph.inputs.iter().map(|port| port.bytes()).sum();
        ensure!(inputs.len() == size, Usage, "{name} takes {size} bytes, and got {}.", inputs.len());

        self.backend = None;
        let mut backend = (self.loader)(binaries, &[vec![call]], &|_| ())?;
        let (ports, shared) = (graph.inputs.iter().chain(&graph.outputs), backend.shared_memory());
        let mut buffers =
            ports.map(|port| Buffer::new(port.bytes(), shared.as_ref())).collect::<Result<Vec<_>>>()?;
        for buffer in &mut buffers[..graph.inputs.len()] {
            let codes = inputs.split_off(..buffer.len()).expect("a checked size");
            buffer.copy_from_slice(codes);
        }
        // SAFETY: each buffer has its port's size, and none is borrowed.
        let ran = unsafe { backend.run(0, &Vec::from_iter(buffers.iter().map(Buffer::whole))) };
        ran.map_err(|(Failure::Restarted(error) | Failure::Other(error))| error)?;
        Ok(buffers[graph.inputs.len()..].iter().flat_map(|buffer| buffer.iter().copied()).collect())
    }
}
