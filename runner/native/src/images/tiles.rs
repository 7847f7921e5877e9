//! Cuts an image into the square tiles that an image encoder takes, as transformers' processors do.

use super::pixels::{MAX_PIXELS, Pixels};
use super::resize::resize;
use crate::files::image_format::{Fit, ImageFormat};
use crate::{Result, ensure};

pub struct Tiles {
    /// The key of the image's prompt in `ImageFormat::prompts`.
    pub grid: String,
    /// RGB bytes [side, side, 3] for each, in that prompt's order.
    pub tiles: Vec<Vec<u8>>,
}

impl ImageFormat {
    pub fn cut(&self, mut image: Pixels) -> Result<Tiles> {
        let (side, single) = (self.side, |tile| Ok(Tiles { grid: "0x0".into(), tiles: vec![tile] }));
        if let Some(colour) = self.padding {
            image = squared(image, colour)?;
        }
        if self.fit == Fit::Crop {
            let shorter = image.width.min(image.height);
            let [width, height] = [image.width, image.height].map(|length| self.edge * length / shorter);
            let pixels = resize(&image, (width, height), self.resample)?;
            return single(self.tile_at(&pixels, width, (width - side) / 2, (height - side) / 2));
        }
        if self.edge > 0 {
            let size = with_longer_side(&image, self.edge, 2);
            image = Pixels::owning(size, resize(&image, size, self.resample)?);
        }
        if self.fit == Fit::Stretch || self.edge <= side {
            return single(resize(&image, (side, side), self.resample)?);
        }
        let (width, height) = with_longer_side(&image, self.edge.next_multiple_of(side), side);
        let pixels = resize(&image, (width, height), self.resample)?;
        let (rows, columns) = (height / side, width / side);
        let corners = (0..rows * columns).map(|index| (index % columns * side, index / columns * side));
        let mut tiles = Vec::from_iter(corners.map(|(left, top)| self.tile_at(&pixels, width, left, top)));
        tiles.push(resize(&Pixels::owning((width, height), pixels), (side, side), self.resample)?);
        Ok(Tiles { grid: format!("{rows}x{columns}"), tiles })
    }

    fn tile_at(&self, pixels: &[u8], width: usize, left: usize, top: usize) -> Vec<u8> {
        let rows = pixels.chunks(width * 3).skip(top).take(self.side);
        Vec::from_iter(rows.map(|row| &row[left * 3..][..self.side * 3])).concat()
    }
}

fn squared(image: Pixels, colour: [u8; 3]) -> Result<Pixels> {
    let side = image.width.max(image.height);
    ensure!(
        side * side <= 2 * MAX_PIXELS,
        Usage,
        "Padded to a square, the image has more than {} megapixels. Scale it down first.",
        2 * MAX_PIXELS / 1_000_000
    );
    let (left, top) = ((side - image.width) / 2, (side - image.height) / 2);
    let read_row = move |y: usize, rgb: &mut [u8]| {
        rgb.as_chunks_mut().0.fill(colour);
        match y.checked_sub(top).filter(|&y| y < image.height) {
            Some(y) => (image.read_row)(y, &mut rgb[left * 3..][..image.width * 3]),
            None => Ok(()),
        }
    };
    Ok(Pixels { width: side, height: side, read_row: Box::new(read_row) })
}

/// (width, height). The shorter side is truncated and then rounded up, in transformers' order of operations.
fn with_longer_side(image: &Pixels, longer: usize, multiple: usize) -> (usize, usize) {
    let (aspect, wide) = (image.width as f64 / image.height as f64, image.width >= image.height);
    let shorter = if wide { longer as f64 / aspect } else { longer as f64 * aspect };
    let shorter = (shorter as usize).next_multiple_of(multiple).max(1);
    if wide { (longer, shorter) } else { (shorter, longer) }
}
