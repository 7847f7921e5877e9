//! A loaded model, its conversations, and the loop that generates a reply. Mirrors runner/session/.

mod conversation;
mod model;
mod priority;
mod reply;
mod reply_text;
mod turn;

use std::path::Path;
use std::sync::Arc;

use conversation::{Conversation, slide_tokens};
use model::Loaded;
pub use model::{LoadOptions, Model, ModelInfo, Progress};
pub use priority::Priority;
pub use reply::{Canceller, FinishReason, Piece, Prompt, Reply};
use serde::Deserialize;
use serde_json::{Map, Value};
use turn::{Context, Speculation, Turn, overflow};

use crate::engines::sequence::{CachedSequence, common_prefix};
use crate::engines::stats::Stats;
use crate::files::saved::{self, LazyTensor, Owner, SavedImage, SavedSession, Snapshot};
pub use crate::files::state::State;
use crate::files::tensors::TensorFile;
use crate::images::Pixels;
use crate::images::store::ImageStore;
use crate::sampling::logprobs::Logprob;
use crate::sampling::options::Options;
use crate::speculation::draft_model::DraftModel;
use crate::speculation::drafts::Drafter;
use crate::text::messages::{
    Message, check_length, checked_messages, has_role, message, text_of, user_message,
};
use crate::text::tokenizer::{Extras, check_template_args};
use crate::{Result, ensure, error};

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Overflow {
    #[default]
    Error,
    /// The model no longer sees the oldest turns.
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
    /// It shares no system prompt's cache, so that its speed tells nothing of other sessions.
    pub isolated: bool,
    pub priority: Priority,
}

/// A conversation and its cache. Whatever has happened, the next token is that of a fresh prefill.
///
/// A call that fails leaves it as it was. It keeps its model loaded.
pub struct Session {
    state: State,
    /// What `reset` goes back to: the conversation's system messages, or else the latest that there were.
    system: Vec<Message>,
    images: ImageStore,
    sequence: CachedSequence,
    speculation: Speculation,
    canceller: Canceller,
    options: SessionOptions,
    owner: Owner,
    model: Arc<Loaded>,
}

impl Model {
    pub fn session(&self, options: SessionOptions) -> Result<Session> {
        self.0.check_generates().and(check_template_args(&options.template_args))?;
        let (model, manifest, adapter) =
            (&self.0, &self.0.pack.manifest, self.0.adapter(options.adapter.as_deref())?);
        let checksum = adapter.as_ref().map_or(String::new(), |adapter| format!("+{}", adapter.sha256()));
        let owner = Owner {
            model: format!("{}{checksum}", manifest.fingerprint),
            adapter: options.adapter.clone().unwrap_or_default(),
        };
        let system = options.system.as_ref().or(manifest.system.as_ref());
        check_length(system.map_or(0, String::len))?;
        let system = Vec::from_iter(system.map(|text| message("system", text)));
        let mut sequence = CachedSequence::new(&model.engine, adapter.as_ref())?;
        sequence.is_isolated = options.isolated || options.token_by_token;
        if options.token_by_token {
            sequence.most_rows = 1;
        }
        // With another system prompt, the template's start is still of use.
        if let Some(saved) = model.prefilled.as_ref().filter(|_| adapter.is_none()) {
            sequence.write(&saved.state.tokens, |name| saved.entries(&model.engine.plan, name))?;
        }
        let draft_model = model.draft.as_ref().map(|(engine, cost)| {
            let mut sequence = CachedSequence::new(engine, None)?;
            sequence.is_draft = true;
            Ok(DraftModel { sequence, cost: *cost })
        });
        let stop_ids = model.tokenizer.chat.stop_ids.clone();
        let drafter = Drafter::new(stop_ids, model.continuations.clone(), &model.engine.plan);
        Ok(Session {
            state: State { messages: system.clone(), ..State::default() },
            system,
            images: ImageStore::new(model.engine.plan.images.clone()),
            sequence,
            speculation: Speculation { drafter, draft_model: draft_model.transpose()? },
            canceller: Canceller::default(),
            options,
            owner,
            model: model.clone(),
        })
    }
}

impl Session {
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Replaces the conversation. The next reply prefills what the cache lacks of it.
    pub fn set_messages(&mut self, messages: Vec<Message>) -> Result<()> {
        let messages = if messages.is_empty() { messages } else { checked_messages(messages)? };
        self.set_state(State { tokens: Vec::new(), ..self.state.with_messages(messages) })
    }

