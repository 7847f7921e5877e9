//! One reply: the prefill, then a decode step or a verified tree of drafts for each call, until something ends it.

use serde_json::json;

use super::conversation::{Conversation, slide_tokens};
use super::model::Loaded;
use super::priority::Priority;
use super::reply::{Canceller, FinishReason, Piece, Reply};
use super::reply_text::ReplyText;
use crate::engines::logits::Logits;
use crate::engines::sequence::CachedSequence;
use crate::engines::stats::Stats;
use crate::files::description::Update;
use crate::files::state::{Message, State, has_role, image_keys};
use crate::sampling::calls::Calls;
use crate::sampling::constraint::Constraint;
use crate::sampling::grammar::Grammar;
use crate::sampling::hold::Hold;
use crate::sampling::logprobs::Logprob;
use crate::sampling::options::Options;
use crate::sampling::sampler::Sampler;
use crate::speculation::draft_model::DraftModel;
use crate::speculation::drafts::{Drafter, Predictions, predicted_by};
use crate::text::reasoning::Phase;
use crate::text::tool_calls::split_calls;
use crate::{Error, Result, ensure, error};

type Sampled = (u32, Option<Logprob>);

/// Where a session's drafts come from. Both learn from one turn to the next.
pub struct Speculation {
    pub drafter: Drafter,
    pub draft_model: Option<DraftModel>,
}

/// What a turn borrows of its session.
pub struct Context<'a> {
    pub model: &'a Loaded,
    pub sequence: &'a mut CachedSequence,
    pub speculation: Option<&'a mut Speculation>,
    pub slides: bool,
    pub priority: Priority,
    pub canceller: &'a Canceller,
}

pub struct Turn<'a> {
    context: Context<'a>,
    options: &'a Options,
    conversation: Option<Conversation<'a>>,
    /// The prompt as far as the model sees it, and then `tokens`.
    ids: Vec<u32>,
    tokens: Vec<u32>,
    limit: usize,
    dropped: usize,
    sampler: Sampler<Constraint<'a>>,
    text: ReplyText<'a>,
    stats: Stats,
}

impl<'a> Turn<'a> {
    /// Continues the conversation, or else `ids`.
    pub fn new(
        mut context: Context<'a>,
        conversation: Option<Conversation<'a>>,
        ids: Vec<u32>,
        options: &'a Options,
    ) -> Result<Self> {
        let (model, tokenizer) = (context.model, &*context.model.tokenizer);
        let ids = conversation.as_ref().map_or(ids, |conversation| conversation.ids.clone());
        let phase = conversation.as_ref().map_or(Ok(Phase::Answer), Conversation::first_phase)?;
        // Or any model could escape its constraint by writing the tag.
        let must_answer = (options.is_constrained() || options.must_call())
            && !tokenizer.chat.conventions.reasoning.expected;
        let phase = if phase == Phase::Start && must_answer { Phase::Answer } else { phase };
        // A grammar needs an end token. Without one, a call that isn't required is only checked.
        let schemas = options.callable()?;
        let is_held = !schemas.is_empty() && (!tokenizer.chat.stop_ids.is_empty() || options.must_call());
        let calls =
            is_held.then(|| Calls::new(tokenizer, Box::new(|| model.grammars()), schemas)).transpose()?;
        let mut hold = calls.as_ref().map_or(Ok(None), |calls| calls.hold(options))?;
        if hold.is_none() && options.is_constrained() {
            hold = Some(Hold::new(vec![Grammar::new(model.grammars()?, options)?]));
        }
        let constraint = Constraint::new(tokenizer, hold, calls, options.reasoning_budget, phase);
        let vocabulary = tokenizer.vocabulary.size.min(model.engine.plan.vocabulary as usize);
        let continues = conversation.is_none() || options.continue_final_message;
        // Linear attention rounds a chunk differently from single tokens, so it takes the same calls with no drafts.
        let in_chunks =
            context.sequence.engine.plan.states.iter().any(|state| state.update == Update::Replace);
        let speculates =
            (options.speculate != Some(false) || in_chunks) && context.sequence.draft_width.is_some();
        context.speculation.take_if(|_| !speculates);
        let (load_seconds, timed_on_device) = (model.load_seconds, !model.emulated);
        let mut turn = Self {
            limit: options.max_new_tokens.map_or_else(|| default_limit(model, ids.len()), Ok)?,
            sampler: Sampler::new(options, vocabulary, constraint),
            text: ReplyText::new(tokenizer, options, phase, if continues { &ids } else { &[] }),
            stats: Stats { load_seconds, timed_on_device, ..Stats::default() },
            tokens: Vec::new(),
            dropped: 0,
            context,
            options,
            conversation,
            ids,
        };
        if !turn.make_room()? {
            let window =
                turn.conversation.map(|conversation| conversation.state.window()).unwrap_or_default();
            return Err(overflow(turn.ids.len(), model.engine.capacity(), &window));
        }
        turn.stats.prompt_tokens = turn.ids.len();
        model.check_ids(&turn.ids).map(|()| turn)
    }

