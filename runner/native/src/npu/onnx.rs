//! Wraps graphs of context binaries as an ONNX model, in memory: one EPContext node for each call of a chain.
//!
//! The field numbers are those of onnx.proto.

use std::path::Path;

use crate::engines::wiring::Chain;
use crate::files::description::{Binary, Port};
use crate::files::encoding::DataType;

/// An input or output of the model, and the index of its memory among the chain's regions.
pub struct Value {
    pub name: String,
    pub region: usize,
    pub shape: Vec<i64>,
    pub dtype: DataType,
}

pub struct Model {
    pub bytes: Vec<u8>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

/// `folder` is the one that the binaries' files are named from.
pub fn wrap(binaries: &[Binary], chain: &Chain, folder: &Path) -> Model {
    let (mut graph, mut inputs, mut outputs) =
        (Message::default().text(2, "qnn_llama"), Vec::new(), Vec::new());
    let mut written = Vec::new();
    let mut region = 0;
    for (number, call) in chain.iter().enumerate() {
        let (binary, ports) = (&binaries[call.binary], call.graph(binaries));
        let (mut node, mut renames) = (Message::default(), String::new());
        let places = call.inputs.iter().chain(&call.outputs);
        for (index, (port, place)) in ports.inputs.iter().chain(&ports.outputs).zip(places).enumerate() {
            let is_input = index < ports.inputs.len();
            let passed =
                written.iter().find(|(earlier, _)| is_input && earlier == place).map(|(_, name)| name);
            // Shards repeat port names, which one ONNX graph may not.
            let own = if number == 0 { port.name.clone() } else { format!("call_{number}_{}", port.name) };
            let name = passed.cloned().unwrap_or(own);
            if name != port.name {
                renames += &format!("{name}={};", port.name);
            }
            node = node.text(if is_input { 1 } else { 2 }, &name);
            if passed.is_none() {
                graph = graph.message(if is_input { 11 } else { 12 }, value_info(&name, port));
                let shape = port.shape.iter().map(|&size| size.into()).collect();
                let value = Value { name: name.clone(), region, shape, dtype: port.encoding.dtype };
                if is_input { &mut inputs } else { &mut outputs }.push(value);
            }
            if !is_input {
                written.push((*place, name));
            }
            region += 1;
        }
        let file = binary.file.strip_prefix(folder).unwrap_or(&binary.file);
        node = (node.text(3, &ports.name).text(4, "EPContext").text(7, "com.microsoft"))
            .message(5, number_attribute("embed_mode", 0))
            .message(5, number_attribute("main_context", 1))
            .message(5, text_attribute("source", "QNN"))
            .message(5, text_attribute("ep_cache_context", &file.to_string_lossy()))
            .message(5, text_attribute("io_name_overrides", &renames))
            // The plugin gives the nodes of one model a single spill buffer, of the largest of these sizes.
            .message(5, number_attribute("max_size", binary.spill_buffer_bytes));
        graph = graph.message(1, node);
    }
    let opset = |domain, version| Message::default().text(1, domain).number(2, version);
    let model =
        Message::default().number(1, 10).message(8, opset("", 21)).message(8, opset("com.microsoft", 1));
    Model { bytes: model.message(7, graph).0, inputs, outputs }
}

fn value_info(name: &str, port: &Port) -> Message {
    let element = match port.encoding.dtype {
        DataType::Uint8 => 2,
        DataType::Uint16 => 4,
        DataType::Float16 => 10,
    };
    let dimension = |&size: &u32| Message::default().number(1, size.into());
    let shape =
        port.shape.iter().map(dimension).fold(Message::default(), |shape, size| shape.message(1, size));
    let tensor = Message::default().number(1, element).message(2, shape);
    Message::default().text(1, name).message(2, Message::default().message(1, tensor))
}

fn number_attribute(name: &str, value: u64) -> Message {
    Message::default().text(1, name).number(3, value).number(20, 2)
}

fn text_attribute(name: &str, value: &str) -> Message {
    Message::default().text(1, name).text(4, value).number(20, 3)
}

/// A protobuf message, field by field.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn text(self, field: u64, text: &str) -> Self {
        self.message(field, Self(text.into()))
    }

    fn message(mut self, field: u64, inner: Self) -> Self {
        self = self.varint(field << 3 | 2).varint(inner.0.len() as u64);
        self.0.extend(inner.0);
        self
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }
}
