//! Carries several requests at once over one stream. docs/agent.md describes the frames, and
//! runner/remote/agent.py is their other end.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use serde_json::{Value, json};

use crate::{Error, ErrorKind, Result, error};

const MAGIC: u32 = u32::from_le_bytes(*b"QLAG");
const MAX_BODY: u32 = 1 << 30;
/// The JSON of a frame that ends a request at its next event. That of a response to an event is empty.
const STOP: &[u8] = b"null";
const STACK_BYTES: usize = 4 << 20;

pub struct Frame {
    serial: u32,
    pub json: Vec<u8>,
    pub data: Vec<u8>,
}

/// Sends an event with its data, and waits for the data of the host's response. It fails if the host says stop.
pub type Exchange<'a> = &'a dyn Fn(Value, &[u8]) -> Result<Vec<u8>>;

/// Answers each request on a thread of its own, until the input ends. An error is a broken stream.
pub fn serve(
    mut input: impl Read,
    output: impl Write + Send,
    answer: impl Fn(&Frame, Exchange) -> Result<Value> + Sync,
) -> io::Result<()> {
    let (output, running) = (Mutex::new(output), Mutex::new(HashMap::<u32, Sender<Vec<u8>>>::new()));
    let run = |request: Frame, responses: Receiver<Vec<u8>>| {
        let send = |json: Value, data: &[u8]| write_frame(&mut *lock(&output), request.serial, &json, data);
        let result = answer(&request, &|event, data| {
            let response = send(event, data).ok().and_then(|()| responses.recv().ok());
            response.ok_or_else(|| error!(Usage, "The host ended the request."))
        });
        lock(&running).remove(&request.serial);
        let last = result.map_or_else(|error| error_json(&error), |answer| json!({"answer": answer}));
        let _ = send(last, &[]); // if the host is gone, the input ends too
    };
    thread::scope(|scope| {
        let mut read_all = || {
            while let Some(frame) = read_frame(&mut input)? {
                let mut running = lock(&running);
                if frame.json.is_empty() {
                    running.get(&frame.serial).map(|request| request.send(frame.data));
                } else if frame.json == STOP {
                    running.remove(&frame.serial);
                } else {
                    let (sender, responses) = channel();
                    running.insert(frame.serial, sender);
                    thread::Builder::new()
                        .stack_size(STACK_BYTES)
                        .spawn_scoped(scope, || run(frame, responses))?;
                }
            }
            Ok(())
        };
        let outcome = read_all();
        lock(&running).clear(); // which ends each request at its next event
        outcome
    })
}

/// A failure as the bindings that speak JSON give it.
pub fn error_json(error: &Error) -> Value {
    let kind = match error.kind {
        ErrorKind::Usage | ErrorKind::Busy => "usage",
        ErrorKind::Pack => "pack",
        ErrorKind::Engine => "engine",
        ErrorKind::ContextOverflow => "context_overflow",
        ErrorKind::Internal => "internal",
        ErrorKind::Unsupported => "unsupported",
        ErrorKind::Missing => "missing",
        ErrorKind::Damaged => "damaged",
    };
    let mut described = json!({"kind": kind, "message": error.message});
    error.fields.as_object().into_iter().flatten().for_each(|(name, value)| described[name] = value.clone());
    json!({"error": described})
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn read_frame(input: &mut impl Read) -> io::Result<Option<Frame>> {
    // It grows as the bytes come, so that a false size costs no memory.
    let mut read = |size: u32| {
        let mut bytes = Vec::new();
        input.take(size.into()).read_to_end(&mut bytes).map(|_| bytes)
    };
    let header = read(16)?;
    if header.is_empty() {
        return Ok(None);
    }
    let fields = Vec::from_iter(header.as_chunks().0.iter().map(|&field| u32::from_le_bytes(field)));
    if let [MAGIC, serial, json_size, size @ ..=MAX_BODY] = fields[..]
        && json_size <= size
    {
        let (json, data) = (read(json_size)?, read(size - json_size)?);
        if json.len() + data.len() == size as usize {
            return Ok(Some(Frame { serial, json, data }));
        }
    }
    Err(io::Error::other("the input isn't a whole frame of at most 1 GiB"))
}

fn write_frame(output: &mut impl Write, serial: u32, json: &Value, data: &[u8]) -> io::Result<()> {
    let json = json.to_string();
    let header = [MAGIC, serial, json.len() as u32, (json.len() + data.len()) as u32].map(u32::to_le_bytes);
    output.write_all(&[header.as_flattened(), json.as_bytes(), data].concat())?;
    output.flush()
}
