//! Works out once which memory each graph input and output uses, and refuses a description by which any
//! step could read or write outside that memory.

use std::collections::{HashMap, HashSet};

use super::stats::Cost;
use crate::files::description::{Binary, Description, Graph, GraphName, Plan, Port, Role, Sequence, Update};
use crate::files::encoding::Encoding;
use crate::files::image_format::ImageFormat;
use crate::files::tensors::{Dtype, TensorFile};
use crate::{Result, ensure, error};

// Far above any model's sizes, and low enough that no product of three overflows.
const MAX_SIZE: u32 = 1 << 20;
const MAX_PORT_BYTES: usize = 1 << 31;

/// Where a port's memory is, by its index among the scratch buffers, the caches, the states or the adapter's tensors.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Scratch(usize),
    Cache(usize),
    State(usize),
    Adapter(usize),
}

pub struct Call {
    pub binary: usize,
    pub graph: usize,
    pub inputs: Vec<Place>,
    pub outputs: Vec<Place>,
}

impl Call {
    pub fn graph<'a>(&self, binaries: &'a [Binary]) -> &'a Graph {
        &binaries[self.binary].graphs[self.graph]
    }
}

/// Calls that a back end runs in one go. Each call's hidden input is the hidden output of the one before.
pub type Chain = Vec<Call>;

/// A step of one width and context, or the head at one width.
#[derive(Default)]
pub struct Route {
    pub width: usize,
    pub context: usize,
    pub chains: Vec<usize>,
    /// For each cache and then each state, where its output goes.
    pub kept: Vec<Option<Place>>,
    pub cost: Cost,
}

#[derive(Default)]
pub struct Wiring {
    pub chains: Vec<Chain>,
    pub steps: Vec<Route>,
    /// From the narrowest to the widest.
    pub heads: Vec<Route>,
    pub encoder: Option<Route>,
    /// The ports that need a buffer. The NPU registers a shared buffer with one shape, so widths share none.
    pub scratch: Vec<Port>,
    pub adapter_ports: Vec<Port>,
    /// Of the caches, then of the states: in memory, and once they are saved.
    pub kept_encodings: Vec<(Encoding, Encoding)>,
}

impl Wiring {
    pub fn new(description: &Description, tables: &TensorFile) -> Result<Self> {
        let plan = &description.plan;
        check_plan(plan)?;
        let encodings = vec![None; plan.kept().count()];
        let mut builder =
            Builder { description, tables, wiring: Wiring::default(), places: HashMap::new(), encodings };
        let steps = plan.steps.iter().map(|step| builder.route(step)).collect::<Result<_>>()?;
        let mut heads: Vec<_> = plan.heads.iter().map(|head| builder.route(head)).collect::<Result<_>>()?;
        heads.sort_by_key(|head| head.width);
        let encoder = plan.images.as_ref().map(|format| builder.encoder(format)).transpose()?;
        let kept_encodings = builder.encodings.into_iter().flatten().collect();
        let wiring = Self { steps, heads, encoder, kept_encodings, ..builder.wiring };

        let shapes: HashSet<_> = wiring.steps.iter().map(|step| (step.width, step.context)).collect();
        let widest = |context| shapes.iter().filter(|shape| shape.1 == context).map(|shape| shape.0).max();
        let narrows = shapes.iter().all(|a| shapes.iter().all(|b| a.1 > b.1 || widest(a.1) >= widest(b.1)));
        let drafts =
            plan.draft_width().is_none_or(|width| shapes.iter().all(|it| widest(it.1) >= Some(width)));
        ensure!(narrows && drafts, Pack, "a context lacks one of the widths");
        // A graph that is loaded and never opened would stay in ONNX Runtime's pool, for another model to get.
        let mut called: Vec<_> =
            wiring.chains.iter().flatten().map(|call| (call.binary, call.graph)).collect();
        called.sort_unstable();
        let binaries = description.binaries.iter().enumerate();
        let all = binaries.flat_map(|(b, binary)| (0..binary.graphs.len()).map(move |g| (b, g)));
        ensure!(called.into_iter().eq(all), Pack, "the plan doesn't call each graph once");
        Ok(wiring)
    }
}

