//! Measures the runtime's own processor time and memory, with a back end that recites a text.

use std::error::Error;
use std::path::Path;
use std::sync::{Arc, Mutex};

use qnn_llama::engines::backend::{Backend, Failure, Region, SharedMemory};
use qnn_llama::files::chips::Machine;
use qnn_llama::files::description::{Graph, Port, Role};
use qnn_llama::sampling::distribution::uniform;
use qnn_llama::sampling::options::parse_options;
use qnn_llama::{LoadOptions, Model, Options, Prompt, SessionOptions};
use serde_json::json;

#[derive(Default)]
struct Recital {
    /// The token at each position.
    tokens: Vec<u32>,
    /// Processor time inside the back end, which is the NPU's and not the runtime's.
    seconds: f64,
}

/// Passes each row's position on in its hidden state, and gives the text's next token the largest logit.
struct Reciter {
    chains: Vec<Vec<Graph>>,
    recital: Arc<Mutex<Recital>>,
    /// A row of uint16 logits, bell-shaped, in the lower half of the codes.
    noise: Vec<u8>,
}

fn thread_seconds() -> f64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a timespec.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut now) };
    now.tv_sec as f64 + now.tv_nsec as f64 * 1e-9
}

fn kilobytes(field: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse().ok()
}

impl Backend for Reciter {
    unsafe fn run(&mut self, chain: usize, regions: &[Region]) -> Result<(), Failure> {
        let (started, mut recital, mut regions) =
            (thread_seconds(), self.recital.lock().unwrap(), regions.iter());
        for graph in &self.chains[chain] {
            let ports: Vec<(&Port, &Region)> =
                graph.inputs.iter().chain(&graph.outputs).zip(&mut regions).collect();
            let (inputs, outputs) = ports.split_at(graph.inputs.len());
            let rows = |port: &Port, region: &Region, count: usize| {
                // SAFETY: the engine promises live memory.
                unsafe { std::slice::from_raw_parts_mut(region.address, region.size) }
                    .chunks_mut(port.bytes() / count)
            };
            let input = |role| inputs.iter().find(|(port, _)| port.role == role);
            let (hidden, hidden_region) = input(Role::Hidden).unwrap();
            let width = hidden.shape[2] as usize;
            let positions: Vec<u16> = match input(Role::Mask) {
                Some((mask, region)) => {
                    let visible = (mask.encoding.zero_point as u16).to_le_bytes();
                    let seen = |row: &mut [u8]| {
                        row.as_chunks().0.iter().filter(|&&code| code == visible).count() as u16
                    };
                    rows(mask, region, width).map(seen).collect()
                }
                None => rows(hidden, hidden_region, width)
                    .map(|row| u16::from_le_bytes([row[0], row[1]]))
                    .collect(),
            };
            for (port, region) in outputs {
                for (row, &position) in rows(port, region, width).zip(&positions) {
                    let next = *recital.tokens.get(position as usize).unwrap_or(&0) as usize;
                    if port.role != Role::Logits {
                        row.fill(1);
                        row[..2].copy_from_slice(&position.to_le_bytes());
                        continue;
                    }
                    let first = 2 * port.first_id.unwrap() as usize;
                    let shift = 2 * (usize::from(position) * 7919 % (1 << 17)); // each row has noise of its own
                    row.copy_from_slice(&self.noise[shift + first..][..row.len()]);
                    if let Some(code) = (2 * next).checked_sub(first).and_then(|at| row.get_mut(at..at + 2)) {
                        code.fill(0xFF);
                    }
                }
            }
        }
        recital.seconds += thread_seconds() - started;
        Ok(())
    }

    fn shared_memory(&self) -> Option<Arc<dyn SharedMemory>> {
        None
    }
}

/// The reply is the end of `text`, and fills the context. `options` must have max_new_tokens.
pub fn run(pack: &Path, text: &str, options: &str) -> Result<(), Box<dyn Error>> {
    let (recital, options): (Arc<Mutex<Recital>>, Options) = (Arc::default(), parse_options(options)?);
    let shared = recital.clone();
    let loader: qnn_llama::engines::backend::Loader = Box::new(move |binaries, chains, _| {
        let chains =
            chains.iter().map(|chain| chain.iter().map(|call| call.graph(binaries).clone()).collect());
        let bell = |id: u64| ((0..4).map(|term| uniform(term, id)).sum::<f64>() * 8000.0) as u16;
        let noise = (0..1 << 18).flat_map(|id| bell(id).to_le_bytes()).collect();
        Ok(Box::new(Reciter { chains: chains.collect(), recital: shared.clone(), noise }))
    });
    let model = Model::load_on(pack, &LoadOptions::default(), Machine::default(), loader, &|_| Ok(()))?;
    let (load_peak, mut tokens) = (kilobytes("VmHWM:"), model.tokenizer().encode(text, false)?);
    tokens.truncate(model.info().context);
    let prompt = tokens[..tokens.len() - options.max_new_tokens.ok_or("no max_new_tokens")?].to_vec();
    recital.lock().unwrap().tokens = tokens;

    let own_seconds = || thread_seconds() - recital.lock().unwrap().seconds;
    let (mut session, mut first_piece) = (model.session(SessionOptions::default())?, None);
    let reply = session
        .generate(Prompt::Ids(prompt), &options, &mut |_| _ = first_piece.get_or_insert_with(own_seconds))?;
    let seconds = own_seconds() - first_piece.ok_or("no reply")?;
    let figures = json!({
        "ms_per_token": 1000.0 * seconds / (reply.tokens.len() - 1) as f64,
        "tokens": reply.tokens.len(),
        "decode_calls": reply.stats.decode_calls,
        "load_seconds": reply.stats.load_seconds,
        "load_peak_kb": load_peak,
        "peak_kb": kilobytes("VmHWM:"),
    });
    println!("{figures}");
    Ok(())
}
