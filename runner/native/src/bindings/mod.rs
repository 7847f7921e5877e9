//! The ways into the runtime from outside Rust. C, the Kotlin library's JNI and the adb agent are thin bindings over
//! the one set of requests in requests.rs.

pub mod frames;

#[cfg(feature = "sessions")]
pub mod agent;
#[cfg(feature = "sessions")]
mod c;
#[cfg(feature = "sessions")]
mod handles;
#[cfg(feature = "sessions")]
mod jni;
#[cfg(feature = "sessions")]
mod packs;
#[cfg(feature = "sessions")]
pub mod requests;
#[cfg(feature = "sessions")]
mod self_test;
