//! The input is the agent's, once as it is and once as lines, each the JSON of a frame. A request asks for a
//! response if its JSON is true.
#![no_main]

use std::io::sink;

use qnn_llama::bindings::frames::{Exchange, Frame, serve};
use qnn_llama::{Result, error};
use serde_json::Value;

fn frame(line: &[u8]) -> Vec<u8> {
    let header = [line.len() % 2, line.len(), line.len()].map(|field| (field as u32).to_le_bytes());
    [b"QLAG", header.as_flattened(), line].concat()
}

fn answer(request: &Frame, exchange: Exchange) -> Result<Value> {
    let json: Value = serde_json::from_slice(&request.json).map_err(|cause| error!(Usage, "{cause}"))?;
    if json == true {
        exchange(json.clone(), &request.data)?;
    }
    Ok(json)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = serve(input, sink(), answer);
    let frames: Vec<_> = input.split(|&byte| byte == b'\n').take(16).flat_map(frame).collect();
    serve(&frames[..], sink(), answer).expect("whole frames never break the stream");
});
