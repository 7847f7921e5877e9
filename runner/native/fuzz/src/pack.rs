//! The input replaces a file of the pack, which its first byte chooses. If the pack opens, each graph runs.
#![no_main]

use std::fs;

use qnn_llama::Result;
use qnn_llama::engines::Engine;
use qnn_llama::engines::step::{CacheView, Step};
use qnn_llama::files::tensors::Checksum;

const FILES: [&str; 3] = ["pack.json", "embedding_0.safetensors", "tables.safetensors"];

fn run_every_graph() -> Result<()> {
    let mut engine = Engine::new(qnn_llama_fuzz::description()?, qnn_llama_fuzz::loader())?;
    engine.load(&|_| ())?;
    let (mut cache, plan) = (engine.open_cache(None)?, engine.plan().clone());
    for route in plan.steps {
        let view = CacheView { slots: route.context as usize, length: 0, start: 0, first_slot: 0 };
        let (tokens, parents) = (vec![plan.vocabulary - 1], vec![None]);
        let step =
            Step { width: route.width as usize, view, tokens, parents, rows: vec![0], ..Step::default() };
        engine.run(&mut cache, &step, &mut |_, _| Ok(()))?;
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, content)) = input.split_first() else { return };
    let file = FILES[usize::from(choice) % FILES.len()];
    let original = fs::read(file).unwrap();
    fs::write(file, content).unwrap();
    fs::write("pack.sha256", Checksum::new(fs::read("pack.json").unwrap()).finish()).unwrap();
    let _ = run_every_graph();
    fs::write(file, original).unwrap();
});
