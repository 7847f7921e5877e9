//! A model as data: its graphs, what each graph input and output holds, and the calls that make a step.
//!
//! A pack has this in pack.json. Nothing here names a model family.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::encoding::Encoding;
use super::image_format::ImageFormat;
use super::pooling::Pooling;

pub struct Description {
    pub plan: Plan,
    /// Those of one chip, each with the path of its file.
    pub binaries: Vec<Binary>,
    /// Consecutive runs of the embedding's rows.
    pub embedding: Vec<PathBuf>,
    pub tables: PathBuf,
    /// On the chip, by the name of a step, of a head, or "tile".
    pub estimated_seconds: BTreeMap<String, f64>,
}

#[derive(Clone, Deserialize)]
pub struct Plan {
    pub vocabulary: u32,
    pub hidden_size: u32,
    /// Of a token's row, if it has more columns than the hidden state.
    pub embedding_size: Option<u32>,
    pub long_positions_after: Option<u32>,
    pub caches: Vec<CacheShape>,
    pub states: Vec<StateShape>,
    pub steps: Vec<Sequence>,
    pub heads: Vec<Sequence>,
    /// None for a model that reads only text.
    pub images: Option<ImageFormat>,
    /// The calls from a tile's pixels to its embeddings.
    pub encoder: Vec<GraphName>,
    /// A width is the most rows that a graph takes. It reads only the cache slots that are in use, and writes its
    /// new entries into the cache itself.
    pub dynamic: bool,
    /// What each further row of a step adds, as a share of a single token's time.
    pub row_cost: f64,
    /// With it there is no cache and no head, and a step takes whole texts.
    pub pooling: Option<Pooling>,
    /// The graphs expect position p in slot p, so every cache policy is smart mask.
    pub fixed_slots: bool,
}

/// A wider graph is a prefill graph, which costs more than drafts win back.
const MAX_DRAFT_WIDTH: u32 = 32;

impl Plan {
    /// The most rows of a tree of drafts. None if it can't verify any, or if a CPU would read a state's rows again.
    pub fn draft_width(&self) -> Option<usize> {
        let head = self.heads.iter().map(|head| head.width).max().filter(|_| self.dynamic);
        let widths = self.steps.iter().map(|step| step.width.min(head.unwrap_or(step.width)));
        let width = widths.filter(|width| (2..=MAX_DRAFT_WIDTH).contains(width)).min()?;
        (self.states.is_empty() || !self.dynamic).then_some(width as usize)
    }

    pub fn embedding_size(&self) -> usize {
        self.embedding_size.unwrap_or(self.hidden_size) as usize
    }

    /// The names of all that stays from one step to the next: the caches, then the states.
    pub fn kept(&self) -> impl Iterator<Item = &str> {
        self.caches.iter().map(|cache| &*cache.name).chain(self.states.iter().map(|state| &*state.name))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum CacheKind {
    Keys,
    Values,
}

/// One layer's keys or values: [heads, 1, size, slots] if `axis` is 3, and [heads, 1, slots, size] if it is 2.
#[derive(Clone, Deserialize)]
pub struct CacheShape {
    pub name: String,
    pub kind: CacheKind,
    pub heads: u32,
    pub size: u32,
    pub axis: u32,
    /// A token attends to itself and the window - 1 before it.
    pub window: Option<u32>,
    /// The most that it needs for that window.
    pub slots: Option<u32>,
}

impl CacheShape {
    /// With fewer than the context's, it is a ring.
    pub fn slots_at(&self, context: usize) -> usize {
        self.slots.map_or(context, |slots| context.min(slots as usize))
    }
}

/// What a layer keeps between steps in a fixed size.
#[derive(Clone, Deserialize)]
pub struct StateShape {
    pub name: String,
    pub shape: [u32; 4],
    pub update: Update,
}

impl StateShape {
    pub fn count(&self) -> usize {
        count(&self.shape)
    }
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Update {
    /// The output becomes the state.
    Replace,
    /// The output has a row on axis 2 for each token, and the state keeps the latest rows.
    Append,
}

fn count(shape: &[u32]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size as usize))
}

/// The graph calls for `width` tokens against `context` cache slots. A head has no context.
#[derive(Clone, Deserialize)]
pub struct Sequence {
    pub name: String,
    pub width: u32,
    pub context: u32,
    pub calls: Vec<GraphName>,
}

#[derive(Clone, Deserialize)]
pub struct GraphName {
    pub stage: String,
    pub graph: String,
}

#[derive(Clone, Deserialize)]
pub struct Stage {
    kind: String,
    start: u32,
    stop: u32,
}

impl Stage {
    pub fn name(&self) -> String {
        format!("{}_{}_{}", self.kind, self.start, self.stop)
    }
}

/// A QNN context binary. For the CPU it has only weights, and its wrapper has the ops.
#[derive(Clone, Deserialize)]
pub struct Binary {
    pub soc: String,
    /// Of that chip: 75 for Hexagon v75.
    #[serde(skip)]
    pub hexagon: u32,
    pub stage: Stage,
    pub file: PathBuf,
    pub shared_weights: bool,
    pub graphs: Vec<Graph>,
    /// Those that start with one of its graphs.
    pub wrappers: Vec<Wrapper>,
}

impl Binary {
    /// The ONNX model that calls these graphs.
    pub fn wrapper<'a>(&self, graphs: impl Iterator<Item = &'a String> + Clone) -> Option<&Path> {
        let found = self.wrappers.iter().find(|wrapper| wrapper.graphs.iter().eq(graphs.clone()));
        found.map(|wrapper| &*wrapper.file)
    }
}

/// An ONNX model that calls one graph, or the graphs of a whole step.
#[derive(Clone, Deserialize)]
pub struct Wrapper {
    pub file: PathBuf,
    graphs: Vec<String>,
}

#[derive(Clone, Deserialize)]
pub struct Graph {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub traffic: Traffic,
}

/// Bytes that one call moves between the NPU and main memory, by the compiler's account.
#[derive(Clone, Deserialize)]
pub struct Traffic {
    pub read_bytes: u64,
    pub write_bytes: u64,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.read_bytes.saturating_add(self.write_bytes)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Hidden,
    Mask,
    Position,
    Cache,
    Adapter,
    Logits,
    /// Some columns of the tokens' rows of the embedding.
    Embedding,
    /// What an earlier graph of the step gave for a cache.
    Entries,
    State,
    /// 1 for a token's row, and 0 for padding.
    Valid,
    Pixels,
}

/// An input or output of a graph.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Port {
    pub name: String,
    pub role: Role,
    /// The name of its position table, cache, state or adapter tensor.
    pub source: Option<String>,
    /// A mask's sliding window.
    pub window: Option<u32>,
    /// Of the ring that a mask is for.
    pub slots: Option<u32>,
    /// The start and stop of the embedding's columns that it takes.
    pub columns: Option<(u32, u32)>,
    /// The token whose logit comes first.
    pub first_id: Option<u32>,
    pub shape: Vec<u32>,
    pub encoding: Encoding,
    /// On the CPU: that of an adapter's file, or of a cache once it is saved.
    pub stored: Option<Encoding>,
}

impl Port {
    pub fn count(&self) -> usize {
        count(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.count().saturating_mul(self.encoding.code_size())
    }
}
