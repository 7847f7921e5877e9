//! Which of a pack's chips a device runs: an NPU that fits it, or else the CPU.

use std::collections::BTreeMap;

use serde_json::json;

use crate::{Result, error};

pub const CPU: &str = "cpu";

/// What the runtime runs on.
#[derive(Clone, Default)]
pub struct Machine {
    /// An x86 machine has only Qualcomm's emulator.
    pub emulated: bool,
    /// The chip's part number, such as SM8650, if it is known. `CPU` asks for the CPU.
    pub soc: Option<String>,
    pub forbids_cpu: bool,
}

impl Machine {
    /// `chips` has each one's part numbers. A device that names no chip gets the first NPU if it `may_guess`.
    pub fn choose<'a>(&self, chips: &[(&'a str, &[String])], may_guess: bool, pack: &str) -> Result<&'a str> {
        let mut npus = chips.iter().filter(|(name, _)| *name != CPU);
        let npu = match self.soc.as_deref().map(str::to_uppercase) {
            Some(soc) => npus.find(|(_, parts)| parts.iter().any(|part| soc.starts_with(part))),
            None => npus.next().filter(|_| may_guess),
        };
        let cpu = chips.iter().find(|(name, _)| *name == CPU);
        if let Some((name, _)) = npu.or(cpu.filter(|_| !self.forbids_cpu)) {
            return Ok(name);
        }
        let socs = Vec::from_iter(chips.iter().map(|(name, _)| *name));
        let (device, remedy) = match &self.soc {
            Some(soc) if soc.eq_ignore_ascii_case(CPU) => ("the CPU was asked for".into(), None),
            Some(soc) if is_qualcomms(soc) => {
                (format!("this device has {soc}"), Some(format!("Export with `--soc {soc}`, and pack that.")))
            }
            Some(soc) => (format!("this device has {soc}, which is no Snapdragon"), None),
            None => ("this device doesn't name its chip".into(), Some("Choose one as soc.".into())),
        };
        let for_cpu = if cpu.is_some() { "Allow the CPU" } else { "Add cpu to the export's --soc" };
        let (names, remedy) = (socs.join(", "), remedy.map_or(String::new(), |remedy| remedy + " "));
        let error = error!(
            Unsupported,
            "{pack} is for {names}, and {device}. {remedy}{for_cpu} to run on any device."
        );
        Err(error.with(json!({"soc": self.soc, "socs": socs})))
    }

    /// For a pack that isn't here yet, and whose chips have these names.
    pub fn choose_by_name(&self, socs: &[String]) -> Result<String> {
        let others: BTreeMap<String, Vec<String>> =
            serde_json::from_str(include_str!("chips.json")).expect("a table of part numbers");
        let known = others.into_iter().map(|(name, others)| [vec![name], others].concat());
        let known = Vec::from_iter(known.chain([vec![CPU.into()]]));
        let parts = socs.iter().map(|soc| {
            let has = |part: &String| soc.trim().to_uppercase().starts_with(&part.to_uppercase());
            known.iter().find(|parts| parts.iter().any(has)).ok_or_else(|| {
                error!(Usage, "{soc:?} is no chip's name. Give those that `qnn-llama show` lists.")
            })
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let chips = Vec::from_iter(parts.iter().map(|parts| (&*parts[0], &parts[..])));
        self.choose(&chips, false, "The pack").map(String::from)
    }
}

/// Qualcomm's part numbers are a few letters and a number: SM8650, QCS6490, X1E80100. Exynos's are s5e9945.
fn is_qualcomms(soc: &str) -> bool {
    let upper = soc.to_uppercase();
    let family = upper.split_once(char::is_numeric).map_or("", |(family, _)| family);
    ["SM", "SC", "SA", "SAR", "SDM", "SG", "SSG", "SW", "SXR", "QCM", "QCS", "QRB", "CQ", "X"]
        .contains(&family)
}
