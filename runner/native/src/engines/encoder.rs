//! The image encoder: graphs that turn one tile's pixels into rows that take the place of tokens' embeddings.

use super::backend::Buffer;
use super::host::Engine;
use super::wiring::Place;
use crate::Result;

/// `rows` is [tile_tokens, hidden].
pub struct EncodedTile {
    pub rows: Vec<f32>,
    pub ddr_bytes: u64,
}

impl Engine {
    /// The tokens' own rows [tokens, hidden], in which a caller replaces those that stand for an image.
    pub fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let size = self.plan().hidden_size as usize;
        let mut rows = vec![0.0; tokens.len() * size];
        rows.chunks_mut(size).zip(tokens).try_for_each(|(row, &id)| self.embedding.look_up(id, row))?;
        Ok(rows)
    }

    /// `patches` is what `ImageFormat::patch_rows` gives.
    pub fn encode_tile(&mut self, patches: Vec<f32>) -> Result<EncodedTile> {
        let wiring = self.wiring.clone();
        let route = wiring.encoder.as_ref().expect("a model that sees");
        let port = |places: &[Place]| match places {
            [Place::Scratch(index)] => &wiring.scratch[*index],
            _ => unreachable!("a graph of the encoder has one input and one output"),
        };
        let mut values = patches;
        for &chain in &route.chains {
            let call = &wiring.chains[chain][0];
            let (input, output) = (port(&call.inputs), port(&call.outputs));
            // Images are rare, so these buffers aren't kept, and don't take the NPU's scarce shared memory.
            let (mut given, made) = (Buffer::new(input.bytes(), None)?, Buffer::new(output.bytes(), None)?);
            input.encoding.encode(&values, &mut given);
            self.run_chain(chain, &[given.whole(), made.whole()])?;
            values.resize(output.count(), 0.0);
            output.encoding.decode(&made, &mut values);
        }
        Ok(EncodedTile { rows: values, ddr_bytes: route.ddr_bytes })
    }
}