fn check_plan(plan: &Plan) -> Result<()> {
    let mut sizes = vec![plan.vocabulary, plan.hidden_size];
    sizes.extend(plan.embedding_size);
    sizes.extend(plan.caches.iter().flat_map(|cache| [cache.heads, cache.size]));
    sizes.extend(plan.caches.iter().flat_map(|cache| [cache.window, cache.slots]).flatten());
    sizes.extend(plan.states.iter().flat_map(|state| state.shape));
    sizes.extend(plan.steps.iter().flat_map(|step| [step.width, step.context]));
    sizes.extend(plan.heads.iter().map(|head| head.width));
    ensure!(sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)), Pack, "a size is 0 or over {MAX_SIZE}");
    ensure!(plan.caches.iter().all(|cache| matches!(cache.axis, 2 | 3)), Pack, "a cache has no such axis");
    ensure!(plan.embedding_size() >= plan.hidden_size as usize, Pack, "its embedding is too narrow");
    let mut rings = plan.caches.iter().filter(|cache| cache.slots.is_some());
    ensure!(rings.all(|ring| ring.window.is_some()), Pack, "a ring has no window");
    let has_rings = plan.caches.iter().any(|cache| cache.slots.is_some());
    ensure!(!(plan.dynamic && has_rings), Pack, "a dynamic plan has a ring");
    ensure!(plan.heads.iter().all(|head| head.context == 0), Pack, "a head has a context");
    let pools = plan.pooling.is_some();
    ensure!(
        !plan.steps.is_empty() && plan.heads.is_empty() == pools,
        Pack,
        "it lacks its layers or its head"
    );
    let is_plain = plan.kept().count() == 0 && plan.images.is_none() && plan.embedding_size.is_none();
    ensure!(!pools || is_plain, Pack, "it pools, and keeps something between steps");
    Ok(())
}

fn check_port(port: &Port) -> Result<()> {
    let (name, Encoding { scale, zero_point, .. }) = (&port.name, port.encoding);
    let usable = scale.is_normal() && scale > 0.0 && (scale * 1e6).is_finite() && zero_point.abs() <= 65536.0;
    ensure!(usable, Pack, "{name} has no usable quantization scale");
    ensure!((1..=MAX_PORT_BYTES).contains(&port.bytes()), Pack, "{name} is empty or too large");
    Ok(())
}

struct Builder<'a> {
    description: &'a Description,
    tables: &'a TensorFile,
    wiring: Wiring,
    places: HashMap<String, Place>,
    encodings: Vec<Option<(Encoding, Encoding)>>,
}

impl<'a> Builder<'a> {
    fn find(&self, name: &GraphName) -> Result<(usize, usize, &'a Graph)> {
        let binaries = &self.description.binaries;
        let found = binaries.iter().position(|binary| binary.stage.name() == name.stage).and_then(|binary| {
            let graph = binaries[binary].graphs.iter().position(|graph| graph.name == name.graph)?;
            Some((binary, graph, &binaries[binary].graphs[graph]))
        });
        found.ok_or_else(|| error!(Pack, "it lacks the graph {} of {}", name.graph, name.stage))
    }

    fn estimated_seconds(&self, route: &str) -> f64 {
        self.description.estimated_seconds.get(route).copied().unwrap_or_default()
    }

