//! Whole texts through the layers, several in a call with a mask between them. Mirrors runner/embedding/batches.py.

use crate::engines::backend::Buffer;
use crate::engines::host::Engine;
use crate::engines::step::MASKED;
use crate::engines::wiring::Place;
use crate::files::description::{Port, Role};
use crate::{Result, ensure};

/// Each token's id and type.
pub type Text = [(u32, u32)];

impl Engine {
    /// The last layer's rows for the texts, end to end, and then those of any padding. They must fit the widest step.
    pub fn run_texts(&mut self, texts: &[&Text]) -> Result<Vec<f32>> {
        let (wiring, plan) = (self.wiring.clone(), self.plan());
        let (size, dynamic) = (plan.hidden_size as usize, plan.dynamic);
        let count: usize = texts.iter().map(|text| text.len()).sum();
        let route = wiring.steps.iter().filter(|route| route.width >= count).min_by_key(|route| route.width);
        let route = route.expect("a step that is wide enough");
        let width = if dynamic { count } else { route.width };
        // Each row's text and position. A row of padding sees only itself.
        let lengths = texts.iter().map(|text| text.len()).chain(std::iter::repeat_n(1, width - count));
        let rows = Vec::from_iter(lengths.enumerate().flat_map(|(text, n)| (0..n).map(move |at| (text, at))));
        let mut hidden = self.embed_texts(texts)?;
        hidden.resize(width * size, 0.0);

        let used = |port: &Port| match port.role {
            Role::Mask => width * width * port.encoding.code_size(),
            _ => port.bytes() / route.width * width,
        };
        for &chain in &route.chains {
            let (mut regions, mut ready, mut last) = (Vec::new(), vec![false; self.scratch.len()], 0);
            for call in &wiring.chains[chain] {
                for (number, &place) in call.inputs.iter().chain(&call.outputs).enumerate() {
                    let Place::Scratch(index) = place else {
                        unreachable!("a plan that pools keeps nothing")
                    };
                    let port = &wiring.scratch[index];
                    let is_given = !std::mem::replace(&mut ready[index], true) && number < call.inputs.len();
                    let values = is_given.then(|| self.input(port, &rows, &hidden)).transpose()?;
                    let codes = match &mut self.scratch[index] {
                        Some(buffer) => buffer,
                        none => none.insert(Buffer::new(port.bytes(), self.shared.as_ref())?),
                    };
                    values.inspect(|values| port.encoding.encode(values, codes));
                    regions.push(codes.region(0, used(port)));
                    last = index;
                }
            }
            self.run_chain(chain, &regions)?;
            wiring.scratch[last]
                .encoding
                .decode(self.scratch[last].as_deref().expect("an output"), &mut hidden);
        }
        Ok(hidden)
    }

    /// A table's values, with its shape.
    pub fn table(&self, name: &str) -> Result<Option<(Vec<usize>, Vec<f32>)>> {
        self.tables.tensor(name).map(|table| Ok((table.shape.to_vec(), table.floats()?))).transpose()
    }

    fn embed_texts(&self, texts: &[&Text]) -> Result<Vec<f32>> {
        let plan = self.plan();
        let (size, added) =
            (plan.hidden_size as usize, plan.pooling.as_ref().and_then(|each| each.added_rows));
        let (mut hidden, mut part) = (Vec::new(), vec![0.0; size]);
        for (position, &(id, kind)) in texts.iter().flat_map(|text| (0..).zip(*text)) {
            let more = added
                .map(|(positions, kinds)| [positions.saturating_add(position), kinds.saturating_add(kind)]);
            let start = hidden.len();
            hidden.resize(start + size, 0.0);
            for row in [id].into_iter().chain(more.into_iter().flatten()) {
                ensure!(
                    row < plan.vocabulary,
                    Pack,
                    "The pack's embedding has no row {row}. Export it again."
                );
                self.embedding.look_up(row, &mut part)?;
                hidden[start..].iter_mut().zip(&part).for_each(|(sum, value)| *sum += value);
            }
        }
        Ok(hidden)
    }

    fn input(&self, port: &Port, rows: &[(usize, usize)], hidden: &[f32]) -> Result<Vec<f32>> {
        match port.role {
            Role::Mask => {
                let both_ways = self.plan().pooling.as_ref().is_some_and(|pooling| pooling.both_ways);
                let window = port.window.map_or(usize::MAX, |window| window as usize);
                let value = |own: (usize, usize), other: (usize, usize)| {
                    let is_near = own.1.abs_diff(other.1) < window && (both_ways || other.1 <= own.1);
                    if own.0 == other.0 && is_near { 0.0 } else { MASKED }
                };
                Ok(rows.iter().flat_map(|&own| rows.iter().map(move |&other| value(own, other))).collect())
            }
            Role::Position => {
                let table =
                    self.tables.tensor(port.source.as_deref().unwrap_or_default()).expect("a checked table");
                let (columns, longest) =
                    (table.shape[1], rows.iter().map(|row| row.1 + 1).max().unwrap_or(0));
                let values = table.rows(0, longest).floats()?;
                Ok(rows.iter().flat_map(|row| &values[row.1 * columns..][..columns]).copied().collect())
            }
            _ => Ok(hidden.to_vec()),
        }
    }
}
