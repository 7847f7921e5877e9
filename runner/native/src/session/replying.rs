//! A session's reply, from the user's prompt and options to the conversation that has it.

use std::sync::atomic::Ordering;

use super::album::Album;
use super::generator::Generator;
use super::grammar::Grammar;
use super::guide::Guide;
use super::model::Loaded;
use super::sliding::{Conversation, user_turns};
use super::transcript::Transcript;
use super::turn::{Progress, Turn};
use super::{Canceller, Options, Overflow, Piece, Prompt, Reply, Session, Stats, leading_system};
use crate::engines::sampler::Pick;
use crate::text::messages::{Message, check_length, checked_messages, has_role, image_keys, user_message};
use crate::text::reasoning::Phase;
use crate::text::tokenizer::{Extras, Tokenizer};
use crate::text::tool_calls::split_calls;
use crate::{Error, Result, ensure, error};

impl Session {
    /// Generates a reply, and hands each piece of it to `on_piece` as it comes.
    pub fn generate(
        &mut self,
        prompt: Prompt,
        options: &Options,
        on_piece: &mut dyn FnMut(&Piece),
    ) -> Result<Reply> {
        self.canceller.0.store(false, Ordering::Relaxed);
        self.generate_until(&self.canceller(), prompt, options, on_piece)
    }

    /// With a canceller of the caller's own, which counts even if it was used before the reply began.
    pub fn generate_until(
        &mut self,
        canceller: &Canceller,
        prompt: Prompt,
        given: &Options,
        on_piece: &mut dyn FnMut(&Piece),
    ) -> Result<Reply> {
        (self.stepper.stats, self.stepper.phase) = Default::default();
        let (model, tokenizer) = (self.model.clone(), &*self.model.tokenizer.clone());
        let (chat, mut options) = (&tokenizer.chat, given.resolved(&tokenizer.chat.generation)?);
        let mut biased = given.logit_bias.keys().filter(|id| !chat.generation.logit_bias.contains_key(id));
        biased.try_for_each(|&id| model.check_ids(&[id]))?;
        options.template_args =
            self.options.template_args.clone().into_iter().chain(options.template_args).collect();

        let (conversation, ids) = encode(prompt, &self.messages, &options, tokenizer, &mut self.album)?;
        let phase = match conversation.as_ref().map_or(Ok(Phase::Answer), Conversation::first_phase)? {
            // Or any model could escape its constraint by writing the tag.
            Phase::Start if options.is_constrained() && !chat.conventions.reasoning.expected => Phase::Answer,
            phase => phase,
        };
        let continues = conversation.is_none() || options.continue_final_message;
        let vocabulary = tokenizer.vocabulary.size.min(model.network.plan.vocabulary as usize);
        let pick = Pick {
            sampling: options.sampling(),
            vocabulary,
            recent: Vec::new(),
            allowed: None,
            branch_only: false,
        };
        let grammar =
            options.is_constrained().then(|| Grammar::new(model.grammars()?, &options)).transpose()?;
        let mut turn = Turn {
            generator: Generator {
                stepper: &mut self.stepper,
                drafter: options.speculate.unwrap_or(true).then_some(&mut self.drafter),
                draft_model: self.draft_model.as_mut(),
                guide: Guide::new(tokenizer, pick, &options, grammar, phase),
                canceller,
            },
            transcript: Transcript::new(tokenizer, &options, phase, if continues { &ids } else { &[] }),
            limit: options.max_new_tokens.map_or_else(|| default_limit(&model, ids.len()), Ok)?,
            stop_ids: &chat.stop_ids,
            slides: self.options.overflow == Overflow::Slide,
            progress: Progress::default(),
            conversation,
            ids,
        };
        if !turn.make_room()? {
            return Err(overflow(&turn, model.network.capacity()));
        }
        model.check_ids(&turn.ids)?;
        let prompt_tokens = turn.ids.len();
        let finish_reason = turn.run(on_piece)?;

        let Turn { conversation, mut ids, progress, transcript: Transcript { text, reasoning, .. }, .. } =
            turn;
        let (content, tool_calls) = match options.tools.is_empty() {
            true => (text.clone(), Vec::new()),
            false => split_calls(&text, &options.tools, &chat.conventions.calls)?,
        };
        if let Some(conversation) = conversation {
            self.messages = conversation.with_answer(&content, &reasoning, &tool_calls)?;
            self.system = leading_system(&self.messages).unwrap_or_else(|| self.system.clone());
        }
        ids.truncate(progress.fed);
        (self.ids, self.dropped) = (ids, self.dropped + progress.dropped);
        let stats = Stats {
            load_seconds: model.load_seconds,
            prompt_tokens,
            generated_tokens: progress.tokens.len(),
            timed_on_device: !model.emulated,
            ..std::mem::take(&mut self.stepper.stats)
        };
        let (tokens, dropped_tokens, logprobs) =
            (progress.tokens, progress.dropped, options.logprobs.map(|_| progress.logprobs));
        Ok(Reply {
            text,
            tokens,
            finish_reason,
            engine: "npu",
            stats,
            dropped_tokens,
            reasoning,
            tool_calls,
            logprobs,
            content,
            end_logprob: progress.end_logprob,
        })
    }
}

