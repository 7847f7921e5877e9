//! A back end with a hash in place of each graph. tests/support/stand_in.py has the same hash.
//!
//! Every byte of a graph's outputs depends on every byte of its inputs, masked slots included, so any
//! difference from the Python reference shows.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use qnn_llama::engines::backend::{Backend, Failure, Loader, Region, SharedMemory};
use qnn_llama::files::description::{Graph, Port, Role};
use qnn_llama::files::encoding::DataType;
use qnn_llama::{ensure, error};
use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Script {
    /// If there are any, only these ids get high logits, so that replies repeat themselves and drafts are right.
    pub favourites: Vec<usize>,
    /// The runs, counted from 0, at which the NPU restarts.
    pub restarts: Vec<usize>,
    /// Those at which it fails.
    pub failures: Vec<usize>,
    /// Those that wait until `Counts::resumed` is set.
    pub pauses: Vec<usize>,
    /// A real binary vouches for the sizes of its ports. A fuzzer limits them with this.
    pub largest_port: Option<usize>,
}

/// What the back end saw.
#[derive(Default)]
pub struct Counts {
    pub loads: AtomicUsize,
    pub runs: AtomicUsize,
    pub live_shared_buffers: AtomicUsize,
    /// Inputs and outputs that a real NPU would have had to copy.
    pub unshared_regions: AtomicUsize,
    pub resumed: OnceLock<()>,
}

struct Hash {
    chains: Vec<Vec<Graph>>,
    script: Script,
    counts: Arc<Counts>,
}

pub fn loader(script: Script, counts: Arc<Counts>) -> Loader {
    Box::new(move |binaries, chains, _| {
        let graphs = binaries.iter().flat_map(|binary| &binary.graphs);
        let largest =
            graphs.flat_map(|graph| graph.inputs.iter().chain(&graph.outputs)).map(Port::count).max();
        ensure!(
            script.largest_port.is_none() || largest <= script.largest_port,
            Pack,
            "no binary has such a port"
        );
        counts.loads.fetch_add(1, Relaxed);
        let chains =
            chains.iter().map(|chain| chain.iter().map(|call| call.graph(binaries).clone()).collect());
        Ok(Box::new(Hash { chains: chains.collect(), script: script.clone(), counts: counts.clone() }))
    })
}

fn mix(number: u32) -> u32 {
    let x = number.wrapping_add(1).wrapping_mul(2_654_435_761);
    (x ^ x >> 15).wrapping_mul(2_246_822_519) | 1
}

impl Hash {
    fn write(&self, port: &Port, state: u32, bytes: &mut [u8], rows: usize) {
        (0..).zip(&mut *bytes).for_each(|(index, byte)| *byte = (mix(state.wrapping_add(index)) >> 24) as u8);
        let size = port.encoding.code_size();
        let high_bytes = bytes.iter_mut().skip(size - 1).step_by(size);
        if port.encoding.dtype == DataType::Float16 {
            high_bytes.for_each(|byte| *byte &= 0xBF); // keeps the exponent below infinity's
        } else if port.role == Role::Logits && !self.script.favourites.is_empty() {
            let ids = (port.first_id.unwrap_or(0) as usize..).take(port.count() / rows);
            let favoured: Vec<_> = ids.map(|id| self.script.favourites.contains(&id)).collect();
            for (byte, &favoured) in high_bytes.zip(favoured.iter().cycle()) {
                *byte = if favoured { *byte | 0xC0 } else { *byte >> 2 };
            }
        }
    }
}

impl Backend for Hash {
    unsafe fn run(&mut self, chain: usize, regions: &[Region]) -> Result<(), Failure> {
        let number = self.counts.runs.fetch_add(1, Relaxed);
        if self.script.pauses.contains(&number) {
            self.counts.resumed.wait();
        }
        self.counts
            .unshared_regions
            .fetch_add(regions.iter().filter(|region| !region.shared).count(), Relaxed);
        let mut regions = regions.iter();
        let mut memory = |port: &Port| {
            let region = regions.next().expect("a region for each port");
            assert_eq!(region.size, port.bytes());
            // SAFETY: the engine promises live memory, and only one slice is in use at a time.
            unsafe { std::slice::from_raw_parts_mut(region.address, region.size) }
        };
        // A run that fails leaves rubbish in its outputs.
        let (restarts, fails) =
            (self.script.restarts.contains(&number), self.script.failures.contains(&number));
        for graph in &self.chains[chain] {
            let mut state = u32::from(restarts || fails);
            for port in &graph.inputs {
                let terms =
                    (0..).zip(memory(port)).map(|(index, byte)| u32::from(*byte).wrapping_mul(mix(index)));
                state = terms.fold(state.wrapping_mul(31), u32::wrapping_add);
            }
            let hidden =
                graph.inputs.iter().find(|port| port.role == Role::Hidden).unwrap_or(&graph.inputs[0]);
            let rows = hidden.count() / *hidden.shape.last().unwrap_or(&1) as usize;
            for port in &graph.outputs {
                state = state.wrapping_mul(31);
                self.write(port, state, memory(port), rows);
            }
        }
        match (restarts, fails) {
            (true, _) => Err(Failure::Restarted(error!(Engine, "The NPU keeps restarting."))),
            (_, true) => Err(Failure::Other(error!(Engine, "The NPU failed."))),
            _ => Ok(()),
        }
    }

    fn shared_memory(&self) -> Option<Arc<dyn SharedMemory>> {
        Some(self.counts.clone())
    }
}

impl SharedMemory for Counts {
    fn allocate(&self, size: usize) -> Option<NonNull<u8>> {
        self.live_shared_buffers.fetch_add(1, Relaxed);
        // SAFETY: malloc takes any size.
        NonNull::new(unsafe { libc::malloc(size) }.cast())
    }

    unsafe fn free(&self, address: NonNull<u8>) {
        self.live_shared_buffers.fetch_sub(1, Relaxed);
        unsafe { libc::free(address.as_ptr().cast()) }
    }
}
