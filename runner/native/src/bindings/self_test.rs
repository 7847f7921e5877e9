//! The self-test: one page on how a pack fares on this device, for a bug report. It has no text of the user's.

use std::fmt::Display;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::packs;
use crate::engines::backend::{Facts, Loader};
use crate::engines::trial::Trial;
use crate::files::chips::{CPU, Machine};
use crate::{LoadOptions, Model, Result, cpu, ensure, npu, os};

struct Page(String);

impl Page {
    fn add(&mut self, label: &str, value: impl Display) {
        self.0 += &format!("{label:<14}{}\n", value.to_string().replace('\n', "\n              "));
    }
}

/// A failure is part of the page.
pub fn run(
    folders: &[PathBuf],
    mut options: LoadOptions,
    machine: Machine,
    loader: fn(npu::Options) -> Loader,
) -> Value {
    let mut page = Page(format!("qnn-llama {} self-test\n", env!("CARGO_PKG_VERSION")));
    page.add("System", npu::system_name());
    let emulator = machine.emulated.then_some("x86, whose NPU is Qualcomm's emulator");
    page.add("Chip", emulator.or(machine.soc.as_deref()).unwrap_or("not named"));
    let outcome = fill(&mut page, folders, &mut options, machine, loader);
    match &outcome {
        Ok(()) => page.add("Result", "PASSED"),
        Err(cause) => page.add("Result", format!("FAILED. {cause}")),
    }
    let libraries = [options.skel_folder, options.library_folder, Some(npu::own_library_folder())];
    let packs = folders.iter().cloned().chain(options.more_folders).map(|folder| (folder, "PACK"));
    let named = packs.chain(libraries.into_iter().flatten().map(|folder| (folder, "LIBRARIES")));
    json!({"passed": outcome.is_ok(), "page": without_paths(page.0, named)})
}

/// A path may have the name of a person, an app or a model.
fn without_paths(mut text: String, named: impl Iterator<Item = (PathBuf, &'static str)>) -> String {
    let mut spellings = Vec::new();
    for (folder, name) in named {
        let absolute = std::path::absolute(&folder).ok();
        let short = absolute.as_deref().and_then(|folder| os::plugin_folder(folder).ok());
        for path in [absolute, short, Some(folder)].into_iter().flatten() {
            spellings.push((
                path.display().to_string().trim_end_matches(std::path::is_separator).to_owned(),
                name,
            ));
        }
    }
    spellings.retain(|(path, _)| path.contains(char::is_alphanumeric));
    spellings.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
    let joins = |letter: Option<char>| letter.is_some_and(char::is_alphanumeric);
    for (path, name) in spellings {
        for at in Vec::from_iter(text.rmatch_indices(&path).map(|(at, _)| at)) {
            if !joins(text[..at].chars().next_back()) && !joins(text[at + path.len()..].chars().next()) {
                text.replace_range(at..at + path.len(), name);
            }
        }
    }
    text
}

fn fill(
    page: &mut Page,
    folders: &[PathBuf],
    options: &mut LoadOptions,
    machine: Machine,
    loader: fn(npu::Options) -> Loader,
) -> Result<()> {
    let found = packs::find(folders, options.applied_to(machine.clone()))?;
    options.more_folders.extend([found.folder.clone()].into_iter().chain(found.more_folders.clone()));
    page.add("Pack", found.summary());
    let given = Vec::from_iter(options.provider_options.keys().map(String::as_str));
    page.add(
        "Options",
        format!("{:?}, power {}, provider options {given:?}", options.kv_updater, options.power),
    );
    let load = |options: &LoadOptions, verbose| {
        Model::load_on(
            &found.folder,
            options,
            machine.clone(),
            loader(npu::Options { verbose, ..options.npu() }),
            &|_| Ok(()),
        )
    };
    // QNN tells these only in a verbose log, which would slow the calls. So the model is loaded twice.
    let facts = load(options, true)?.facts();
    let Facts { runtime_version, qnn_version, .. } = &facts[0];
    let on_npu = found.soc != CPU;
    if on_npu {
        let qnn_version = qnn_version.as_deref().unwrap_or("not told");
        page.add("Libraries", format!("ONNX Runtime {runtime_version}, QNN {qnn_version}"));
        let counted = facts.iter().map(|each| each.counted_bytes).sum::<Option<u64>>();
        page.add(
            "NPU memory",
            counted.map_or("not told".into(), |bytes| format!("{:.0} MB by QNN's count", bytes as f64 / 1e6)),
        );
    } else {
        page.add("Libraries", format!("ONNX Runtime {runtime_version}"));
        page.add("Threads", cpu::thread_count(options.threads)?);
    }

    options.verify = false;
    let model = load(options, false)?;
    page.add("Loading", format!("{:.2} s, without checksums", model.info().load_seconds));
    let mut trials = [Vec::new(), Vec::new()];
    let ran = model.trials(&mut trials);
    let copies = model.facts().into_iter().find_map(|each| each.copies_because);
    if on_npu {
        let shared =
            copies.map_or("yes".into(), |reason| format!("no, each call copies its cache: {reason}"));
        page.add("Shared memory", shared);
    }
    for (label, trials) in
        ["Calls", "Draft's calls"].iter().zip(&trials).filter(|(_, trials)| !trials.is_empty())
    {
        let head = "width  context  first ms  fastest ms  expected tokens".into();
        page.add(label, [head].into_iter().chain(trials.iter().map(row)).collect::<Vec<_>>().join("\n"));
    }
    ran?;
    let (unit, engine) = if on_npu { ("NPU", "adb") } else { ("CPU", "cpu") };
    let remedy = format!("`qnn-llama verify BUNDLE --engine {engine}` names the graph at fault.");
    ensure!(trials.iter().flatten().all(Trial::passed), Engine, "The {unit} predicts other tokens. {remedy}");
    Ok(())
}

fn row(trial: &Trial) -> String {
    let Trial { width, context, seconds, tokens, misses } = trial;
    let first = 1e3 * seconds.first().unwrap_or(&f64::NAN);
    let fastest = 1e3 * seconds.iter().copied().fold(f64::NAN, f64::min);
    let mark = if trial.passed() { "" } else { "  WRONG" };
    format!("{width:5}{context:9}{first:10.1}{fastest:12.1}  {} of {tokens}{mark}", tokens - misses)
}
