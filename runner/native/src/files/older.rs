//! Reads a saved session of an earlier version as one of today's. No other code knows of those versions.
//!
//! Both lost the turns that slid out, and kept no date. Version 1 stacks the layers' keys, and their values.

use super::description::Plan;
use super::tensors::{Tensor, TensorFile};

pub const VERSIONS: [&str; 2] = ["1", "2"];

/// The metadata's `window`.
pub fn window(file: &TensorFile) -> &str {
    if VERSIONS.contains(&file.metadata("version")) { "{}" } else { file.metadata("window") }
}

/// The tensor of a cache or a state.
pub fn entries<'a>(file: &'a TensorFile, plan: &Plan, name: &str) -> Option<Tensor<'a>> {
    if file.metadata("version") != "1" {
        return file.tensor(name);
    }
    let kind = &plan.caches.iter().find(|cache| cache.name == name)?.kind;
    let layer =
        plan.caches.iter().filter(|cache| cache.kind == *kind).position(|cache| cache.name == name)?;
    let stack = file.tensor(&format!("{kind:?}").to_lowercase())?;
    (layer < *stack.shape.first()?).then(|| stack.row(layer))
}