    /// The calls make one chain if the pack has a wrapper of them all, which gives them one spill buffer.
    fn route(&mut self, sequence: &Sequence) -> Result<Route> {
        let (width, context) = (sequence.width as usize, sequence.context as usize);
        let mut route = Route { width, context, kept: vec![None; self.encodings.len()], ..Route::default() };
        route.cost.estimated_seconds = self.estimated_seconds(&sequence.name);
        let (mut chained, mut hidden, mut graphs) = (false, None, Vec::new());
        for name in &sequence.calls {
            let (binary, index, graph) = self.find(name)?;
            let names = sequence.calls.iter().map(|call| &call.graph);
            chained |= self.description.binaries[binary].wrapper(names).is_some();
            let mut call = Call { binary, graph: index, inputs: Vec::new(), outputs: Vec::new() };
            for port in &graph.inputs {
                let place = self.place(port, &route, None)?;
                let passed = hidden.filter(|_| port.role == Role::Hidden);
                let fits = passed.is_none_or(|(_, encoding)| encoding == port.encoding);
                ensure!(fits, Pack, "the graphs disagree about the encoding of {}", port.name);
                call.inputs.push(passed.map_or(place, |(earlier, _)| earlier));
            }
            if hidden.is_none() {
                route.chains.push(self.wiring.chains.len());
                self.wiring.chains.push(Vec::new());
            }
            for port in &graph.outputs {
                let place = self.place(port, &route, Some(binary))?;
                call.outputs.push(place);
                if matches!(port.role, Role::Cache | Role::State) {
                    route.kept[self.kept_number(port)?] = Some(place);
                }
                if chained && port.role == Role::Hidden {
                    hidden = Some((place, port.encoding));
                }
            }
            self.wiring.chains.last_mut().expect("a chain").push(call);
            route.cost += Cost { ddr_bytes: graph.traffic.bytes(), estimated_seconds: 0.0 };
            graphs.push(graph);
        }
        self.check_whole(&graphs, &route)?;
        Ok(route)
    }

    /// Each graph of the image encoder has one output, which is the next one's only input but an adapter.
    fn encoder(&mut self, format: &ImageFormat) -> Result<Route> {
        format.check()?;
        let (plan, mut count) = (&self.description.plan, format.input_size());
        let mut route = Route { width: format.tile_tokens, ..Route::default() };
        route.cost.estimated_seconds = self.estimated_seconds("tile");
        for name in &plan.encoder {
            let (binary, index, graph) = self.find(name)?;
            let own: Vec<_> = graph.inputs.iter().filter(|port| port.role != Role::Adapter).collect();
            let (&[input], [output]) = (&own[..], &graph.outputs[..]) else {
                return Err(error!(Pack, "a graph of the image encoder hasn't one input and one output"));
            };
            check_port(input).and(check_port(output))?;
            ensure!(input.count() == count, Pack, "the shape of {} doesn't suit its role", input.name);
            count = output.count();
            let [given, made] = [input, output].map(|port| {
                self.wiring.scratch.push(port.clone());
                Place::Scratch(self.wiring.scratch.len() - 1)
            });
            let inputs = graph.inputs.iter().map(|port| match port.role {
                Role::Adapter => self.place(port, &route, None),
                _ => Ok(given),
            });
            let (inputs, outputs) = (inputs.collect::<Result<_>>()?, vec![made]);
            route.chains.push(self.wiring.chains.len());
            self.wiring.chains.push(vec![Call { binary, graph: index, inputs, outputs }]);
            route.cost += Cost { ddr_bytes: graph.traffic.bytes(), estimated_seconds: 0.0 };
        }
        let whole = !route.chains.is_empty() && count == route.width * plan.hidden_size as usize;
        ensure!(whole && format.token < plan.vocabulary, Pack, "its image encoder doesn't suit its decoder");
        Ok(route)
    }

