//! The image encoder: graphs that turn one tile's pixels into rows that take the place of tokens' embeddings.

use crate::Result;
use crate::engines::backend::Buffer;
use crate::engines::cache::Cache;
use crate::engines::host::Engine;
use crate::engines::stats::Cost;
use crate::engines::wiring::Place;
use crate::files::adapter::Adapter;

/// `rows` is [tile_tokens, hidden].
pub struct EncodedTile {
    pub rows: Vec<f32>,
    pub cost: Cost,
}

impl Engine {
    /// The tokens' own rows [tokens, hidden], in which a caller replaces those that stand for an image.
    pub fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let size = self.plan().hidden_size as usize;
        let mut rows = vec![0.0; tokens.len() * size];
        rows.chunks_mut(size).zip(tokens).try_for_each(|(row, &id)| self.embedding.look_up(id, row))?;
        Ok(rows)
    }

    pub(in crate::engines) fn adapts_images(&self, adapter: &Adapter) -> bool {
        let chains = self.wiring.encoder.iter().flat_map(|route| &route.chains);
        let mut inputs = chains.flat_map(|&chain| &self.wiring.chains[chain][0].inputs);
        inputs
            .any(|place| matches!(*place, Place::Adapter(at) if adapter.has(&self.wiring.adapter_ports[at])))
    }

    /// `patches` is what `ImageFormat::patch_rows` gives. The encoder takes the cache's adapter.
    pub fn encode_tile(&mut self, patches: Vec<f32>, cache: &Cache) -> Result<EncodedTile> {
        let wiring = self.wiring.clone();
        let route = wiring.encoder.as_ref().expect("a model that sees");
        let port = |places: &[Place]| {
            let own =
                places.iter().find_map(|place| if let Place::Scratch(at) = place { Some(*at) } else { None });
            &wiring.scratch[own.expect("a graph of the encoder has one input and one output")]
        };
        let mut values = patches;
        for &chain in &route.chains {
            let call = &wiring.chains[chain][0];
            let (input, output) = (port(&call.inputs), port(&call.outputs));
            // Images are rare, so these buffers aren't kept, and don't take the NPU's scarce shared memory.
            let (mut given, made) = (Buffer::new(input.bytes(), None)?, Buffer::new(output.bytes(), None)?);
            input.encoding.encode(&values, &mut given);
            let inputs = call.inputs.iter().map(|place| match *place {
                Place::Adapter(index) => cache.adapter[index].whole(),
                _ => given.whole(),
            });
            self.run_chain(chain, &inputs.chain([made.whole()]).collect::<Vec<_>>())?;
            values.resize(output.count(), 0.0);
            output.encoding.decode(&made, &mut values);
        }
        Ok(EncodedTile { rows: values, cost: route.cost })
    }
}
