//! The ways into the runtime from outside Rust: C, the Kotlin library's JNI, and the adb agent.

pub mod agent;
#[cfg(feature = "sessions")]
pub mod c;
#[cfg(feature = "sessions")]
mod jni;
