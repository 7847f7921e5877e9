//! The input is a saved session. It gets a matching checksum, so that the checks behind that one are reached.
#![no_main]

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use qnn_llama::files::description::Plan;
use qnn_llama::files::saved::{CHECKED, Owner, SavedSession};
use qnn_llama::files::tensors::TensorFile;

static PLAN: LazyLock<Plan> = LazyLock::new(|| qnn_llama_fuzz::description().unwrap().plan);

fn with_checksum(path: &Path, input: &[u8]) -> Option<Vec<u8>> {
    let file = TensorFile::open(path).ok()?;
    let at = input.windows(64).position(|text| text == file.metadata("sha256").as_bytes())?;
    Some(
        [
            &input[..at],
            file.checksum(&CHECKED.map(|key| file.metadata(key)).concat()).ok()?.as_bytes(),
            &input[at + 64..],
        ]
        .concat(),
    )
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let path = Path::new("fuzzed.session");
    fs::write(path, input).unwrap();
    if let Some(mended) = with_checksum(path, input) {
        fs::write(path, mended).unwrap();
    }
    if let Ok(saved) =
        SavedSession::open(path, &Owner { model: "hash".into(), adapter: String::new() }, &PLAN)
        && saved.has_cache
    {
        PLAN.kept().for_each(|name| drop(saved.entries(&PLAN, name)));
    }
});
