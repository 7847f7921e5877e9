//! What QNN's errors have meant, and what to do. runner/remote/qnn_errors.py reads the same table.

use serde::Deserialize;

use crate::{Error, error};

/// All that ONNX Runtime says when the plugin's set-up fails.
const NO_FALLBACK_MARK: &str = "assigned to the default CPU EP";

#[derive(Deserialize)]
struct Known {
    number: u32,
    name: String,
    advice: String,
}

/// With the `lines` that QNN and the plugin logged, and the advice for their error, or else `remedy`.
pub fn explained(what: &str, cause: &Error, mut lines: Vec<String>, hexagon: u32, remedy: &str) -> Error {
    lines.retain(|line| !line.contains(NO_FALLBACK_MARK) && !line.contains(&cause.message));
    if lines.is_empty() || !cause.message.contains(NO_FALLBACK_MARK) {
        lines.push(cause.message.clone());
    }
    let log = lines.join("\n  ");
    error!(Engine, "{what}:\n  {log}\n{}", advice(&log, hexagon).as_deref().unwrap_or(remedy))
}

/// For the earliest known error in a log, as later ones tend to follow from it. QNN's own lines give a number after
/// a word such as "err", and the plugin's give a name.
fn advice(log: &str, hexagon: u32) -> Option<String> {
    let table: Vec<Known> = serde_json::from_str(include_str!("errors.json")).expect("a valid table");
    let words = log.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let words = Vec::from_iter(words.filter(|word| !word.is_empty()));
    let known = words.windows(2).find_map(|pair| {
        let follows_error =
            ["err", "error", "code", "symbols", "instance"].contains(&&*pair[0].to_lowercase());
        let number = pair[1].strip_prefix("0x").map_or(pair[1].parse(), |hex| u32::from_str_radix(hex, 16));
        table.iter().find(|known| known.name == pair[1] || (follows_error && number == Ok(known.number)))
    })?;
    let advice = known.advice.replace("{skel}", &format!("libQnnHtpV{hexagon}Skel.so"));
    Some(format!("QNN error {}: {advice}", known.number))
}

#[cfg(test)]
mod tests {
    use super::advice;

    #[test]
    fn errors_are_known_by_number_or_name() {
        let said = |log| advice(log, 73).unwrap_or_default();
        assert!(said("<E> Failed to create context from binary with err 0x138d").contains("another chip"));
        assert!(
            said("Failed to create device. Error: QNN_DEVICE_ERROR_INVALID_CONFIG: x").contains("V73Skel")
        );
        assert_eq!(said("read 1002 bytes of 5000, error 7"), "");
    }
}
