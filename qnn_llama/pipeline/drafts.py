"""A draft model: exported like any other, for the same chips and contexts, into a folder of the bundle."""

import shutil
from pathlib import Path

from tokenizers import Tokenizer

from qnn_llama.bundle import Bundle, is_bundle
from qnn_llama.bundle.manifest import DRAFT_FOLDER, MANIFEST
from qnn_llama.bundle.timing import usual_seconds
from qnn_llama.errors import UsageError
from qnn_llama.files import user_path
from qnn_llama.model.blocks import CACHE
from qnn_llama.model.decoder import model_states
from qnn_llama.model.layout import Layout
from qnn_llama.model.steps import StepShape
from qnn_llama.pipeline.design import Design
from qnn_llama.pipeline.origins import Described
from qnn_llama.pipeline.request import ExportRequest, QuantizationRequest
from qnn_llama.quantizers.recipes.recipe import cache_bytes, npu_weight_bytes

_HIGHEST_COST = 0.5


def draft_request(
    request: ExportRequest, origin: Described, layout: Layout, output: Path
) -> ExportRequest | None:
    """A bundle keeps the draft model that it has, and a checkpoint is quantized in the model's own scheme."""
    model = request.draft
    if model is None and is_bundle(user_path(request.model)) and (kept := Bundle(request.model).draft):
        model = str(kept.path)
    if not model:
        return None
    quantized = is_bundle(user_path(model))
    like_the_model = QuantizationRequest(ptq=origin.ptq, calib=request.quantization.calib)
    return ExportRequest(
        model=model,
        chips=request.chips,
        quantization=QuantizationRequest() if quantized else like_the_model,
        output=output,
        contexts=tuple(shape.context for shape in layout.shapes),
        prefill=None if layout.cut and request.prefill is None else max(layout.shapes).width,
        adapter_rank=0,
        image_size=None if quantized else 0,
        draft="",
        is_draft=True,
    )


def check_can_draft(draft: Described, model: Described, layout: Layout) -> None:
    for each in (model, draft):
        if model_states(each.config):
            raise UsageError(
                f"{each.name} has layers with a state, which a draft model doesn't support. "
                "Leave --draft out."
            )
    if max(layout.shapes).width == 1:
        raise UsageError(
            "With --prefill 1 no graph is wide enough to check drafts. Leave it out, or --draft."
        )
    if model.tokenizer and draft.tokenizer:  # a dry run may have only a config
        specs = (model.tokenizer, draft.tokenizer)
        ours, theirs = (Tokenizer.from_str(spec.tokenizer_json).get_vocab() for spec in specs)
        # A fine-tune may add tokens of its own at the end.
        if differing := [token for token, number in theirs.items() if ours.get(token) != number]:
            raise UsageError(
                f"{draft.name} can't draft for {model.name}: their tokenizers differ in {len(differing)} tokens, "
                f"such as {min(differing)!r}. Give --draft a smaller model of the same family."
            )
    if (cost := _bytes_share(draft, model, layout)) >= _HIGHEST_COST:
        raise UsageError(
            f"{draft.name} reads {cost:.0%} as many bytes as {model.name}, so drafting with it would be slower "
            "than without. Give --draft a much smaller model, or leave it out."
        )


def draft_cost(draft: Design, model: Design) -> float:
    """The time of a call that reads a tree, over the model's. A CPU's goes by its bytes."""

    def seconds(design: Design) -> float:
        plan, estimated = design.layout.plan(design.origin.config), design.estimated_seconds()
        step = plan.step(StepShape(plan.draft_width or 1, plan.steps[0].context))
        return usual_seconds(plan, estimated, step)

    if not model.estimated_seconds():
        return _bytes_share(draft.origin, model.origin, model.layout)
    # Between very small models the ratio is that of a call's fixed cost, which the formula is least sure of.
    return min(_HIGHEST_COST, seconds(draft) / seconds(model))


def _bytes_share(draft: Described, model: Described, layout: Layout) -> float:
    def step_bytes(origin: Described) -> int:
        recipe, plan = origin.recipe, Layout.whole(origin.config, layout.shapes).plan(origin.config)
        weights = npu_weight_bytes(origin.config, recipe.matrices)
        return weights + cache_bytes(plan, recipe.activations[CACHE], layout.shapes[0].context)

    return step_bytes(draft) / step_bytes(model)


def place_draft(source: Path, bundle: Path) -> None:
    """Only what export wrote: an emulator's twin or a user's files stay behind."""
    for name in (MANIFEST, *Bundle(source).manifest.files):
        (bundle / DRAFT_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, bundle / DRAFT_FOLDER / name)
