//! The back end that runs context binaries on the NPU, or on x86 on Qualcomm's emulator, through ONNX Runtime.

mod advice;
mod library;
mod loading;
mod machine;
mod memory;
mod options;
mod power;
mod running;
mod session;
mod wrapper;

pub use loading::loader;
pub use machine::{own_library_folder, system_name, this_machine};
pub use options::Options;
