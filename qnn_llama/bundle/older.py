"""Turns the manifests of older formats into today's. No other module knows how they differ.

A bundle of format 1 has no plan and no roles. One of format 2, and a pack of format 1, may have a rough head: a
smaller matrix that found the likely ids, for the CPU to score from the whole head's rows. The binaries of
all these lack the limits that htp/lowering.py puts on the inputs of float16 ops.
"""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from safetensors.numpy import load_file

from qnn_llama.errors import BundleError
from qnn_llama.model.config import Layer, ModelConfig
from qnn_llama.model.layout import Layout, Stage
from qnn_llama.model.plan import Call, Plan, Route
from qnn_llama.model.quantized import Encoding
from qnn_llama.model.steps import Floats, StepShape
from qnn_llama.text.generation_config import usable_generation
from qnn_llama.text.spec import Generation

Content = dict[str, Any]  # a manifest's JSON

OBSOLETE_IN_BUNDLE = re.compile(
    r"(draft/)?(tables\.safetensors|weights/rough_head\.safetensors"
    r"|binaries(/[A-Z][A-Z0-9]+)?/(rough_\d+_\d+\.bin|(layers|head|rough|encoder)_\d+_\d+\.pte))"
)
OBSOLETE_IN_PACK = re.compile(r"(draft/)?(head\.safetensors|[A-Z][A-Z0-9]+/rough_\d+_\d+\.bin)")
_SCORING_TABLES = ("logit_levels", "logit_steps")


class _FirstLayout(Layout):
    """The binaries of format 1 repeat their graphs' names, and a sliding window's cache spans the context."""

    def plan(self, config: ModelConfig) -> Plan:
        def renamed(route: Route) -> Route:
            return replace(route, calls=tuple(Call(call.stage, route.name) for call in route.calls))

        plan = super().plan(config)
        caches = tuple(replace(cache, window=None, slots=None) for cache in plan.caches)
        steps, heads = tuple(map(renamed, plan.steps)), tuple(map(renamed, plan.heads))
        return replace(plan, caches=caches, steps=steps, heads=heads)


def converted_bundle(content: Content) -> Content:
    """encodings.json keeps a rough head's entries, because the fingerprint covers that file."""
    if content["format_version"] == 1:
        config = TypeAdapter(ModelConfig).validate_python(content["config"])
        layout = _FirstLayout(**vars(TypeAdapter(Layout).validate_python(content["layout"])))
        for stage, binary in zip(layout.stages, content["binaries"], strict=True):
            ports, shared = layout.graphs(config, stage)[0].ports, len(binary["graphs"]) > 1
            binary |= {"soc": content["soc"], "file": f"binaries/{stage.name}.bin", "shared_weights": shared}
            for port in (port for graph in binary["graphs"] for port in graph["inputs"] + graph["outputs"]):
                port |= asdict(ports[port["name"]])
        content |= {"layout": layout, "plan": layout.plan(config)}
    is_half = set(content["quantization"]["activations"].values()) == {"float16"}
    parts = (content["config"], content["config"].get("encoder") or {})
    used = (str(part.get(key)) for part in parts for key in ("activation", "connector_activation"))
    has_half_gelu = is_half and any(activation.startswith("gelu") for activation in used)
    faulty = bool(content["binaries"]) and (has_half_gelu or _has_half_decays(content))
    return _converted(content, OBSOLETE_IN_BUNDLE) | {"faulty_binaries": faulty}


def check_convertible(folder: Path, content: Content) -> None:
    """Of an older pack, which has no weights to compile its layers from."""
    if _has_half_decays(content):
        raise BundleError(
            f"{folder} has an earlier release's binaries of linear attention, which can give NaN, and a pack can't "
            "be compiled again. Run `qnn-llama upgrade BUNDLE` on its bundle, or export the model anew, and pack that."
        )


def _has_half_decays(content: Content) -> bool:
    """Only linear attention has a state that each step replaces."""
    states = TypeAdapter(Plan).validate_python(content["plan"]).states
    replaced = {state.name for state in states if state.update == "replace"}
    ports = (
        port for binary in content["binaries"] for graph in binary["graphs"] for port in graph["outputs"]
    )
    return any(port.get("source") in replaced and port["encoding"]["dtype"] == "float16" for port in ports)


def converted_pack(content: Content) -> Content:
    """If the plan is left with no head, `recovered_head` tells what to compile."""
    return _converted(content, OBSOLETE_IN_PACK)


