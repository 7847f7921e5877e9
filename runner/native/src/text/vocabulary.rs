//! A tokenizer.json, as the parts of the tokenizers library.
//!
//! That library's own Tokenizer would be simpler, but reading a file of 128,000 tokens with it takes several
//! times the memory that the result needs, and so does each variant of it. Here variants share one model.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{
    AddedToken, AddedVocabulary, Decoder, DecoderWrapper, Encoding, Model, ModelWrapper, NormalizerWrapper,
    OffsetReferential, OffsetType, PostProcessor, PostProcessorWrapper, PreTokenizer, PreTokenizerWrapper,
    Token,
};

use crate::{Result, error};

pub struct Vocabulary {
    pub model: ModelWrapper,
    pub plain: Pipeline,
    pub added: BTreeMap<u32, AddedToken>,
    pub decoder: Option<DecoderWrapper>,
    /// What the tokenizer puts before any text: BOS, or nothing.
    pub prefix: Vec<u32>,
    /// What it puts after: EOS, or nothing.
    pub suffix: Vec<u32>,
    /// The largest id, plus one.
    pub size: usize,
    byte_level: bool,
}

#[derive(Clone)]
pub struct TokenSet {
    pub ids: BTreeSet<u32>,
    /// Matches the text of those that are added tokens, the longest first.
    pub text: Regex,
}

impl TokenSet {
    pub fn new(ids: BTreeSet<u32>, vocabulary: &Vocabulary) -> tokenizers::Result<Self> {
        let mut texts: Vec<_> =
            ids.iter().filter_map(|id| vocabulary.added.get(id)).map(|token| &token.content).collect();
        texts.sort_by_key(|text| std::cmp::Reverse(text.len()));
        let choices: Vec<_> = texts.into_iter().map(|text| regex::escape(text)).collect();
        let pattern = if choices.is_empty() { r"[^\s\S]".into() } else { choices.join("|") };
        Ok(Self { ids, text: Regex::new(&pattern)? })
    }
}

/// What happens to text before the model splits it.
#[derive(Clone)]
pub struct Pipeline {
    pub added: AddedVocabulary,
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
}

#[derive(Deserialize)]
struct TokenizerFile<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<DecoderWrapper>,
    #[serde(borrow)]
    model: &'a RawValue,
}

#[derive(Deserialize)]
struct BpeFile {
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    dropout: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Pair(String, String),
    Spaced(String),
}

impl Vocabulary {
    pub fn parse(json: &[u8]) -> tokenizers::Result<Self> {
        let file: TokenizerFile = serde_json::from_slice(json)?;
        let (model, size) = match read_bpe(file.model.get()) {
            Some(bpe) => bpe?,
            None => {
                let model: ModelWrapper = serde_json::from_str(file.model.get())?;
                let size = model.get_vocab().into_values().max();
                (model, size)
            }
        };
        let mut added = AddedVocabulary::new();
        added.add_tokens(file.added_tokens, &model, file.normalizer.as_ref())?;
        let tokens: BTreeMap<_, _> = added.get_added_tokens_decoder().clone().into_iter().collect();
        let (mut prefix, mut suffix) = Default::default();
        if let Some(processor) = file.post_processor {
            let text = Encoding::from_tokens(vec![Token::new(0, String::new(), (0, 0))], 0);
            let framed = processor.process(text, None, true)?;
            let special =
                framed.get_special_tokens_mask().iter().take_while(|&&special| special == 1).count();
            prefix = framed.get_ids()[..special].to_vec();
            suffix = framed.get_ids().get(special + 1..).unwrap_or_default().to_vec();
        }
        Ok(Self {
            size: size.max(tokens.keys().max().copied()).map_or(0, |id| id as usize + 1),
            plain: Pipeline { added, normalizer: file.normalizer, pre_tokenizer: file.pre_tokenizer },
            added: tokens,
            byte_level: serde_json::to_string(&file.decoder)?.contains("ByteLevel"),
            decoder: file.decoder,
            model,
            prefix,
            suffix,
        })
    }

    /// With no BOS.
    pub fn encode(&self, pipeline: &Pipeline, text: &str) -> Result<Vec<u32>> {
        let mut pieces = pipeline.added.extract_and_normalize(pipeline.normalizer.as_ref(), text);
        (pipeline.pre_tokenizer.as_ref().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces)))
            .and_then(|()| pieces.tokenize(|piece| self.model.tokenize(piece.get())))
            .map_err(|cause| error!(Usage, "The tokenizer refused the text ({cause}). Change the text."))?;
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::Byte);
        Ok(pieces.iter().flat_map(|piece| piece.2.iter().flatten()).map(|token| token.id).collect())
    }

    /// Of an added token's text.
    pub fn added_id(&self, text: &str) -> u32 {
        self.plain.added.get_vocab()[text]
    }

    /// What a token stands for in the middle of a text. It may be part of a character.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        if let Some(token) = self.added.get(&id) {
            return token.content.clone().into_bytes();
        }
        let spelling = self.model.id_to_token(id).unwrap_or_default();
        let hex =
            spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|hex| hex.len() == 2);
        (self.byte_level.then(|| spelling.chars().map(byte_of).collect()).flatten())
            .or_else(|| Some(vec![u8::from_str_radix(hex?, 16).ok()?]))
            .unwrap_or_else(|| spelling.replace('\u{2581}', " ").into_bytes())
    }

    pub fn token_text(&self, id: u32) -> String {
        String::from_utf8_lossy(&self.token_bytes(id)).into_owned()
    }

    fn token(&self, id: u32) -> Option<String> {
        self.plain.added.simple_id_to_token(id).or_else(|| self.model.id_to_token(id))
    }

    pub fn decode(&self, ids: impl Iterator<Item = u32>) -> Result<String> {
        let tokens: Vec<_> = ids.filter_map(|id| self.token(id)).collect();
        let Some(decoder) = &self.decoder else { return Ok(tokens.join(" ")) };
        decoder.decode(tokens).map_err(|cause| error!(Pack, "The tokenizer can't decode the reply: {cause}."))
    }
}

/// A byte-level vocabulary spells printable bytes as themselves, and the others as U+0100 onwards.
fn byte_of(letter: char) -> Option<u8> {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !printable(byte)).nth(letter as usize - 0x100),
    }
}

/// The model and its largest id. None if it isn't byte-pair encoding.
fn read_bpe(json: &str) -> Option<tokenizers::Result<(ModelWrapper, Option<u32>)>> {
    let file: BpeFile = serde_json::from_str(json).ok()?;
    let largest = file.vocab.values().max().copied();
    let merges = file.merges.into_iter().map(|merge| match merge {
        Merge::Pair(left, right) => Some((left, right)),
        Merge::Spaced(both) => both.split_once(' ').map(|(left, right)| (left.into(), right.into())),
    });
    let mut builder = (BPE::builder().vocab_and_merges(file.vocab, merges.collect::<Option<_>>()?))
        .fuse_unk(file.fuse_unk.unwrap_or(false))
        .byte_fallback(file.byte_fallback.unwrap_or(false))
        .ignore_merges(file.ignore_merges.unwrap_or(false));
    if let Some(token) = file.unk_token {
        builder = builder.unk_token(token);
    }
    if let Some(prefix) = file.continuing_subword_prefix {
        builder = builder.continuing_subword_prefix(prefix);
    }
    if let Some(suffix) = file.end_of_word_suffix {
        builder = builder.end_of_word_suffix(suffix);
    }
    if let Some(dropout) = file.dropout {
        builder = builder.dropout(dropout);
    }
    Some(builder.build().map(|bpe| (bpe.into(), largest)))
}
