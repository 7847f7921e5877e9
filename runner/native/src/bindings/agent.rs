//! The adb agent: the runtime's requests, over stdin and stdout.

use std::io;

use serde_json::{Value, json};

use super::frames::{self, Exchange, Frame};
use super::requests::{Event, RUNTIME, Request, Runtime};
use crate::{Result, error, os};

pub fn serve() -> io::Result<()> {
    frames::serve(io::stdin(), os::take_stdout()?, |frame, exchange| answer(&RUNTIME, frame, exchange))
}

pub fn answer(runtime: &Runtime, frame: &Frame, exchange: Exchange) -> Result<Value> {
    runtime.answer(Request::parse(&frame.json)?, &|event| match event {
        Event::Piece(piece) => exchange(json!({"piece": piece}), &[]),
        Event::Progress(progress) => exchange(json!({"progress": progress}), &[]),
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
