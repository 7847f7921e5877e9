//! The runtime with a stand-in for the NPU, for tests and benchmarks.
//!
//!     stand-in agent           the adb agent, which also answers the tests' probes
//!     stand-in bench PACK ...  the runtime's own time and memory

mod bench;
mod hash;
mod probe;

use std::error::Error;
use std::io::stdin;

use qnn_llama::bindings::requests::Runtime;
use qnn_llama::bindings::{agent, frames};
use qnn_llama::files::chips::Machine;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["agent"] => {
            let runtime = Runtime::new(|| Machine { emulated: true, ..Machine::default() }, probe::loader);
            Ok(frames::serve(stdin(), qnn_llama::os::take_stdout()?, |frame, exchange| {
                probe::answer(frame).unwrap_or_else(|| agent::answer(&runtime, frame, exchange))
            })?)
        }
        ["bench", pack, text, options] => bench::run(pack.as_ref(), &std::fs::read_to_string(text)?, options),
        _ => Err("Give agent, or bench PACK TEXT OPTIONS.".into()),
    }
}
