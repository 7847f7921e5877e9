//! A conversation and its cache. Whatever has happened, the next token is that of a fresh prefill.
//!
//! Mirrors runner/session/session.py.

mod album;
mod draft_model;
mod drafts;
mod generator;
mod grammar;
mod guide;
mod logprobs;
mod model;
mod network;
mod options;
mod reply;
mod replying;
mod scoring;
mod sliding;
mod stats;
mod stepper;
mod transcript;
mod turn;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use album::Album;
use draft_model::DraftModel;
use drafts::Drafter;
pub use logprobs::{Logprob, TokenLogprob};
use model::Loaded;
pub use model::{KvUpdater, LoadOptions, Model, ModelInfo};
pub use options::{Options, parse_options};
pub use reply::{FinishReason, Piece, Prompt, Reply};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sliding::{slide_tokens, user_turns};
pub use stats::{Calls, Phase, Stats};
use stepper::{Stepper, common_prefix};

use crate::files::adapter::Adapter;
use crate::files::saved::{self, Owner, SavedSession};
use crate::images::Picture;
use crate::text::messages::{Message, checked_messages, has_role, message, text_of};
use crate::text::tokenizer::{Extras, check_template_args};
use crate::{Result, ensure, error};

const SYSTEM_SESSION: &str = "system.session";

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Overflow {
    #[default]
    Error,
    /// Drop the oldest turns.
    Slide,
}

/// The arguments of Python's `Model.session`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SessionOptions {
    /// By default the pack's own, if it has one.
    pub system: Option<String>,
    pub overflow: Overflow,
    /// The name of a file in the pack's adapters/.
    pub adapter: Option<String>,
    pub template_args: Map<String, Value>,
    /// Prefill on the decode graph alone.
    pub token_by_token: bool,
}

/// Ends the reply that a session is generating, keeping what it has said. Any thread may use it.
#[derive(Clone, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// A call that fails leaves it as it was. It keeps its model loaded.
pub struct Session {
    messages: Vec<Message>,
    /// The system messages at the start of the conversation, or else the latest that there were.
    system: Vec<Message>,
    /// The stepper may hold more after an undo, or fewer after a failure. The next call mends that.
    ids: Vec<u32>,
    dropped: usize,
    album: Album,
    stepper: Stepper,
    drafter: Drafter,
    draft_model: Option<DraftModel>,
    canceller: Canceller,
    options: SessionOptions,
    owner: Owner,
    model: Arc<Loaded>,
}

impl Model {
    pub fn session(&self, options: SessionOptions) -> Result<Session> {
        check_template_args(&options.template_args)?;
        let (model, pack) = (&self.0, &self.0.pack);
        let fingerprint = &pack.manifest.fingerprint;
        let adapter =
            options.adapter.as_ref().map(|name| Adapter::open(&pack.adapter_file(name)?, fingerprint));
        let adapter = adapter.transpose()?;
        let checksum = adapter.as_ref().map_or(String::new(), |adapter| format!("+{}", adapter.sha256()));
        let owner = Owner {
            model: format!("{fingerprint}{checksum}"),
            adapter: options.adapter.clone().unwrap_or_default(),
        };
        let cache = model.network.engine().open_cache(adapter.as_ref())?;
        let system = options.system.as_ref().or(pack.manifest.system.as_ref());
        let system: Vec<_> = system.iter().map(|text| message("system", text)).collect();
        let draft_model = model.draft.clone().map(|(network, cost)| {
            let cache = network.engine().open_cache(None)?;
            Ok(DraftModel { stepper: Stepper::new(network, cache, false), cost })
        });
        let mut session = Session {
            messages: system.clone(),
            system,
            ids: Vec::new(),
            dropped: 0,
            album: Album::new(model.network.plan.images.clone()),
            stepper: Stepper::new(model.network.clone(), cache, options.token_by_token),
            drafter: Drafter::new(model.tokenizer.chat.stop_ids.clone(), model.continuations.clone()),
            draft_model: draft_model.transpose()?,
            canceller: Canceller::default(),
            model: model.clone(),
            options,
            owner,
        };
        if adapter.is_none() && pack.manifest.system.is_some() {
            // With another system prompt, the start of the template is still of use.
            session.stepper.restore(&SavedSession::open(
                &pack.file(SYSTEM_SESSION)?,
                &session.owner,
                &model.network.plan,
            )?)?;
        }
        Ok(session)
    }
}

impl Session {
    /// The ids in the cache.
    pub fn tokens(&self) -> &[u32] {
        &self.ids
    }

    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// How many tokens sliding has dropped so far.
    pub fn dropped_tokens(&self) -> usize {
        self.dropped
    }

    /// The three above, as one JSON object.
    pub fn state(&self) -> Value {
        json!({"messages": self.messages, "tokens": self.ids, "dropped_tokens": self.dropped})
    }

