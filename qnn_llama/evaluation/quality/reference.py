"""Finds the checkpoint that a bundle is measured against."""

from dataclasses import replace
from pathlib import Path

from qnn_llama.bundle import Bundle
from qnn_llama.checkpoint import Checkpoint, open_checkpoint
from qnn_llama.errors import CheckpointError, UsageError


def source_checkpoint(bundle: Bundle, given: str | Path | None = None) -> Checkpoint:
    """The checkpoint that the bundle was made from: where it was then, or at `given` if it has moved."""
    source = bundle.manifest.source
    params, tokenizer = (
        Path(f) if f and Path(f).exists() else None for f in (source.params_file, source.tokenizer_file)
    )
    try:
        checkpoint = open_checkpoint(
            given or source.name,
            params=params,
            tokenizer=tokenizer,
            image_size=source.image_size,
            base=_unless_gone(source.base),
        )
    except CheckpointError as error:
        if given:
            raise
        raise CheckpointError(
            f"This needs the checkpoint that the bundle was made from; name it with --checkpoint. {error}"
        ) from error
    same_weights = checkpoint.fingerprint == source.fingerprint
    same_multipliers = source.multipliers in (None, checkpoint.multipliers)
    if not (
        same_weights and same_multipliers and checkpoint.config == replace(bundle.config, rotated_keys=False)
    ):
        raise CheckpointError(
            f"{checkpoint.name} doesn't hold the model that {bundle.path.name} was exported from. "
            "Name that with --checkpoint, or export again."
        )
    return checkpoint


def _unless_gone(model: str | None) -> str | None:
    return None if model and Path(model).is_absolute() and not Path(model).exists() else model


def check_adapter_name(bundle: Bundle, name: str | None) -> None:
    if name is not None and name not in (names := bundle.adapters.checksums()):
        remedy = f"Choose from {', '.join(names)}, or add" if names else "Add"
        raise UsageError(f"{bundle.path.name} has no adapter {name!r}. {remedy} it with `qnn-llama adapt`.")


def float_checkpoint(bundle: Bundle, given: str | Path | None, adapter: str | None) -> Checkpoint:
    """What the bundle stands for: its checkpoint or, with an adapter, that adapter's PEFT folder."""
    if adapter is None:
        return source_checkpoint(bundle, given)
    check_adapter_name(bundle, adapter)
    facts = bundle.adapters.metadata(adapter)
    remedy = f"Name the PEFT folder that the adapter {adapter} was made from with --checkpoint"
    try:
        merged = open_checkpoint(
            given or facts.get("source", adapter),
            image_size=bundle.manifest.source.image_size,
            base=source_checkpoint(bundle, _unless_gone(facts["base"])) if "base" in facts else None,
        )
    except CheckpointError as error:
        raise CheckpointError(f"{remedy}. {error}") from error
    if merged.fingerprint != facts["source_fingerprint"]:
        raise CheckpointError(f"{merged.name} has other weights. {remedy}, or run `qnn-llama adapt` again.")
    return merged