def _converted(content: Content, obsolete: re.Pattern[str]) -> Content:
    generation = TypeAdapter(Generation).validate_python(content["chat"].get("generation", {}))
    return content | {
        "binaries": [binary for binary in content["binaries"] if binary["stage"]["kind"] != "rough"],
        "files": {name: record for name, record in content["files"].items() if not obsolete.fullmatch(name)},
        "chat": content["chat"] | {"generation": usable_generation(generation)[0]},
    }


@dataclass(frozen=True)
class RecoveredHead:
    """What it takes to compile the whole head of a pack that has only a rough one."""

    config: ModelConfig  # only what the head reads is the model's
    layout: Layout  # with no shards
    encodings: dict[str, Encoding]
    weights: Path
    position_tables: dict[str, Floats]  # the pack's tables, without those that the CPU scored with


def recovered_head(content: Content, soc: str, file: Callable[[str], Path]) -> RecoveredHead:
    """`file` gives one of the pack's files, checked. The folder of `soc` must be there."""
    plan = content["plan"]
    rough = [b for b in content["binaries"] if b["stage"]["kind"] == "rough" and b["soc"] == soc]
    graph, tables = rough[0]["graphs"][0], load_file(file("tables.safetensors"))
    ports = {port["role"]: Encoding(**port["encoding"]) for port in graph["inputs"] + graph["outputs"]}
    levels, (_, scale, zero_point) = (tables.pop(name) for name in _SCORING_TABLES)
    hidden, query, logits = ports["hidden"], ports["query"], Encoding("uint16", float(scale), int(zero_point))
    cap, capped = _soft_cap(logits, levels)
    normed = query if hidden.dtype == "uint16" else Encoding.covering(*query.bounds, "uint8")
    encodings = {
        "layers.0.output@residual": hidden,
        "final_norm@residual": normed,
        "final_norm@head": query,
        "logits@head": logits,
    }
    config = ModelConfig(
        family="",
        vocab_size=plan["vocabulary"],
        hidden_size=plan["hidden_size"],
        intermediate_size=0,
        num_heads=0,
        num_kv_heads=0,
        head_dim=0,
        max_positions=0,
        norm_eps=_norm_epsilon(file(rough[0]["file"])),
        ropes=(),
        layers=(Layer(),),
        logit_softcap=cap,
    )
    shapes = tuple(StepShape(step["width"], step["context"]) for step in plan["steps"])
    heads = tuple(Stage("head", binary["stage"]["start"], binary["stage"]["stop"]) for binary in rough)
    return RecoveredHead(
        config=config,
        layout=Layout(shapes, shards=(), heads=heads),
        encodings=encodings | capped,
        weights=file("head.safetensors"),
        position_tables=tables,
    )


def _norm_epsilon(binary: Path) -> float:
    """Only the rough head's binary has it: as a float32 of few digits, alone in a constant's 256 bytes."""
    blocks = np.fromfile(binary, np.uint32, binary.stat().st_size // 256 * 64).reshape(-1, 64)
    lone = blocks[~blocks[:, 1:].any(axis=1), 0].view(np.float32)
    found = {float(f"{x:.3g}") for x in lone if 1e-15 < x < 1e-2 and np.float32(f"{x:.3g}") == x}
    if len(found) != 1:
        raise BundleError(
            f"The final norm's epsilon can't be read from {binary.name}, so the head can't be compiled from this "
            "pack. Make the pack again from its bundle, with `qnn-llama pack BUNDLE --for app -o PACK`."
        )
    return found.pop()


def _soft_cap(logits: Encoding, levels: Floats) -> tuple[float | None, dict[str, Encoding]]:
    """The cap and its ops' encodings. `levels` has cap * tanh(x / cap), rounded, for each code x of `logits`."""
    uncapped = logits.decode(np.arange(len(levels)))
    if np.allclose(levels, uncapped, rtol=0, atol=logits.scale / 4):
        return None, {}
    caps = np.arange(1, 401) / 2
    cap = float(min(caps, key=lambda cap: np.abs(cap * np.tanh(uncapped / cap) - levels).sum()))
    # Each level is a multiple of the output's scale, and so is the least difference between their gaps.
    gaps = np.diff(np.unique(levels).astype(np.float64))
    differences = np.diff(np.unique([0, *gaps]))
    multiples = np.rint(gaps / differences[differences > gaps.min() / 64].min())
    scale = float(np.float32(gaps.sum() / multiples.sum()))
    middle = round(float(levels.min() + levels.max()) / 2 / scale)
    return cap, {
        "capped_logits.shrunk@head": replace(logits, scale=float(np.float32(logits.scale / cap))),
        "capped_logits.tanh@head": Encoding("uint16", 2 / 65536, 32768),
        "capped_logits@head": Encoding("uint16", scale, 32768 - middle),
    }
