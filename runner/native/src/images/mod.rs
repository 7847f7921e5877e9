//! Prepares a photo for the image encoder. Mirrors runner/images/tiles.py, to the byte.

mod resize;
mod tiles;

use std::collections::HashMap;

use serde::Deserialize;
pub use tiles::Tiles;

use crate::{Result, ensure};

const MAX_PIXELS: usize = 80_000_000;
const MAX_ASPECT: usize = 200;

/// How the model's own processor prepares an image. qnn_llama/model/images.py describes the fields.
#[derive(Clone, Deserialize)]
pub struct ImageFormat {
    side: usize,
    patch: usize,
    blank_rows: usize,
    resample: resize::Filter,
    fit: Fit,
    edge: usize,
    padding: Option<[u8; 3]>,
    pub tile_tokens: usize,
    pub token: u32,
    pub prompts: HashMap<String, Vec<u32>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Fit {
    Tiles,
    Stretch,
    Crop,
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

/// Writes row `y` of an image as RGB bytes.
type ReadRow<'a> = Box<dyn Fn(usize, &mut [u8]) -> Result<()> + 'a>;

/// An upright image. It is read a row at a time, so a photo of 50 megapixels is never copied whole.
pub struct Picture<'a> {
    width: usize,
    height: usize,
    read_row: ReadRow<'a>,
}

impl<'a> Picture<'a> {
    /// Refuses a size that no photo has. A decoder calls it before it decodes anything.
    pub fn check_size(width: usize, height: usize, name: &str) -> Result<()> {
        ensure!(
            width.saturating_mul(height) <= MAX_PIXELS,
            Usage,
            "{name} has more than {} megapixels. Scale it down first.",
            MAX_PIXELS / 1_000_000
        );
        ensure!(
            (1..=MAX_ASPECT * width.min(height)).contains(&width.max(height)),
            Usage,
            "{name} is empty, or over {MAX_ASPECT} times as long as it is wide. Crop it."
        );
        Ok(())
    }

    /// `row` gives a row's bytes: RGB if there are 3 channels, and RGBA, not premultiplied, if there are 4.
    pub fn new<Row: AsRef<[u8]>>(
        (width, height): (usize, usize),
        channels: usize,
        row: impl Fn(usize) -> Result<Row> + 'a,
    ) -> Result<Self> {
        Self::check_size(width, height, "The image")?;
        ensure!(matches!(channels, 3 | 4), Usage, "An image can't have {channels} channels. Give 3 or 4.");
        let read_row = move |y, rgb: &mut [u8]| {
            let given = row(y)?;
            let given = given.as_ref();
            ensure!(given.len() == width * channels, Usage, "The image changed its size while it was read.");
            if channels == 3 {
                rgb.copy_from_slice(given);
            } else {
                for (target, &[red, green, blue, alpha]) in
                    rgb.as_chunks_mut().0.iter_mut().zip(given.as_chunks().0)
                {
                    *target = [red, green, blue].map(|colour| on_white(colour, alpha));
                }
            }
            Ok(())
        };
        Ok(Self { width, height, read_row: Box::new(read_row) })
    }

    fn owning((width, height): (usize, usize), pixels: Vec<u8>) -> Self {
        let read_row = move |y: usize, rgb: &mut [u8]| {
            rgb.copy_from_slice(&pixels[y * width * 3..][..width * 3]);
            Ok(())
        };
        Self { width, height, read_row: Box::new(read_row) }
    }
}

/// The colour blended over white, rounded to the nearest.
fn on_white(colour: u8, alpha: u8) -> u8 {
    let (colour, alpha) = (u32::from(colour), u32::from(alpha));
    ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8
}
