//! What a pack says of the images that its model takes.

use std::collections::HashMap;

use serde::Deserialize;

use crate::{Result, ensure};

/// How the model's own processor prepares an image. qnn_llama/model/images.py describes the fields.
#[derive(Clone, Deserialize)]
pub struct ImageFormat {
    pub side: usize,
    pub patch: usize,
    pub blank_rows: usize,
    pub resample: Filter,
    pub fit: Fit,
    pub edge: usize,
    pub padding: Option<[u8; 3]>,
    pub tile_tokens: usize,
    pub token: u32,
    pub prompts: HashMap<String, Vec<u32>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Fit {
    Tiles,
    Stretch,
    Crop,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl ImageFormat {
    /// The limits are far above any model's sizes, and bound the memory that a pack can ask for.
    pub fn check(&self) -> Result<()> {
        let sizes = (1..=2048).contains(&self.side) && (1..=self.side).contains(&self.patch);
        let rows = self.blank_rows <= 64 && (1..=1 << 16).contains(&self.tile_tokens);
        let edge = match self.fit {
            Fit::Tiles => self.edge <= 8192.min(32 * self.side),
            Fit::Stretch => self.edge <= 8192,
            Fit::Crop => (self.side..=2048).contains(&self.edge),
        };
        ensure!(sizes && rows && edge, Pack, "its image sizes are out of range");
        Ok(())
    }

    /// The rows of embeddings that an image with this grid has, or 0 for an unknown grid.
    pub fn image_rows(&self, grid: &str) -> usize {
        self.prompts.get(grid).into_iter().flatten().filter(|&&id| id == self.token).count()
            * self.tile_tokens
    }

    /// The count of numbers in the encoder's input.
    pub fn input_size(&self) -> usize {
        (self.blank_rows + (self.side / self.patch).pow(2)) * 3 * self.patch.pow(2)
    }

    /// The encoder's input [rows, 3 * patch²]: bytes as -1 to 1, and a patch's in the order y, x, colour.
    pub fn patch_rows(&self, tile: &[u8]) -> Vec<f32> {
        let (count, patch) = (self.side / self.patch, self.patch);
        let mut rows = vec![0.0; self.blank_rows * 3 * patch * patch];
        for (top, left) in (0..count * count).map(|index| (index / count * patch, index % count * patch)) {
            for y in top..top + patch {
                let bytes = &tile[(y * self.side + left) * 3..][..patch * 3];
                rows.extend(bytes.iter().map(|&byte| f32::from(byte) / 127.5 - 1.0));
            }
        }
        rows
    }
}