    /// Returns the reply, and what becomes of the session's state.
    pub fn run(mut self, before: &State, on_piece: &mut dyn FnMut(&Piece)) -> Result<(Reply, State)> {
        let chat = &self.context.model.tokenizer.chat;
        let (mut logprobs, mut end_logprob, mut sent) = (Vec::new(), None, 0);
        let mut show = |(reasoning, text): (String, String), logprobs: &[Logprob], is_last: bool| {
            if reasoning.len() + text.len() > 0 || (is_last && sent < logprobs.len()) {
                on_piece(&Piece { text, reasoning, logprobs: logprobs[sent..].to_vec() });
                sent = logprobs.len();
            }
        };
        // `fed` counts the ids that the model has read.
        let (reason, fed) = 'calls: loop {
            let mut sampled = self.next_tokens()?.into_iter().peekable();
            if sampled.peek().is_none() {
                break (FinishReason::Cancelled, self.context.sequence.ids.len());
            }
            while let Some((token, logprob)) = sampled.next() {
                let fed = self.ids.len();
                if chat.stop_ids.contains(&token) {
                    end_logprob = logprob;
                    break 'calls (FinishReason::Stop, fed);
                }
                self.ids.push(token);
                self.tokens.push(token);
                self.stats.generated_tokens += 1;
                logprobs.extend(logprob);
                show(self.text.push(token)?, &logprobs, false);
                if let Some(reason) = self.reason_to_end(sampled.peek().is_none())? {
                    break 'calls (reason, fed);
                }
            }
        };
        show(self.text.finish()?, &logprobs, true);