    pub fn model(&self) -> Model {
        Model(self.model.clone())
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Cuts an image into the encoder's tiles. Returns the id by which the next reply's options or messages name
    /// it. The session keeps it for as long as its conversation has it, and encodes it once.
    pub fn add_image(&mut self, picture: Picture) -> Result<String> {
        self.album.add(picture)
    }

    /// Appends ids to the cache. Returns the logits after the last.
    pub fn feed(&mut self, new: &[u32]) -> Result<Vec<f32>> {
        self.model.check_ids(new)?;
        self.album.check_none_in(new)?;
        let photos = self.album.of(&self.messages)?;
        self.stepper.show(&photos);
        let (whole, capacity) = ([&self.ids, new].concat(), self.stepper.capacity);
        let slides = whole.len() > capacity && self.options.overflow == Overflow::Slide && photos.is_empty();
        let kept = if slides { slide_tokens(&whole, capacity, new.len()) } else { whole.clone() };
        ensure!(
            kept.len() <= capacity,
            ContextOverflow,
            "{} tokens after {} make {}, and the context holds {capacity}. Feed fewer, or export a larger --context.",
            new.len(),
            kept.len() - new.len(),
            kept.len()
        );
        let result = self.stepper.prefill(&kept, true, None, &|| false)?;
        self.dropped += whole.len() - kept.len();
        self.ids = kept;
        Ok(self.stepper.all_logits(&result.expect("no cancelling"), 0))
    }

    /// Takes back the user's last message and all after it. Returns that message, to edit or ask again.
    pub fn undo(&mut self) -> Result<String> {
        let asked = user_turns(&self.messages);
        let &last = asked.last().ok_or_else(|| error!(Usage, "There is no turn to undo."))?;
        let extras = Extras { template_args: Some(&self.options.template_args), ..Extras::default() };
        let ids = match asked.len() {
            1 => Vec::new(),
            _ => {
                let kept = &self.messages[..last];
                self.album
                    .expand(self.model.tokenizer.encode_chat(kept, false, extras)?, &self.album.of(kept)?)?
            }
        };
        self.ids.truncate(common_prefix(&ids, &self.ids));
        Ok(text_of(&self.messages.split_off(last)[0]).into_owned())
    }

    /// Forgets everything but the system prompt.
    pub fn reset(&mut self) {
        (self.messages, self.ids) = (self.system.clone(), Vec::new());
    }

    /// Replaces the conversation. The next reply prefills what the cache lacks of it.
    pub fn set_messages(&mut self, messages: Vec<Message>) -> Result<()> {
        let messages = if messages.is_empty() { messages } else { checked_messages(messages)? };
        self.album.of(&messages)?;
        self.messages = messages;
        (self.ids, self.system) = (Vec::new(), leading_system(&self.messages).unwrap_or_default());
        Ok(())
    }

    /// Takes over the messages and images of another session of this model, such as one with another adapter.
    pub fn copy_conversation(&mut self, other: &Self) -> Result<()> {
        ensure!(Arc::ptr_eq(&self.model, &other.model), Usage, "The sessions are of two models. Use one.");
        self.album = other.album.clone();
        self.set_messages(other.messages.clone())
    }

    /// Writes the conversation and its cache to a file, which Python's sessions can restore too.
    pub fn save(&mut self, path: &Path) -> Result<()> {
        saved::check_writable(path)?;
        self.stepper.show(&self.album.of(&self.messages)?);
        self.stepper.forget_scattered();
        self.stepper.prefill(&self.ids, false, None, &|| false)?;
        self.stepper.save(path, &self.owner, &self.messages)
    }

    /// Becomes a saved session, with no prefill.
    pub fn restore(&mut self, path: &Path) -> Result<()> {
        let saved = SavedSession::open(path, &self.owner, &self.model.network.plan)?;
        let (name, length, capacity) = (path.display(), saved.ids.len(), self.stepper.capacity);
        ensure!(
            length <= capacity,
            ContextOverflow,
            "{name} has {length} tokens, and the context holds {capacity}. Load a larger one."
        );
        self.album.add_saved(saved.images());
        self.stepper.show(&self.album.of(&saved.messages)?);
        self.stepper.restore(&saved)?;
        self.system = leading_system(&saved.messages).unwrap_or_default();
        (self.ids, self.messages) = (saved.ids, saved.messages);
        Ok(())
    }

    /// After a panic, when the cache may be half written. The next call prefills it again.
    pub fn distrust_cache(&mut self) {
        self.stepper.truncate(0);
    }
}

fn leading_system(messages: &[Message]) -> Option<Vec<Message>> {
    let is_system = |message: &&Message| has_role(message, "system") || has_role(message, "developer");
    Some(messages.iter().take_while(is_system).cloned().collect::<Vec<_>>()).filter(|found| !found.is_empty())
}
