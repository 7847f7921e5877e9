//! The adb agent: holds the caches on a device, and applies the steps that the host plans.
//!
//! docs/agent.md describes the protocol, and runner/remote/protocol.py is its other end.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::time::Instant;

use serde::Deserialize;

use crate::engines::backend::Loader;
use crate::engines::step::{CacheView, Step};
use crate::engines::{Cache, Engine};
use crate::files::adapter::Adapter;
use crate::files::description::{Binary, Description, Plan};
use crate::files::tensors::floats;
use crate::{ErrorKind, Result, ensure, error};

const MAGIC: u32 = u32::from_le_bytes(*b"QLAG");
const VERSION: u32 = 2;
const MAX_BODY: usize = 1 << 30;
const MAX_CACHES: usize = 256;

enum Status {
    Done,
    /// The agent and its caches are still good.
    Refused,
    Failed,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum Request {
    Load {
        fingerprint: String,
        plan: Box<Plan>,
        binaries: Vec<Binary>,
        embedding: Vec<PathBuf>,
        tables: PathBuf,
    },
    Open {
        cache: u32,
        adapter: Option<PathBuf>,
    },
    Step {
        cache: u32,
        step: Box<Step>,
    },
    Read {
        cache: u32,
        lane: usize,
        length: usize,
    },
    Resumable {
        cache: u32,
        length: usize,
    },
    Reset {
        cache: u32,
        view: CacheView,
    },
    Write {
        cache: u32,
        lane: usize,
        length: usize,
    },
    Close {
        cache: u32,
    },
    Encode {},
}

/// Answers requests until the input ends. An error is a broken stream, after which nothing can be trusted.
pub fn serve(mut input: impl Read, mut output: impl Write, loader: impl Fn() -> Loader) -> io::Result<()> {
    let mut agent = Agent::default();
    send(&mut output, 0, Status::Done, &VERSION.to_le_bytes())?;
    loop {
        let header = read_up_to(&mut input, 16)?;
        if header.is_empty() {
            return Ok(());
        }
        let fields: Vec<_> = header.as_chunks().0.iter().map(|&field| u32::from_le_bytes(field)).collect();
        let frame = match fields[..] {
            [MAGIC, serial, json, size] if json <= size && size as usize <= MAX_BODY => {
                Some((serial, json as usize, read_up_to(&mut input, size as usize)?))
                    .filter(|f| f.2.len() == size as usize)
            }
            _ => None,
        };
        let Some((serial, json_size, body)) = frame else {
            let problem = "the request isn't a whole frame of at most 1 GiB";
            send(&mut output, fields.get(1).copied().unwrap_or(0), Status::Failed, problem.as_bytes())?;
            return Err(io::Error::other(problem));
        };
        let (json, bytes) = body.split_at(json_size);
        let request =
            serde_json::from_slice(json).map_err(|cause| error!(Usage, "it can't be read: {cause}"));
        match request.and_then(|request| agent.answer(request, bytes, &loader)) {
            Ok(reply) => send(&mut output, serial, Status::Done, &reply)?,
            Err(error) => {
                // After an error of QNN's, a new process is the surest way back.
                let lost =
                    error.kind == ErrorKind::Engine && !agent.engine.as_ref().is_some_and(Engine::is_loaded);
                let status = if lost { Status::Failed } else { Status::Refused };
                send(&mut output, serial, status, error.message.as_bytes())?;
            }
        }
    }
}

/// Standard output for results alone. Qualcomm's libraries print to it, so from here on they get stderr.
pub fn take_stdout() -> io::Result<std::fs::File> {
    use std::os::fd::AsFd;
    let results = io::stdout().as_fd().try_clone_to_owned()?;
    // SAFETY: dup2 only changes what descriptor 1 refers to.
    if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(results.into())
}

/// Grows as the bytes come, so that a false size costs no memory.
fn read_up_to(input: &mut impl Read, size: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(size as u64).read_to_end(&mut bytes).map(|_| bytes)
}

fn send(output: &mut impl Write, serial: u32, status: Status, body: &[u8]) -> io::Result<()> {
    let header = [MAGIC, serial, status as u32, body.len() as u32].map(u32::to_le_bytes);
    output.write_all(&[header.as_flattened(), body].concat())?;
    output.flush()
}

#[derive(Default)]
struct Agent {
    caches: HashMap<u32, Cache>,
    fingerprint: String,
    engine: Option<Engine>,
}

impl Agent {
    fn answer(&mut self, request: Request, bytes: &[u8], loader: impl Fn() -> Loader) -> Result<Vec<u8>> {
        let started = Instant::now();
        let timed = |body: &[u8]| [&started.elapsed().as_secs_f64().to_le_bytes(), body].concat();
        let Some(engine) = &mut self.engine else {
            let Request::Load { fingerprint, plan, binaries, embedding, tables } = request else {
                return Err(error!(Usage, "no model is loaded"));
            };
            for file in binaries.iter().map(|binary| &binary.file).chain(&embedding).chain([&tables]) {
                check_local(file)?;
            }
            let mut engine = Engine::new(Description { plan: *plan, binaries, embedding, tables }, loader())?;
            engine.load()?;
            (self.engine, self.fingerprint) = (Some(engine), fingerprint);
            return Ok(timed(&[]));
        };
        match request {
            Request::Load { .. } => return Err(error!(Usage, "a model is loaded already")),
            Request::Open { cache, adapter } => {
                ensure!(
                    self.caches.len() < MAX_CACHES,
                    Usage,
                    "{MAX_CACHES} sessions are open already. Close one"
                );
                let adapter = adapter
                    .map(|file| check_local(&file).and_then(|()| Adapter::open(&file, &self.fingerprint)));
                self.caches.insert(cache, engine.open_cache(adapter.transpose()?.as_ref())?);
            }
            Request::Step { cache, mut step } => {
                let logits = step.rows.len().saturating_mul(4 * engine.plan().vocabulary as usize);
                ensure!(step.pick.is_some() || logits < MAX_BODY, Usage, "too many logits are wanted");
                if let Some(pick) = step.pick.as_mut().filter(|_| !bytes.is_empty()) {
                    pick.allowed = Some(bytes.to_vec());
                }
                let cache = find(&mut self.caches, cache)?;
                let result = engine.run(cache, &step)?;
                let resumable = cache.resumable_from(step.view.length + step.tokens.len()) as u32;
                let tokens = [resumable].into_iter().chain(result.picks.iter().map(|picked| picked.token));
                let words =
                    tokens.chain(result.logits.iter().flat_map(|row| row.to_floats()).map(f32::to_bits));
                return Ok(timed(&words.flat_map(u32::to_le_bytes).collect::<Vec<_>>()));
            }
            Request::Read { cache, lane, length } => {
                return find(&mut self.caches, cache)?.read(lane, length);
            }
            Request::Reset { cache, view } => engine.reset(find(&mut self.caches, cache)?, &view)?,
            Request::Resumable { cache, length } => {
                return Ok((find(&mut self.caches, cache)?.resumable(length) as u64).to_le_bytes().into());
            }
            Request::Write { cache, lane, length } => {
                find(&mut self.caches, cache)?.write(lane, length, bytes)?
            }
            Request::Encode {} => {
                let rows = engine.encode_tile(floats(bytes).collect())?.rows;
                return Ok(timed(&rows.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()));
            }
            Request::Close { cache } => drop(self.caches.remove(&cache)),
        }
        Ok(Vec::new())
    }
}

fn find(caches: &mut HashMap<u32, Cache>, number: u32) -> Result<&mut Cache> {
    caches.get_mut(&number).ok_or_else(|| error!(Usage, "cache {number} isn't open"))
}

fn check_local(file: &Path) -> Result<()> {
    let inside = file.components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(inside, Usage, "a file lies outside the agent's working folder");
    Ok(())
}
