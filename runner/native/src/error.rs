//! Every error that a user can cause or meet. Each message names the cause and the remedy.

use std::fmt;

use serde_json::Value;

/// The numbers are those of `qnn_llama_status` in the C header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// An argument, option or input file is wrong.
    Usage = 1,
    /// The folder is no pack that this runtime can read.
    Pack = 2,
    /// The NPU or its libraries failed. The cache's earlier entries are still good.
    Engine = 3,
    /// The input doesn't fit the context. The session is as it was before the call.
    ContextOverflow = 4,
    /// The session is in the middle of another call.
    Busy = 5,
    /// A fault in this library.
    Internal = 6,
    /// This device can run none of the pack's chips.
    Unsupported = 7,
    /// Files of the pack are absent.
    Missing = 8,
    /// Files of the pack have the wrong size or checksum.
    Damaged = 9,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// A JSON object of the paths and counts that the message names, or null.
    pub fields: Value,
}

impl Error {
    pub fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, fields: Value::Null }
    }

    pub fn with(self, fields: Value) -> Self {
        Self { fields, ..self }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// An `Error` of the named kind, with a formatted message.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an `Error` of the named kind unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($kind, $($message)+));
        }
    }};
}
