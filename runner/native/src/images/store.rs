//! The images of a conversation. A message names each by a key, and each is encoded once, when first needed.
//!
//! Mirrors runner/images/store.py.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use super::pixels::Pixels;
use crate::files::image_format::ImageFormat;
use crate::files::saved::SavedImage;
use crate::files::state::{Message, image_keys};
use crate::files::tensors::Checksum;
use crate::{Result, ensure, error};

/// That the model sees at once.
const MAX_IMAGES: usize = 64;

pub struct StoredImage {
    pub key: String,
    /// The key of its prompt in `ImageFormat::prompts`.
    pub grid: String,
    /// The embeddings of the first tiles, and the tiles that are still to be encoded.
    content: Mutex<(Vec<f32>, VecDeque<Vec<u8>>)>,
}

impl StoredImage {
    /// Hands its embeddings [rows, hidden] to `read`. After a failure, the tiles encoded so far stay so.
    pub fn with_embeddings<T>(
        &self,
        mut encode: impl FnMut(&[u8]) -> Result<Vec<f32>>,
        read: impl FnOnce(&[f32]) -> T,
    ) -> Result<T> {
        while self.encode_next(&mut encode)? {}
        Ok(read(&self.content.lock().unwrap_or_else(PoisonError::into_inner).0))
    }

    /// False if no tile is left.
    pub fn encode_next(&self, encode: impl FnOnce(&[u8]) -> Result<Vec<f32>>) -> Result<bool> {
        let (rows, tiles) = &mut *self.content.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(tile) = tiles.front() else { return Ok(false) };
        rows.extend(encode(tile)?);
        Ok(tiles.pop_front().is_some())
    }
}

pub struct ImageStore {
    format: Option<ImageFormat>,
    images: HashMap<String, Arc<StoredImage>>,
}

impl ImageStore {
    pub fn new(format: Option<ImageFormat>) -> Self {
        Self { format, images: HashMap::new() }
    }

    fn format(&self) -> Result<&ImageFormat> {
        let refusal = "This model reads only text. Leave the images out, or export a model that sees.";
        self.format.as_ref().ok_or_else(|| error!(Usage, "{refusal}"))
    }

    /// Returns its key, which the same pixels always have.
    pub fn add(&mut self, image: Pixels) -> Result<String> {
        let format = self.format()?;
        let cut = format.cut(image)?;
        let known = format.image_rows(&cut.grid) == cut.tiles.len() * format.tile_tokens;
        ensure!(known, Pack, "The pack has no prompt for an image of {} tiles. Export it again.", cut.grid);
        let mut checksum = Checksum::new(&cut.grid);
        cut.tiles.iter().for_each(|tile| checksum.update(tile));
        let (key, content) = (checksum.finish(), Mutex::new((Vec::new(), cut.tiles.into())));
        let image = StoredImage { key: key.clone(), grid: cut.grid, content };
        self.images.entry(key.clone()).or_insert(image.into());
        Ok(key)
    }

    pub fn add_saved(&mut self, images: Vec<SavedImage>) {
        for SavedImage { key, grid, rows } in images {
            let image = StoredImage { key: key.clone(), grid, content: Mutex::new((rows, VecDeque::new())) };
            self.images.insert(key, image.into());
        }
    }

    pub fn add_from(&mut self, other: &Self) {
        self.images.extend(other.images.clone());
    }

    /// The images that the messages name, in order.
    pub fn of(&self, messages: &[Message]) -> Result<Vec<Arc<StoredImage>>> {
        let held = |key| {
            self.format()?;
            let unknown = "A message names an image that this session doesn't hold. Give the image again.";
            self.images.get(key).cloned().ok_or_else(|| error!(Usage, "{unknown}"))
        };
        image_keys(messages).map(held).collect()
    }

    pub fn keep_only(&mut self, old: &[Message], new: &[Message]) {
        self.images.retain(|key, _| image_keys(old).chain(image_keys(new)).any(|named| named == key));
    }

    /// The template's ids, with each image's mark replaced as the model's processor does.
    pub fn expand(&self, ids: Vec<u32>, images: &[Arc<StoredImage>]) -> Result<Vec<u32>> {
        let Some(ImageFormat { token, tile_tokens, prompts, .. }) = &self.format else { return Ok(ids) };
        let fit = images.len() <= MAX_IMAGES;
        ensure!(fit, Usage, "A conversation can have {MAX_IMAGES} images. Leave out the earlier ones.");
        let marks = ids.iter().filter(|id| *id == token).count();
        ensure!(
            marks == images.len(),
            Usage,
            "The model's chat template marks {marks} images where there are {}. Put images in the user's messages, \
             and see that the model has its processor's own template.",
            images.len()
        );
        let (mut expanded, mut images) = (Vec::new(), images.iter());
        for between in ids.split(|id| id == token) {
            expanded.extend(between);
            for id in images.next().into_iter().flat_map(|image| &prompts[&image.grid]) {
                expanded.extend(std::iter::repeat_n(id, if id == token { *tile_tokens } else { 1 }));
            }
        }
        Ok(expanded)
    }

    /// For ids that come with no conversation.
    pub fn check_none_in(&self, ids: &[u32]) -> Result<()> {
        let Some(ImageFormat { token, .. }) = &self.format else { return Ok(()) };
        let remedy = "Give images to chat, and leave it out.";
        ensure!(!ids.contains(token), Usage, "The token {token} stands for an image. {remedy}");
        Ok(())
    }
}