        let finish_reason = if self.text.is_stopped() { FinishReason::StopString } else { reason };
        let ReplyText { text, reasoning, .. } = self.text;
        let (content, mut tool_calls) = match self.options.tools.is_empty() {
            true => (text.clone(), Vec::new()),
            false => split_calls(&text, &self.options.callable()?, &chat.conventions.calls)?,
        };
        tool_calls.truncate(self.options.chosen_tool().map_or(usize::MAX, |_| 1));
        let answered = self.conversation.map(|whole| whole.with_answer(&content, &reasoning, &tool_calls));
        let mut state = answered.unwrap_or_else(|| Ok(before.clone()))?;
        self.ids.truncate(fed);
        (state.tokens, state.dropped_tokens) = (self.ids, before.dropped_tokens + self.dropped);
        let reply = Reply {
            text,
            tokens: self.tokens,
            finish_reason,
            engine: self.context.model.engine_name(),
            stats: self.stats,
            dropped_tokens: self.dropped,
            reasoning,
            tool_calls,
            logprobs: self.options.logprobs.map(|_| logprobs),
            content,
            end_logprob,
        };
        Ok((reply, state))
    }

    /// One or more tokens, or none if cancelled in the middle of a prefill.
    fn next_tokens(&mut self) -> Result<Vec<Sampled>> {
        let Self { context, ids, sampler, stats, .. } = self;
        let Context { model, sequence, speculation, canceller, priority, .. } = context;
        let depth =
            if self.options.speculate == Some(false) { 0 } else { self.limit - self.tokens.len() - 1 };
        // It is asked between any two calls, which is also where a background reply gives way.
        let cancelled = || {
            if *priority == Priority::Background {
                model.foreground.wait(canceller);
            }
            canceller.is_cancelled()
        };
        if *priority == Priority::Background && cancelled() && !self.tokens.is_empty() {
            return Ok(Vec::new());
        }
        let sample = |sampler: &mut Sampler<_>, logits: &Logits, ids: &[u32]| -> Result<Sampled> {
            let (token, vocabulary) = (sampler.sample(logits, ids)?, &model.tokenizer.vocabulary);
            Ok((token, self.options.logprobs.map(|top| Logprob::new(token, logits, top, vocabulary))))
        };
        sequence.set_images(self.conversation.as_ref().map_or(&[], |whole| &whole.images));
        sequence.rewind(ids, ids.len() - 1);
        let (mut sampled, behind) =
            (Vec::new(), sequence.open_block(ids).filter(|_| !self.tokens.is_empty()));
        let Some((Speculation { drafter, draft_model }, behind)) = speculation.as_deref_mut().zip(behind)
        else {
            let mut unshared = None;
            if let Some(conversation) =
                self.conversation.as_ref().filter(|_| self.tokens.is_empty() && !sequence.is_isolated)
            {
                sequence.borrow_prefix(ids)?;
                let is_new = sequence.ids.is_empty() || conversation.state.turns().len() == 1;
                unshared = is_new.then(|| conversation.shared_length()).filter(|&it| it > sequence.ids.len());
            }
            if let Some(length) =
                unshared.take_if(|_| !sequence.keeps_prefixes() && !sequence.is_long(ids.len()))
            {
                if !sequence.prefill(&ids[..length], 0, &cancelled, stats, &mut |_, _| Ok(()))? {
                    return Ok(sampled);
                }
                sequence.share_prefix(length)?;
            }
            if !sequence.encode_images(&cancelled, stats)? {
                return Ok(sampled);
            }
            // The draft model reads the prompt now, or the reply would stall after its first token.
            if let Some(Speculation { draft_model: Some(draft_model), .. }) =
                speculation.as_deref_mut().filter(|_| depth > 1)
            {
                draft_model.catch_up(ids, &cancelled, stats)?;
            }
            sequence.prefill(ids, 1, &cancelled, stats, &mut |_, logits| {
                sample(sampler, logits, ids).map(|token| sampled.push(token))
            })?;
            return unshared.map_or(Ok(()), |length| sequence.share_prefix(length)).map(|()| sampled);
        };

        let width =
            (sequence.draft_width.unwrap_or(1) - behind.len()).min(1 + sequence.room_after(ids.len()));
        let mut grow = |known: &Predictions| {
            drafter.draft(ids, width, depth, sampler.constraint.active_grammar(), known)
        };
        let tree = match draft_model {
            Some(draft_model) => draft_model.improve(grow, ids, depth, sampler, &cancelled, stats)?,
            None => grow(&Predictions::new()),
        };
        let (mut true_rows, mut predicted, mut next, mut before) =
            (Vec::new(), Vec::new(), Some(0), ids.clone());
        let (tokens, root) = ([behind, &tree.tokens].concat(), behind.len());
        let chain = (0..=root).map(|row| row.checked_sub(1));
        let parents =
            Vec::from_iter(chain.chain(tree.parents[1..].iter().map(|row| row.map(|it| root + it))));
        // A row comes after its parent, so one pass samples down the tree for as long as the drafts come true.
        sequence.run(
            &tokens,
            (root..tokens.len()).collect(),
            Some(&parents),
            stats,
            &mut |row, logits| {
                let row = row - root;
                if next == Some(row) {
                    let (token, logprob) = sample(sampler, logits, &before)?;
                    next = tree.child(row, token).filter(|_| !sampler.constraint.finished);
                    before.push(token);
                    true_rows.push(row);
                    sampled.push((token, logprob));
                    predicted.push(vec![(token, 1.0)]);
                } else {
                    predicted.push(predicted_by(logits, sampler));
                }
                Ok(())
            },
        )?;
        sequence.accept(&tokens, &Vec::from_iter((0..root).chain(true_rows.iter().map(|row| root + row))));
        drafter.learn(&tree, &predicted, &true_rows);
        Ok(sampled)
    }

    /// `is_last` is for the last token of its call, which is the one that the sampler has got to.
    fn reason_to_end(&mut self, is_last: bool) -> Result<Option<FinishReason>> {
        Ok(if self.text.is_stopped() {
            Some(FinishReason::StopString)
        } else if is_last && self.sampler.constraint.finished {
            Some(FinishReason::Stop)
        } else if self.tokens.len() >= self.limit {
            Some(FinishReason::Length)
        } else if self.context.canceller.is_cancelled() {
            Some(FinishReason::Cancelled)
        } else {
            (!self.make_room()?).then_some(FinishReason::ContextFull)
        })
    }

    /// Slides if that is needed and allowed. False if the ids still don't fit.
    fn make_room(&mut self) -> Result<bool> {
        let (before, capacity, tokens) = (self.ids.len(), self.context.model.engine.capacity(), &self.tokens);
        if before > capacity && self.context.slides {
            if let Some(conversation) = &mut self.conversation {
                let slid = conversation.slid(capacity, tokens.len())?;
                if !tokens.is_empty() && slid.ids.len() + tokens.len() > capacity {
                    return Ok(false);
                }
                self.ids = [&slid.ids[..], tokens].concat();
                *conversation = slid;
            } else if !tokens.is_empty() {
                self.ids = slide_tokens(&self.ids, capacity, 1);
            }
            self.dropped += before.saturating_sub(self.ids.len());
        }
        Ok(self.ids.len() <= capacity)
    }
}

fn default_limit(model: &Loaded, prompt_tokens: usize) -> Result<usize> {
    let (capacity, max_length) = (model.engine.capacity(), model.tokenizer.chat.generation.max_length);
    let Some(total) = max_length.filter(|total| (1..capacity).contains(total)) else { return Ok(capacity) };
    ensure!(
        prompt_tokens < total,
        Usage,
        "The prompt comes to {prompt_tokens} tokens, and the model's generation_config.json sets max_length to \
         {total}. Give max_new_tokens, which overrides it."
    );
    Ok(total - prompt_tokens)
}

pub fn overflow(length: usize, capacity: usize, messages: &[Message]) -> Error {
    let remedy = if image_keys(messages).next().is_some() {
        "Give fewer images, export with a smaller --image-size"
    } else if messages.iter().filter(|message| has_role(message, "user")).count() > 1 {
        "Shorten the message, drop earlier turns (overflow slide does that)"
    } else if messages.iter().any(|message| has_role(message, "system")) {
        "Shorten the message or the system prompt"
    } else {
        "Shorten it"
    };
    error!(
        ContextOverflow,
        "The prompt comes to {length} tokens, and the context holds {capacity}. {remedy}, or export a larger --context."
    )
    .with(json!({"tokens": length, "context": capacity}))
}