    /// `writer` is the binary whose output the port is, or None for an input.
    fn place(&mut self, port: &Port, route: &Route, writer: Option<usize>) -> Result<Place> {
        let (plan, name) = (&self.description.plan, &port.name);
        let (input, head, width) = (writer.is_none(), route.context == 0, route.width);
        check_port(port)?;
        let source = port.source.as_deref().unwrap_or_default();
        let mut place = None;
        let count = match port.role {
            Role::Hidden if input || !head => width * plan.hidden_size as usize,
            Role::Mask if input && plan.pooling.is_some() => width * width,
            Role::Valid | Role::Embedding | Role::Adapter if plan.pooling.is_some() => 0,
            Role::Mask if input && !head && port.window != Some(0) && port.slots != Some(0) => {
                width * (port.slots.map_or(route.context, |slots| slots as usize) + width)
            }
            Role::Valid if input && !head => width,
            Role::Embedding if input && !head => {
                let columns = port.columns.filter(|&(_, stop)| stop as usize <= plan.embedding_size());
                width * columns.map_or(0, |(start, stop)| (start..stop).len())
            }
            Role::Position if input && !head => width * self.table_columns(source, route.context)?,
            Role::Logits if !input && head => port.count().next_multiple_of(width),
            Role::Adapter if input => port.count(),
            Role::Cache if !head => {
                let number = self.kept_number(port)?;
                place = (input || plan.dynamic).then_some(Place::Cache(number));
                let cache = &plan.caches[number];
                let tokens = if place.is_some() { cache.slots_at(route.context) } else { width };
                cache.heads as usize * cache.size as usize * tokens
            }
            Role::Entries if input && !head => {
                let Some(Place::Scratch(index)) = route.kept[self.kept_number(port)?] else {
                    return Err(error!(Pack, "no earlier graph gives what {name} takes"));
                };
                place = Some(Place::Scratch(index));
                self.wiring.scratch[index].count()
            }
            Role::State if !head => {
                let index = self.kept_number(port)? - plan.caches.len();
                place = input.then_some(Place::State(index));
                let state = &plan.states[index];
                let per_row = state.count() / state.shape[2] as usize;
                let whole = input || state.update == Update::Replace;
                if whole { state.count() } else { per_row.saturating_mul(width) }
            }
            _ => return Err(error!(Pack, "the role of {name} doesn't suit its graph")),
        };
        ensure!(port.count() == count, Pack, "the shape of {name} doesn't suit its role");
        if let Some(place) = place {
            return Ok(place);
        }
        let Port { role, window, first_id, slots, columns, shape, encoding, .. } = port;
        let content = format!(
            "{role:?} {source:?} {window:?} {first_id:?} {slots:?} {columns:?} {shape:?} {encoding:?} {writer:?}"
        );
        Ok(*self.places.entry(content).or_insert_with(|| {
            let (ports, place): (_, fn(usize) -> Place) = match role {
                Role::Adapter => (&mut self.wiring.adapter_ports, Place::Adapter),
                _ => (&mut self.wiring.scratch, Place::Scratch),
            };
            ports.push(port.clone());
            place(ports.len() - 1)
        }))
    }

    /// The number of the port's cache or state. Codes are copied between its ports as they are.
    fn kept_number(&mut self, port: &Port) -> Result<usize> {
        let (plan, name) = (&self.description.plan, &port.name);
        let number = plan.kept().position(|kept| Some(kept) == port.source.as_deref());
        let number = number.filter(|&number| (number < plan.caches.len()) != (port.role == Role::State));
        let number = number.ok_or_else(|| error!(Pack, "{name} belongs to no cache or state"))?;
        let own = (port.encoding, port.stored.unwrap_or(port.encoding));
        ensure!(
            *self.encodings[number].get_or_insert(own) == own,
            Pack,
            "the graphs disagree about the encoding of {name}"
        );
        Ok(number)
    }

    fn table_columns(&self, name: &str, context: usize) -> Result<usize> {
        let (table, long) = (self.tables.tensor(name), self.tables.tensor(&format!("{name}:long")));
        let table = table.filter(|table| {
            table.dtype == Dtype::F32
                && matches!(*table.shape, [rows, (1..)] if rows >= context)
                && long.is_none_or(|long| (long.dtype, long.shape) == (table.dtype, table.shape))
        });
        Ok(table.ok_or_else(|| error!(Pack, "the table {name} lacks positions"))?.shape[1])
    }

    /// Each call takes the hidden state, and together they write every cache and state, or every logit.
    fn check_whole(&self, graphs: &[&Graph], route: &Route) -> Result<()> {
        let plan = &self.description.plan;
        let hidden = |ports: &[Port]| ports.iter().filter(|port| port.role == Role::Hidden).count();
        let passes =
            |graph: &&Graph| hidden(&graph.inputs) == 1 && hidden(&graph.outputs) == route.context.min(1);
        ensure!(!graphs.is_empty() && graphs.iter().all(passes), Pack, "a graph lacks its hidden state");
        let outputs = graphs.iter().flat_map(|graph| &graph.outputs);
        if route.context > 0 {
            ensure!(route.kept.iter().all(Option::is_some), Pack, "a step leaves out a cache or a state");
            return Ok(());
        }
        let mut next = 0;
        for port in outputs {
            ensure!(port.first_id.map(|id| id as usize) == Some(next), Pack, "the head's logits have a gap");
            next += port.count() / route.width;
        }
        ensure!(next == plan.vocabulary as usize, Pack, "the head doesn't cover the vocabulary");
        Ok(())
    }
}
