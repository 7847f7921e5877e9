"""Writes a model's stages for the CPU: each is an ONNX model of one graph, and a file of its weights."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from safetensors import safe_open

from qnn_llama.bundle.chips import CPU
from qnn_llama.bundle.manifest import Binary, CompiledGraph, CompiledPort, Traffic, Wrapper
from qnn_llama.bundle.weights import load_weights, stage_files
from qnn_llama.cpu.lowering import Lowering, port_shape
from qnn_llama.cpu.writer import OnnxWriter
from qnn_llama.model.blocks import ANY_WIDTH, Scope
from qnn_llama.model.config import ModelConfig
from qnn_llama.model.decoder import head_graph, layers_graph
from qnn_llama.model.graph import Graph, Tensor
from qnn_llama.model.layout import Layout, Stage
from qnn_llama.model.quantized import Encoding, Weight


def write_stage(
    config: ModelConfig, layout: Layout, encodings: Mapping[str, Encoding], stage: Stage, bundle: Path
) -> Binary:
    """From the weights in the folder `bundle`, into it."""
    started, plan = time.perf_counter(), layout.plan(config).dynamic_form()
    graph, stem = dynamic_graph(config, layout, stage), f"binaries/{CPU.name}/{stage.name}"
    (bundle / stem).parent.mkdir(parents=True, exist_ok=True)
    with (bundle / f"{stem}.bin").open("wb") as file:
        weight = _weight_reader([bundle / name for name in stage_files(stage)])
        writer = OnnxWriter(file)
        (bundle / f"{stem}.onnx").write_bytes(Lowering(graph, weight, encodings, writer).model())
    (route,) = plan.heads if stage.kind == "head" else plan.steps
    most = {"rows": route.width, "slots": route.width + (0 if config.pooling else route.context)}

    def port(name: str, tensor: Tensor) -> CompiledPort:
        own = graph.ports[name]
        shape = tuple(
            most[size] if isinstance(size, str) else size for size in port_shape(graph, name, tensor)
        )
        stored = encodings[tensor.encoding_name] if own.role in ("cache", "adapter") else None
        return CompiledPort(**vars(own), shape=shape, encoding=Encoding("float32"), stored=stored)

    inputs, outputs = (port(t.name, t) for t in graph.inputs), (port(*each) for each in graph.outputs.items())
    compiled = CompiledGraph(graph.name, tuple(inputs), tuple(outputs), Traffic(0, 0, 0, 0))
    binary = Binary(CPU.name, stage, f"{stem}.bin", False, (compiled,), time.perf_counter() - started)
    return replace(binary, wrappers=(Wrapper(f"{stem}.onnx", (graph.name,)),), cpu_bytes=writer.loaded_bytes)


def dynamic_graph(config: ModelConfig, layout: Layout, stage: Stage) -> Graph:
    if stage.kind == "encoder":
        return layout.graphs(config, stage)[0]
    if stage.kind == "head":
        return head_graph(stage.name, config, stage.span, ANY_WIDTH)
    # Floats have room for a first token's huge values, so it isn't damped.
    scope = Scope(config, ANY_WIDTH, layout.shapes[-1].context, adapter_rank=layout.adapter_rank)
    scope = replace(scope, adapts_embeddings=layout.adapts_embeddings, gives_entries=not config.pooling)
    return layers_graph(stage.name, scope, stage.span)


def _weight_reader(files: list[Path]) -> Callable[[str], Weight]:
    """It holds one layer at a time."""
    homes, load = dict[str, Path](), lru_cache(1)(load_weights)
    for path in files:
        with safe_open(path, "numpy") as file:
            homes |= {key.partition(":")[0]: path for key in file.offset_keys()}
    return lambda name: load(homes[name])[name]
