//! What the tests ask beside the runtime's requests: they script the back end, and call single functions.

use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};

use qnn_llama::bindings::frames::Frame;
use qnn_llama::bindings::requests::caught;
use qnn_llama::engines::backend::Loader;
use qnn_llama::files::image_format::ImageFormat;
use qnn_llama::files::state::Message;
use qnn_llama::images::Pixels;
use qnn_llama::text::chat::Chat;
use qnn_llama::text::tokenizer::{Extras, Tokenizer};
use qnn_llama::text::tool_calls::{parameters_of, split_calls};
use qnn_llama::{Result, error, npu};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::hash::{self, Counts, Script};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[rustfmt::skip]
enum Probe {
    /// For the next load. With none, that uses the real back end.
    Script { script: Option<Script> },
    Counts {},
    Resume {},
    Tokenizer { file: PathBuf, chat: Box<Chat> },
    Encode { text: String, special: bool },
    Decode { ids: Vec<u32> },
    EncodeChat {
        messages: Vec<Message>, generation_prompt: bool, tools: Vec<Value>, template_args: Map<String, Value>,
        continues: bool,
    },
    SplitCalls { text: String, tools: Vec<Value> },
    /// The data is bytes [height, width, channels]. Gives the grid, and the encoder's input for each tile.
    CutImage { format: ImageFormat, shape: [usize; 3] },
}

#[derive(Default)]
struct Probed {
    script: Option<Script>,
    counts: Arc<Counts>,
    tokenizer: Option<Tokenizer>,
}

static PROBED: LazyLock<Mutex<Probed>> = LazyLock::new(Mutex::default);

pub fn loader(options: npu::Options) -> Loader {
    let probed = PROBED.lock().unwrap();
    match probed.script.clone() {
        Some(script) => hash::loader(script, probed.counts.clone()),
        None => npu::loader(options),
    }
}

/// None unless the request is {"probe": ...}.
pub fn answer(frame: &Frame) -> Option<Result<Value>> {
    let json = frame.json.strip_prefix(br#"{"probe":"#)?.strip_suffix(b"}")?;
    Some(caught(|| carry_out(serde_json::from_slice(json).expect("a probe"), &frame.data)))
}

fn carry_out(probe: Probe, data: &[u8]) -> Result<Value> {
    let probed = &mut *PROBED.lock().unwrap();
    let tokenizer = || probed.tokenizer.as_ref().expect("a tokenizer");
    Ok(match probe {
        Probe::Script { script } => {
            (probed.script, probed.counts) = (script, Arc::default());
            Value::Null
        }
        Probe::Counts {} => json!({
            "loads": probed.counts.loads.load(Relaxed),
            "runs": probed.counts.runs.load(Relaxed),
            "live_shared_buffers": probed.counts.live_shared_buffers.load(Relaxed),
            "unshared_regions": probed.counts.unshared_regions.load(Relaxed),
        }),
        Probe::Resume {} => json!(probed.counts.resumed.set(()).is_ok()),
        Probe::Tokenizer { file, chat } => {
            let read = Tokenizer::new(&std::fs::read(file).expect("a file"), &chat);
            probed.tokenizer = Some(read.map_err(|cause| error!(Pack, "{cause}"))?);
            Value::Null
        }
        Probe::Encode { text, special } => json!(tokenizer().encode(&text, special)?),
        Probe::Decode { ids } => json!(tokenizer().decode(&ids, &Default::default())?),
        Probe::EncodeChat { messages, generation_prompt, tools, template_args, continues } => {
            let extras = Extras {
                tools: &tools,
                template_args: Some(&template_args),
                continue_final_message: continues,
                date: None,
            };
            json!(tokenizer().encode_chat(&messages, generation_prompt, extras)?)
        }
        Probe::SplitCalls { text, tools } => {
            json!(split_calls(&text, &parameters_of(&tools), &tokenizer().chat.conventions.calls)?)
        }
        Probe::CutImage { format, shape: [height, width, channels] } => {
            let row = |y| Ok(data.chunks(width * channels).nth(y).expect("a row"));
            let cut = format.cut(Pixels::new((width, height), channels, row)?)?;
            json!([cut.grid, Vec::from_iter(cut.tiles.iter().map(|tile| format.patch_rows(tile)))])
        }
    })
}
