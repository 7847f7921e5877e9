//! An image as an app hands it over.

use crate::{Result, ensure};

pub const MAX_PIXELS: usize = 80_000_000;
const MAX_ASPECT: usize = 200;

/// Writes row `y` of an image as RGB bytes.
type ReadRow<'a> = Box<dyn Fn(usize, &mut [u8]) -> Result<()> + 'a>;

/// An upright image. It is read a row at a time, so an image of 50 megapixels is never copied whole.
pub struct Pixels<'a> {
    pub(super) width: usize,
    pub(super) height: usize,
    pub(super) read_row: ReadRow<'a>,
}

impl<'a> Pixels<'a> {
    /// Refuses a size that no image has. A decoder calls it before it decodes anything.
    pub fn check_size(width: usize, height: usize, name: &str) -> Result<()> {
        let (fits, most) = (width.saturating_mul(height) <= MAX_PIXELS, MAX_PIXELS / 1_000_000);
        ensure!(fits, Usage, "{name} has more than {most} megapixels. Scale it down first.");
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
                let pairs = rgb.as_chunks_mut().0.iter_mut().zip(given.as_chunks().0);
                for (target, &[red, green, blue, alpha]) in pairs {
                    *target = [red, green, blue].map(|colour| on_white(colour, alpha));
                }
            }
            Ok(())
        };
        Ok(Self { width, height, read_row: Box::new(read_row) })
    }

    pub(super) fn owning((width, height): (usize, usize), pixels: Vec<u8>) -> Self {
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
