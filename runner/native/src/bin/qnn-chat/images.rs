//! Decodes the files of --image. An app has its platform's decoders, so the library itself takes only pixels.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageReader};
use qnn_llama::images::Pixels;
use qnn_llama::{Error, Result, Session, error};

/// Reads only the header.
pub fn check(path: &Path) -> Result<()> {
    decoder(path).map(drop)
}

/// Turns the image upright, and returns its id in the session.
pub fn add(path: &Path, session: &mut Session) -> Result<String> {
    let (mut decoder, failed) = (decoder(path)?, |cause| unreadable(path, cause));
    let orientation = decoder.orientation().map_err(failed)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(failed)?;
    image.apply_orientation(orientation);
    let (width, height) = (image.width() as usize, image.height() as usize);
    let (channels, pixels) = match image.has_alpha() {
        true => (4, image.into_rgba8().into_raw()),
        false => (3, image.into_rgb8().into_raw()),
    };
    let row = |y| Ok(&pixels[y * width * channels..][..width * channels]);
    session.add_image(Pixels::new((width, height), channels, row)?)
}

/// The file's content decides its format, whatever its name.
fn decoder(path: &Path) -> Result<impl ImageDecoder> {
    let reader =
        File::open(path).and_then(|file| ImageReader::new(BufReader::new(file)).with_guessed_format());
    let decoder = reader.map_err(ImageError::from).and_then(ImageReader::into_decoder);
    let decoder = decoder.map_err(|cause| unreadable(path, cause))?;
    let (width, height) = decoder.dimensions();
    Pixels::check_size(width as usize, height as usize, &path.to_string_lossy())?;
    Ok(decoder)
}

fn unreadable(path: &Path, cause: ImageError) -> Error {
    let name = path.display();
    match cause {
        ImageError::Unsupported(_) => {
            error!(Usage, "{name} isn't a JPEG, PNG or WebP image. Convert it to one, as a HEIC photo needs.")
        }
        cause => error!(Usage, "{name} can't be read: {cause}. Check the file, or save it again."),
    }
}
