//! The input is the agent's, once as it is and once as lines: a request's JSON, and after a tab its data.
#![no_main]

use std::io::sink;

use qnn_llama::bindings::agent::serve;
use qnn_llama_fuzz::loader;

fn frame(line: &[u8]) -> Vec<u8> {
    let mut parts = line.splitn(2, |&byte| byte == b'\t');
    let (json, data) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let header = [1, json.len(), json.len() + data.len()].map(|field| (field as u32).to_le_bytes());
    [b"QLAG", header.as_flattened(), json, data].concat()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = serve(input, sink(), loader);
    let frames: Vec<_> = input.split(|&byte| byte == b'\n').flat_map(frame).collect();
    serve(&frames[..], sink(), loader).expect("whole frames never break the stream");
});