fn encode<'a>(
    prompt: Prompt,
    earlier: &[Message],
    options: &'a Options,
    tokenizer: &'a Tokenizer,
    album: &'a mut Album,
) -> Result<(Option<Conversation<'a>>, Vec<u32>)> {
    let Options { tools, template_args, continue_final_message, images, .. } = options;
    ensure!(
        images.is_empty() || matches!(prompt, Prompt::Message(_)),
        Usage,
        r#"images is for one message. In a list of messages, give an image as a part: {{"type": "image", "id": ID}}."#
    );
    let plain = |ids: Vec<u32>| {
        let unused = tools.is_empty() && !continue_final_message && options.reasoning_budget.is_none();
        ensure!(
            unused,
            Usage,
            "Plain text has no tools, messages or reasoning. Leave those options out, or use chat."
        );
        album.check_none_in(&ids).map(|()| (None, ids))
    };
    let messages = checked_messages(match prompt {
        Prompt::Message(text) => [earlier, &[user_message(&text, images)]].concat(),
        Prompt::Messages(messages) => messages,
        Prompt::Text(text) => {
            return check_length(text.len()).and_then(|()| plain(tokenizer.encode_prompt(&text)?));
        }
        Prompt::Ids(ids) => return plain(ids),
    })?;
    ensure!(
        !continue_final_message || has_role(&messages[messages.len() - 1], "assistant"),
        Usage,
        "Only the assistant's message can be continued. End the list with one."
    );
    let extras =
        Extras { tools, template_args: Some(template_args), continue_final_message: *continue_final_message };
    album.keep_only(earlier, &messages);
    Conversation::new(tokenizer, album, messages, extras).map(|whole| (Some(whole.clone()), whole.ids))
}

fn default_limit(model: &Loaded, prompt_tokens: usize) -> Result<usize> {
    let capacity = model.network.capacity();
    let Some(total) =
        model.tokenizer.chat.generation.max_length.filter(|total| (1..capacity).contains(total))
    else {
        return Ok(capacity);
    };
    ensure!(
        prompt_tokens < total,
        Usage,
        "The prompt comes to {prompt_tokens} tokens, and the model's generation_config.json sets max_length to \
         {total}. Give max_new_tokens, which overrides it."
    );
    Ok(total - prompt_tokens)
}

fn overflow(turn: &Turn, capacity: usize) -> Error {
    let messages = turn.conversation.as_ref().map_or(&[][..], |conversation| &conversation.messages);
    let remedy = if image_keys(messages).next().is_some() {
        "Give fewer images, export with a smaller --image-size"
    } else if user_turns(messages).len() > 1 {
        "Shorten the message, drop earlier turns (overflow slide does that)"
    } else if messages.iter().any(|message| has_role(message, "system")) {
        "Shorten the message or the system prompt"
    } else {
        "Shorten it"
    };
    let length = turn.ids.len();
    error!(
        ContextOverflow,
        "The prompt comes to {length} tokens, and the context holds {capacity}. {remedy}, or export a larger --context."
    )
}
