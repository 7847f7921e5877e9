"""The compiler's own time estimate for one of our layers, beside the formula that `show` uses.

uv run scripts/bench_time.py
uv run scripts/bench_time.py llama-3.2-1b --bits 4 --contexts 4096 --widths 1 16 32 64 128 256
uv run scripts/bench_time.py llama-3.2-1b --bits 4 --contexts 4096 --widths 128 --by-op

The compiler gives a time only for chips such as QCS9100, and only to ONNX Runtime. So the layer's QNN ops are
written as a quantized ONNX model, which ONNX Runtime turns back into those ops. 4-bit weights have no blocks here.
"""

import argparse
import csv
import os
import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import onnxruntime_qnn as plugin
from onnx import helper

from qnn_llama.bundle.chips import find_chip
from qnn_llama.bundle.timing import Speed
from qnn_llama.htp.lowering import ChannelScales, Lowering, QnnOp, QnnTensor
from qnn_llama.model.blocks import Scope
from qnn_llama.model.config import Layer, ModelConfig, Rope
from qnn_llama.model.decoder import layers_graph
from qnn_llama.model.graph import Tensor
from qnn_llama.model.quantized import Encoding, Matrix
from qnn_llama.quantizers.calibration.encodings import SYMMETRIC, kind_of

# Hidden size, MLP size, heads, key heads and head size. The formula was fitted to the first two.
SHAPES = {
    "smollm2-135m": (576, 1536, 9, 3, 64),
    "llama-3.2-1b": (2048, 8192, 32, 8, 64),
    "qwen2.5-0.5b": (896, 4864, 14, 2, 64),
    "llama-3.2-3b": (3072, 8192, 24, 8, 128),
}
QCS9100_GB_S = 45.3  # what the compiler assumes
_ELEMENTWISE = {"ElementWiseAdd": "Add", "ElementWiseSubtract": "Sub", "ElementWiseMultiply": "Mul"}


