//! The adb agent: the runtime's requests, over stdin and stdout.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use serde_json::{Value, json};

use super::frames::{self, Exchange, Frame};
use super::requests::{Event, RUNTIME, Request, Runtime};
use super::transfer;
use crate::{Result, error};

pub fn serve() -> io::Result<()> {
    transfer::clean_up();
    frames::serve(io::stdin(), take_stdout()?, |frame, exchange| answer(&RUNTIME, frame, exchange))
}

pub fn answer(runtime: &Runtime, frame: &Frame, exchange: Exchange) -> Result<Value> {
    runtime.answer(Request::parse(&frame.json)?, &|event| match event {
        Event::Piece(piece) => exchange(json!({"piece": piece}), &[]),
        Event::Output(bytes) => exchange(json!({"output": null}), bytes),
        Event::Input => exchange(json!({"input": null}), &[]),
        // An image comes whole with its request, as a round trip for each row would take seconds.
        Event::Row { row, size } => {
            let bytes = frame.data.chunks_exact(size).nth(row).map(Vec::from);
            bytes
                .ok_or_else(|| error!(Usage, "The image has fewer pixels than its size says. Send them all."))
        }
    })
}

/// Standard output for results alone. Qualcomm's libraries print to it, so from here on they get stderr.
pub fn take_stdout() -> io::Result<File> {
    let results = io::stdout().as_fd().try_clone_to_owned()?;
    // SAFETY: dup2 only changes what descriptor 1 refers to.
    if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(results.into())
}
