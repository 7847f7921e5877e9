//! The runtime with a stand-in for the NPU, for tests and benchmarks.
//!
//!     stand-in agent SCRIPT    the adb agent
//!     stand-in drive           sessions, driven by lines of JSON from the conformance suite
//!     stand-in bench PACK ...  the runtime's own time and memory

mod bench;
mod drive;
mod hash;

use std::error::Error;
use std::io::{stdin, stdout};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["agent", script] => {
            let script: hash::Script = serde_json::from_str(script)?;
            Ok(qnn_llama::bindings::agent::serve(stdin(), stdout(), || {
                hash::loader(script.clone(), Default::default())
            })?)
        }
        ["drive"] => drive::serve(),
        ["bench", pack, text, options] => bench::run(pack.as_ref(), &std::fs::read_to_string(text)?, options),
        _ => Err("Give agent SCRIPT, drive, or bench PACK TEXT OPTIONS.".into()),
    }
}