    /// Takes up another session's state, once its images have been added. The next call prefills its tokens.
    pub fn set_state(&mut self, state: State) -> Result<()> {
        self.images.of(&state.messages)?;
        if !state.tokens.is_empty() {
            self.model.check_ids(&state.tokens)?;
        }
        self.check_fits(&state)?;
        (self.system, self.state) = (state.system(), state);
        Ok(())
    }

    /// Sets one of the session's `template_args`, or clears it.
    pub fn set_template_arg(&mut self, name: &str, value: Option<Value>) -> Result<&Map<String, Value>> {
        let mut arguments = self.options.template_args.clone();
        arguments.shift_remove(name);
        arguments.extend(value.map(|value| (name.into(), value)));
        check_template_args(&arguments)?;
        self.options.template_args = arguments;
        Ok(&self.options.template_args)
    }

    pub fn model(&self) -> Model {
        Model(self.model.clone())
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Cuts an image into the encoder's tiles. Returns the id by which the next reply's options or messages name
    /// it. The session keeps it for as long as its conversation has it, and encodes it once.
    pub fn add_image(&mut self, image: Pixels) -> Result<String> {
        self.images.add(image)
    }

    /// Generates a reply, and hands each piece of it to `on_piece` as it comes.
    pub fn generate(
        &mut self,
        prompt: Prompt,
        given: &Options,
        on_piece: &mut dyn FnMut(&Piece),
    ) -> Result<Reply> {
        self.canceller.start();
        let (model, priority) = (&*self.model, self.options.priority);
        let _running = (priority == Priority::Foreground).then(|| model.foreground.enter());
        let options = self.resolved(given)?;
        let (messages, ids) = self.prompted(prompt, &options)?;
        if let Some(messages) = &messages {
            self.images.of(messages)?;
            self.images.keep_only(&self.state.messages, messages);
        }
        let conversation = messages.map(|messages| {
            let state = model.dated(self.state.with_messages(messages), self.options.adapter.as_deref());
            Conversation::new(&model.tokenizer, &self.images, state, extras(&options), true)
        });
        let context = Context {
            model,
            sequence: &mut self.sequence,
            speculation: Some(&mut self.speculation),
            slides: self.options.overflow == Overflow::Slide,
            priority,
            canceller: &self.canceller,
        };
        let turn = Turn::new(context, conversation.transpose()?, ids, &options)?;
        let (reply, state) = turn.run(&self.state, on_piece)?;
        self.system =
            Some(state.system()).filter(|own| !own.is_empty()).unwrap_or_else(|| self.system.clone());
        self.state = state;
        Ok(reply)
    }

    /// Of the prompt that `generate` would read, before any sliding. The session stays as it is.
    pub fn count_tokens(&self, prompt: Prompt, given: &Options) -> Result<usize> {
        let (model, options) = (&*self.model, self.resolved(given)?);
        let (messages, ids) = self.prompted(prompt, &options)?;
        let Some(messages) = messages else { return Ok(ids.len()) };
        let state = model.dated(self.state.with_messages(messages), self.options.adapter.as_deref());
        Ok(Conversation::new(&model.tokenizer, &self.images, state, extras(&options), true)?.ids.len())
    }

    /// With the model's and the session's own settings.
    fn resolved(&self, given: &Options) -> Result<Options> {
        let (model, defaults) = (&*self.model, &self.model.tokenizer.chat.generation);
        let mut options = given.resolved(defaults)?;
        let mut biased = given.logit_bias.keys().filter(|id| !defaults.logit_bias.contains_key(id));
        biased.try_for_each(|&id| model.check_ids(&[id]))?;
        options.template_args =
            self.options.template_args.clone().into_iter().chain(options.template_args).collect();
        Ok(options)
    }

    /// The whole conversation that a reply follows, or else plain ids.
    fn prompted(&self, prompt: Prompt, options: &Options) -> Result<(Option<Vec<Message>>, Vec<u32>)> {
        let model = &*self.model;
        ensure!(
            options.images.is_empty() || matches!(prompt, Prompt::Message(_)),
            Usage,
            r#"images is for one message. In a list of messages, give an image as a part: {{"type": "image", "id": ID}}."#
        );
        let (messages, ids) = match prompt {
            Prompt::Message(text) => {
                let new = checked_messages(vec![user_message(&text, &options.images)])?;
                (Some([&self.state.messages[..], &new].concat()), Vec::new())
            }
            Prompt::Messages(messages) => (Some(checked_messages(messages)?), Vec::new()),
            Prompt::Text(text) => {
                (None, check_length(text.len()).and_then(|()| model.tokenizer.encode_prompt(&text))?)
            }
            Prompt::Ids(ids) => (None, ids),
        };
        let Options { tools, continue_final_message: continues, .. } = options;
        if let Some(messages) = &messages {
            let last_is_reply = messages.last().is_some_and(|last| has_role(last, "assistant"));
            ensure!(
                last_is_reply || !continues,
                Usage,
                "Only the assistant's message can be continued. End the list with one."
            );
            if !tools.is_empty() {
                model.tools_agree.clone()?;
            }
        } else {
            let unused = tools.is_empty() && !continues && options.reasoning_budget.is_none();
            ensure!(
                unused,
                Usage,
                "Plain text has no tools, messages or reasoning. Leave those options out, or use chat."
            );
            self.images.check_none_in(&ids)?;
        }
        Ok((messages, ids))
    }

    /// Appends ids to the cache. Returns the logits after the last.
    pub fn feed(&mut self, new: &[u32]) -> Result<Vec<f32>> {
        self.model.check_ids(new).and(self.images.check_none_in(new))?;
        let images = self.images.of(&self.state.window())?;
        self.sequence.set_images(&images);
        let (whole, capacity) = ([&self.state.tokens, new].concat(), self.model.engine.capacity());
        let slides = whole.len() > capacity && self.options.overflow == Overflow::Slide && images.is_empty();
        let kept = if slides { slide_tokens(&whole, capacity, new.len()) } else { whole.clone() };
        let (added, total, before) = (new.len(), kept.len(), kept.len() - new.len());
        ensure!(
            total <= capacity,
            ContextOverflow,
            "{added} tokens after {before} make {total}, and the context holds {capacity}. Feed fewer, or export a \
             larger --context."
        );
        let mut logits = Vec::new();
        self.sequence.prefill(&kept, 1, &|| false, &mut Stats::default(), &mut |_, row| {
            logits = row.to_floats();
            Ok(())
        })?;
        self.state.dropped_tokens += whole.len() - kept.len();
        self.state.tokens = kept;
        Ok(logits)
    }

    /// How likely each of `ids` is, from the second on, with `top` alternatives. They replace the cache.
    pub fn score(&mut self, ids: &[u32], top: usize) -> Result<Vec<Logprob>> {
        Options { logprobs: Some(top), ..Options::default() }.check()?;
        self.model.check_ids(ids).and(self.images.check_none_in(ids))?;
        if ids.len() > self.model.engine.capacity() {
            return Err(overflow(ids.len(), self.model.engine.capacity(), &[]));
        }
        let (mut scores, vocabulary) = (Vec::new(), &self.model.tokenizer.vocabulary);
        self.sequence.prefill(ids, ids.len(), &|| false, &mut Stats::default(), &mut |position, row| {
            scores.extend(ids.get(position + 1).map(|&next| Logprob::new(next, row, top, vocabulary)));
            Ok(())
        })?;
        self.state.tokens = ids.to_vec();
        Ok(scores)
    }

    /// Takes back the user's last message and all after it. Returns that message, to edit or ask again.
    pub fn undo(&mut self) -> Result<String> {
        let turns = self.state.turns();
        let &last = turns.last().ok_or_else(|| error!(Usage, "There is no turn to undo."))?;
        let mut state = self.state.with_messages(self.state.messages[..last].to_vec());
        let extras = Extras { template_args: Some(&self.options.template_args), ..Extras::default() };
        let kept = || Conversation::new(&self.model.tokenizer, &self.images, state.clone(), extras, false);
        let ids = if turns.len() > 1 { kept()?.ids } else { Vec::new() };
        state.tokens.truncate(common_prefix(&ids, &state.tokens));
        Ok(text_of(&std::mem::replace(&mut self.state, state).messages[last]).into_owned())
    }

    /// Forgets everything but the system prompt.
    pub fn reset(&mut self) {
        let dropped_tokens = self.state.dropped_tokens;
        self.state = State { messages: self.system.clone(), dropped_tokens, ..State::default() };
    }

    /// Takes another session's conversation and, if it has the same adapter, its cache.
    pub fn copy_from(&mut self, other: &mut Self) -> Result<()> {
        ensure!(Arc::ptr_eq(&self.model, &other.model), Usage, "The sessions are of two models. Use one.");
        let adapted = self.sequence.adapts_images() || other.sequence.adapts_images();
        ensure!(
            !adapted
                || self.owner.model == other.owner.model
                || other.images.of(&other.state.messages)?.is_empty(),
            Usage,
            "The two adapters see images differently, and a session keeps only what it saw. Give the new session \
             the messages, with their images."
        );
        if !adapted || self.owner.model == other.owner.model {
            self.images.add_from(&other.images);
        }
        if self.owner.model != other.owner.model {
            return self.set_state(State { tokens: Vec::new(), ..other.state.clone() });
        }
        let images = other.images.of(&other.state.window())?;
        other.sequence.set_images(&images);
        let tensors = other.sequence.read(&other.state.tokens)?;
        let entries = |name: &str| tensors.iter().find(|each| each.name == name).expect("a tensor").codes();
        self.sequence.set_images(&images);
        self.sequence.write(&other.state.tokens, |name| Ok(entries(name)))?;
        self.set_state(other.state.clone())
    }

    /// Writes the conversation and its cache to a file, which Python's sessions can restore too.
    pub fn save(&mut self, path: &Path) -> Result<()> {
        saved::check_writable(path)?;
        self.snapshot()?.write(path)
    }

    /// The bytes of such a file.
    pub fn to_bytes(&mut self) -> Result<Vec<u8>> {
        self.snapshot()?.bytes()
    }

    fn snapshot(&mut self) -> Result<Snapshot<'_>> {
        let (engine, mut images) = (&self.model.engine, Vec::<SavedImage>::new());
        self.sequence.set_images(&self.images.of(&self.state.window())?);
        for image in self.images.of(&self.state.messages)? {
            if images.iter().all(|saved| saved.key != image.key) {
                let encode = |tile: &_| self.sequence.encode_tile(tile, &mut Stats::default());
                let rows = image.with_embeddings(encode, <[_]>::to_vec)?;
                images.push(SavedImage { key: image.key.clone(), grid: image.grid.clone(), rows });
            }
        }
        let columns = engine.plan.hidden_size as usize;
        let mut tensors = self.sequence.read(&self.state.tokens)?;
        tensors.extend(images.into_iter().map(|image| LazyTensor::of_image(image, columns)));
        Ok(Snapshot::new(&self.owner, &self.state, tensors))
    }

