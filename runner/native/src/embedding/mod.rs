//! Texts to their vectors, or a query and its documents to their scores. Mirrors runner/embedding/.

mod framing;
mod readout;

use std::sync::Arc;

use framing::Framer;
use readout::Readout;
use serde::{Deserialize, Serialize};

use crate::engines::shared::SharedEngine;
use crate::files::pooling::Pooling;
use crate::text::vocabulary::Vocabulary;
use crate::{Result, ensure};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EncodeOptions {
    /// One of the model's own prompts, in place of its default.
    pub prompt_name: Option<String>,
}

#[derive(Serialize)]
pub struct Encoded {
    /// [texts, dimensions]. A reranker's one dimension is its score.
    #[serde(skip)]
    pub vectors: Vec<f32>,
    /// That the model read of each text.
    pub tokens: Vec<usize>,
    /// Of each text's tokens, those that didn't fit.
    pub cut: Vec<usize>,
    /// That the graphs computed, with their padding.
    pub rows: usize,
}

pub struct Embedder {
    pooling: Pooling,
    engine: Arc<SharedEngine>,
    readout: Readout,
    width: usize,
}

impl Embedder {
    /// None for a model that generates. An error's message is a clause about the model.
    pub fn new(engine: &Arc<SharedEngine>) -> Result<Option<Self>> {
        let Some(pooling) = engine.plan.pooling.clone() else { return Ok(None) };
        let width = engine.plan.steps.iter().map(|step| step.width as usize).max().unwrap_or(0);
        let fits = width == engine.capacity() && pooling.template.len() <= width.min(pooling.max_tokens);
        ensure!(fits, Pack, "its widest step doesn't hold a text");
        let readout = Readout::new(&pooling, &engine.lock())?;
        Ok(Some(Self { pooling, engine: engine.clone(), readout, width }))
    }

    /// With a `query` it reranks.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        texts: &[String],
        query: Option<&str>,
        options: &EncodeOptions,
    ) -> Result<Encoded> {
        let (pooling, plan) = (&self.pooling, &self.engine.plan);
        let refusal = match query {
            Some(_) => "This model embeds, and can't rerank. Compare embeddings, or use a cross-encoder.",
            None => "This model is a reranker, and gives no embeddings. Give it a query to rerank for.",
        };
        ensure!(pooling.reranks() == query.is_some(), Usage, "{refusal}");
        let framer = Framer { pooling, vocabulary, max_tokens: self.width.min(pooling.max_tokens) };
        let prompt = framer.prompt(options.prompt_name.as_deref())?;
        let query = query.map(|query| framer.tokens(query, &prompt.text)).transpose()?;
        let framed = texts.iter().map(|text| match &query {
            Some(query) => framer.frame(query, &framer.tokens(text, "")?),
            None => framer.frame(&framer.tokens(text, &prompt.text)?, &[]),
        });
        let (framed, cut): (Vec<_>, Vec<_>) = framed.collect::<Result<_>>()?;
        let tokens = Vec::from_iter(framed.iter().map(Vec::len));

        let (size, dimensions) = (plan.hidden_size as usize, pooling.dimensions);
        let (mut vectors, mut rows) = (vec![0.0; texts.len() * dimensions], 0);
        // A CPU pays for no padding, and for every pair of rows in a call.
        let calls = if plan.dynamic {
            (0..texts.len()).map(|at| vec![at]).collect()
        } else {
            batches(&tokens, self.width)
        };
        for call in calls {
            let hidden =
                self.engine.lock().run_texts(&Vec::from_iter(call.iter().map(|&at| &framed[at][..])))?;
            let mut rest = &hidden[..];
            for at in call {
                let own = rest.split_off(..tokens[at] * size).expect("the text's rows");
                let vector = self.readout.apply(pooling, &own[prompt.unpooled.min(tokens[at] - 1) * size..]);
                vectors[at * dimensions..][..dimensions].copy_from_slice(&vector[..dimensions]);
            }
            rows += hidden.len() / size;
        }
        Ok(Encoded { vectors, tokens, cut, rows })
    }
}

/// The texts of each call: it takes the longest that still fits, until none does.
fn batches(lengths: &[usize], width: usize) -> Vec<Vec<usize>> {
    let mut waiting = vec![Vec::new(); width + 1]; // by length
    lengths.iter().enumerate().rev().for_each(|(index, &length)| waiting[length].push(index));
    let next_call = || {
        let (mut call, mut room) = (Vec::new(), width);
        for length in (1..=width).rev() {
            while length <= room
                && let Some(index) = waiting[length].pop()
            {
                call.push(index);
                room -= length;
            }
        }
        (!call.is_empty()).then_some(call)
    };
    std::iter::from_fn(next_call).collect()
}