class OnnxModel:
    """Each op stands between DequantizeLinear and QuantizeLinear nodes, which ONNX Runtime folds into it."""

    def __init__(self, ops: list[QnnOp]) -> None:
        self._nodes, self._constants = [], []
        for op in ops:
            for result, output in zip(self._op(op), op.outputs, strict=True):
                inputs = [result, *self._scale(output)]
                self._nodes.append(helper.make_node("QuantizeLinear", inputs, [output.name]))
        tensors = {tensor.name: tensor for op in ops for tensor in (*op.inputs, *op.outputs)}.values()
        ports = defaultdict(list)
        for tensor in tensors:
            dtype = helper.np_dtype_to_tensor_dtype(tensor.dtype)
            ports[tensor.kind].append(helper.make_tensor_value_info(tensor.name, dtype, tensor.shape))
        graph = helper.make_graph(
            self._nodes, "layer", ports["APP_WRITE"], ports["APP_READ"], self._constants
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
        self.bytes = model.SerializeToString()

    def _op(self, op: QnnOp) -> list[str]:
        inputs, parameters = [self._real(tensor) for tensor in op.inputs], op.parameters
        match op.type:
            case "Conv2d":  # ONNX has channels first. These transposes cancel those that ONNX Runtime adds
                (x,) = self._node("Transpose", inputs[:1], perm=[0, 3, 1, 2])
                (y,) = self._node("Conv", [self._rounded(x, op.inputs[0]), inputs[1]], kernel_shape=[1, 1])
                return self._node("Transpose", [self._rounded(y, op.outputs[0])], perm=[0, 2, 3, 1])
            case "RmsNorm":
                return self._node("RMSNormalization", inputs, axis=-1, epsilon=float(parameters["epsilon"]))
            case "Split":
                axis = int(parameters["axis"])
                sizes = self._constant(np.array([part.shape[axis] for part in op.outputs]))
                return self._node("Split", [*inputs, sizes], len(op.outputs), axis=axis)
            case "Reshape":
                return self._node("Reshape", [*inputs, self._constant(np.array(op.outputs[0].shape))])
            case "Transpose":
                return self._node("Transpose", inputs, perm=parameters["perm"].tolist())
            case "Concat" | "Softmax":
                return self._node(op.type, inputs, axis=int(parameters["axis"]))
            case "Convert":
                return inputs
        return self._node(_ELEMENTWISE.get(op.type, op.type), inputs)

    def _real(self, tensor: QnnTensor) -> str:
        if isinstance(encoding := tensor.encoding, ChannelScales):
            dtype = ml_dtypes.int4 if encoding.bits == 4 else np.int8
            codes = tensor.data.transpose(3, 2, 0, 1).astype(dtype)
            parts = codes, encoding.scales, np.zeros(len(encoding.scales), dtype)
            return self._node("DequantizeLinear", [*map(self._constant, parts)], axis=0)[0]
        codes = self._constant(tensor.data) if tensor.kind == "STATIC" else tensor.name
        return self._node("DequantizeLinear", [codes, *self._scale(tensor)])[0]

    def _rounded(self, name: str, like: QnnTensor) -> str:
        codes = self._node("QuantizeLinear", [name, *self._scale(like)])
        return self._node("DequantizeLinear", [*codes, *self._scale(like)])[0]

    def _scale(self, tensor: QnnTensor) -> list[str]:
        scale = self._constant(np.array(tensor.encoding.scale, np.float32))
        return [scale, self._constant(np.array(tensor.encoding.zero_point, tensor.dtype))]

    def _constant(self, values: np.ndarray) -> str:
        self._constants.append(onnx.numpy_helper.from_array(values, f"constant_{len(self._constants)}"))
        return self._constants[-1].name

    def _node(self, kind: str, inputs: list[str], count: int = 1, **attributes: Any) -> list[str]:
        outputs = [f"node_{len(self._nodes)}_{number}" for number in range(count)]
        self._nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        return outputs


def compiler_estimate(ops: list[QnnOp]) -> tuple[float, int]:
    """Seconds and bytes on QCS9100."""
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    with tempfile.TemporaryDirectory() as folder:
        options, profile = onnxruntime.SessionOptions(), Path(folder, "profile.csv")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", f"{folder}/layer.onnx")
        settings = {
            "backend_path": plugin.get_qnn_htp_path(),
            "htp_graph_finalization_optimization_mode": "3",
        }
        settings |= {"soc_model": "77", "htp_arch": "73", "vtcm_mb": "8"}
        settings |= {"profiling_level": "detailed", "profiling_file_path": str(profile)}
        options.add_provider_for_devices(devices[:1], settings)
        onnxruntime.InferenceSession(OnnxModel(ops).bytes, options, enable_fallback=False)
        events = {row[-1]: int(row[2]) for row in list(csv.reader(profile.read_text().splitlines()))[1:]}
    assert not events["Missing Ops (Number of Ops with no Costs associated)"]
    transfers = ("Input Fill", "Intermediate Fill", "Intermediate Spill", "Output Spill")
    return events["Simulated (Accelerator exec time us)"] / 1e6, sum(events[name] for name in transfers)


def print_each_op(ops: list[QnnOp]) -> None:
    """The compiler times only whole graphs. So each op is a graph here, and pays for reading and writing memory."""
    alike = defaultdict(list)
    for op in ops:
        if op.type not in ("Reshape", "Split", "Concat"):
            alike[op.type, tuple(tensor.shape for tensor in op.inputs)].append(op)
    for (kind, shapes), (op, *others) in alike.items():
        inputs = [each if each.kind == "STATIC" else replace(each, kind="APP_WRITE") for each in op.inputs]
        outputs = [replace(each, kind="APP_READ") for each in op.outputs]
        seconds, moved = compiler_estimate([replace(op, inputs=inputs, outputs=outputs)])
        times = f"{seconds * 1e6:.0f} us each, where its bytes take {moved / QCS9100_GB_S / 1e3:.0f}"
        print(f"  {1 + len(others)} x {kind} {' '.join(map(str, shapes))}: {times}", flush=True)


def compare(shape: str, bits: int, context: int, width: int, by_op: bool) -> float:
    sizes = SHAPES[shape]
    config = ModelConfig("llama", 64, *sizes, context, 1e-5, (Rope(sizes[-1]),), (Layer(),))
    random = np.random.default_rng(0)
    graph = layers_graph("layer", Scope(config, width, context, heads_apart=True), range(1))
    weights = {
        name: Matrix(random.integers(0, 8, size, np.int8), np.full(size[0], 1e-3, np.float32), bits)
        if len(size) == 2
        else np.ones(size, np.float32)
        for name, size in config.layer_shapes(0).items()
    }

    def encoding(tensor: Tensor) -> Encoding:
        """As in the schemes: a 4-bit model has an 8-bit cache."""
        dtype = "uint8" if tensor.region == "cache" and bits == 4 else "uint16"
        if (kind := kind_of(tensor.quantity)) in ("softmax", "sigmoid"):
            return Encoding(dtype, 2**-16)
        return Encoding.covering(-8, 8, dtype, symmetric=kind in SYMMETRIC)

    encodings = {tensor.encoding_name: encoding(tensor) for tensor in graph.tensors()}
    ops = Lowering(weights, encodings, find_chip("SM8550")).lower(graph)
    seconds, moved = compiler_estimate(ops)
    formula = Speed(QCS9100_GB_S).graph_seconds(graph, moved)
    cells = (shape, f"{bits} bits", f"context {context}", f"width {width}", f"{moved / 1e6:.1f} MB")
    times = (f"compiler {seconds * 1e6:.0f} us", f"formula {formula / seconds - 1:+.0%}")
    print(*cells, *times, sep=" | ", flush=True)
    if by_op:
        print_each_op(ops)
    return abs(formula / seconds - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES)[2:], help=", ".join(SHAPES))
    parser.add_argument("--bits", nargs="+", type=int, choices=(4, 8), default=[4, 8])
    parser.add_argument("--contexts", nargs="+", type=int, default=[1024, 4096])
    parser.add_argument("--widths", nargs="+", type=int, default=[1, 128])
    parser.add_argument("--by-op", action="store_true")
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    cases = product(options.shapes, options.bits, options.contexts, options.widths)
    errors = [compare(*case, options.by_op) for case in cases]
    print(f"The formula is off by {np.mean(errors):.0%} on average, and by {max(errors):.0%} at most.")


if __name__ == "__main__":
    main()