    /// Becomes a saved session. That takes no prefill, unless the model has been updated since.
    pub fn restore(&mut self, path: &Path) -> Result<()> {
        self.become_saved(SavedSession::open(path, &self.owner, &self.model.engine.plan)?)
    }

    /// The same from a file's bytes, which errors call `name`.
    pub fn restore_bytes(&mut self, bytes: Vec<u8>, name: &str) -> Result<()> {
        let file = TensorFile::in_memory(bytes);
        self.become_saved(SavedSession::new(file, name, &self.owner, &self.model.engine.plan)?)
    }

    fn become_saved(&mut self, saved: SavedSession) -> Result<()> {
        self.check_fits(&saved.state)?;
        if saved.has_cache {
            self.images.add_saved(saved.images()?);
            self.sequence.set_images(&self.images.of(&saved.state.window())?);
            self.sequence.write(&saved.state.tokens, |name| saved.entries(&self.model.engine.plan, name))?;
        }
        self.set_state(saved.state)
    }

    /// Gives its caches' memory back. The conversation stays, and the next call prefills it again.
    pub fn trim(&mut self) {
        self.sequence.free();
        self.speculation.draft_model.iter_mut().for_each(|draft| draft.sequence.free());
    }

    /// After a panic, when the cache may be half written. The next call prefills it again.
    pub fn distrust_cache(&mut self) {
        self.sequence.truncate(0);
    }

    fn check_fits(&self, state: &State) -> Result<()> {
        let (length, capacity) = (state.tokens.len(), self.model.engine.capacity());
        ensure!(
            length <= capacity,
            ContextOverflow,
            "The saved session has {length} tokens, and the context holds {capacity}. Load a larger one."
        );
        Ok(())
    }
}

fn extras(options: &Options) -> Extras<'_> {
    let Options { tools, template_args, continue_final_message, .. } = options;
    Extras {
        tools,
        template_args: Some(template_args),
        continue_final_message: *continue_final_message,
        date: None,
    }
}
