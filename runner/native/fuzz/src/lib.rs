//! What the targets share. Each runs in the folder of a small pack of its own, which it may overwrite.

#[path = "../../examples/stand-in/hash.rs"]
pub mod hash;

use std::path::Path;

use qnn_llama::Result;
use qnn_llama::engines::backend::Loader;
use qnn_llama::files::chips::Machine;
use qnn_llama::files::description::Description;
use qnn_llama::files::pack::Pack;

pub fn loader() -> Loader {
    hash::loader(hash::Script { largest_port: Some(4096), ..Default::default() }, Default::default())
}

pub fn description() -> Result<Description> {
    Pack::open(Path::new("."), &[])?.description(&Machine { emulated: true, ..Machine::default() })
}
