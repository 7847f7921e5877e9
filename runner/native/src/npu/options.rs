//! The load options that concern the NPU.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::{Result, ensure};

/// QNN's modes but "default". The plugin ends the process if it is told that one or an unknown one.
const POWER_MODES: [&str; 9] = [
    "burst",
    "sustained_high_performance",
    "high_performance",
    "balanced",
    "low_balanced",
    "high_power_saver",
    "power_saver",
    "low_power_saver",
    "extreme_power_saver",
];

/// `LoadOptions` describes most of them.
#[derive(Clone)]
pub struct Options {
    pub library_folder: Option<PathBuf>,
    pub skel_folder: Option<PathBuf>,
    pub power: String,
    pub provider_options: BTreeMap<String, String>,
    /// Lets QNN say its version and its count of memory. That slows every call.
    pub verbose: bool,
}

impl Options {
    pub fn check(&self) -> Result<()> {
        let (power, modes) = (&self.power, POWER_MODES.join(", "));
        ensure!(POWER_MODES.contains(&&**power), Usage, "power can't be {power:?}. Choose from {modes}.");
        let sets_mode = self.provider_options.contains_key("htp_performance_mode");
        ensure!(
            !sets_mode,
            Usage,
            "htp_performance_mode is lowered between replies. Give the mode as power."
        );
        Ok(())
    }
}
