"""All that is settled before any weight is read: the recipe, the graphs, and what they will ask of a device."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from qnn_llama.bundle.chips import CPU
from qnn_llama.bundle.timing import route_seconds, speed_of
from qnn_llama.errors import UsageError
from qnn_llama.htp.compiler import unshared_note
from qnn_llama.model.layout import Layout, default_shapes, model_shapes, step_shapes
from qnn_llama.model.steps import widest
from qnn_llama.pipeline.forecast import forecasts
from qnn_llama.pipeline.long_contexts import fit_attention
from qnn_llama.pipeline.needs import estimate_needs
from qnn_llama.pipeline.origins import Described
from qnn_llama.pipeline.request import ExportRequest
from qnn_llama.pipeline.sizing import plan_layout
from qnn_llama.pipeline.support import check_adapters_fit, check_encoder_fits, fit_to_chip, hexagon_name
from qnn_llama.quantizers.recipes.budget import promote
from qnn_llama.quantizers.recipes.recipe import Recipe, embedding_bytes, npu_weight_bytes


class Design:
    """Making one refuses what the chips can't run. An export and its dry run have the same."""

    def __init__(
        self,
        request: ExportRequest,
        origin: Described,
        adapter_ranks: Sequence[int],
        in_embeddings: bool = False,
    ) -> None:
        """`in_embeddings`: one of those adapters changes an image encoder or per-layer embeddings."""
        self._request, self.origin, config = request, origin, origin.config
        self.recipe = origin.recipe
        for chip in sorted(request.chips, key=lambda chip: chip.hexagon):  # all get the same encodings
            self.recipe = fit_to_chip(config, self.recipe, chip, request.cache_bits)
            if config.encoder:
                check_encoder_fits(chip, self.recipe)
        sized, earlier = self.recipe, origin.earlier.layout.shapes if origin.earlier else ()
        shapes = model_shapes(config, request.contexts, request.prefill, earlier)
        cut = origin.earlier.layout.cut if origin.earlier else None
        # All of that bundle's widths may have been narrowed.
        if request.prefill is None and cut and earlier[0].context > cut.roomy_context:
            shapes = default_shapes(tuple(shape.context for shape in shapes), None)
        rank = self._adapter_rank(adapter_ranks)
        if not config.pooling:  # with every width, even if an earlier bundle had no room for one
            shapes = step_shapes(tuple(shape.context for shape in shapes), max(shapes).width)
        whole = replace(Layout.whole(config, shapes), adapter_rank=rank)
        whole = replace(whole, adapts_embeddings=self._adapts_embeddings(rank, in_embeddings))
        if origin.budget_bytes:  # calibration will say which matrices it raises
            sized = promote(config, sized, None, origin.budget_bytes)
        whole = self._fitted(whole, sized)
        self.layout, self._layout_notes = plan_layout(config, sized, whole, request.chips, request.shards)
        self.stages = forecasts(config, sized, self.layout)
        self.needs = estimate_needs(self.stages, request.chips, origin.methods)

    @property
    def cpu_bytes(self) -> int:
        """What a device holds beside the NPU's: the embedding and the position tables."""
        config = self.origin.config
        tables = self.layout.tables(config)
        return embedding_bytes(config, self.recipe) + sum(table.nbytes for table in tables.values())

    @property
    def device_bytes(self) -> int:
        """Like `npu_bytes`, on the chip that needs most."""
        chips = self._request.chips
        return self.cpu_bytes + max(sum(each.device_bytes(chip) for each in self.stages) for chip in chips)

    @property
    def npu_bytes(self) -> int:
        return max(sum(each.npu_bytes(chip) for each in self.stages) for chip in self._request.chips)

    def estimated_seconds(self) -> dict[str, float]:
        """By route, on the first NPU if there is one."""
        if not self._request.npus:
            return {}
        stages, speed = {each.stage.name: each for each in self.stages}, speed_of(self._request.npus[0])
        return route_seconds(
            self.origin.config, self.layout, speed, lambda call, graph: stages[call.stage].moved_bytes(graph)
        )

    @property
    def notes(self) -> list[str]:
        origin, shapes = self.origin, self.layout.shapes
        weights, context = npu_weight_bytes(origin.config, self.recipe.matrices), shapes[-1].context
        unshared = (unshared_note(chip, len(shapes), weights) for chip in self._request.npus)
        notes = [*origin.notes, *filter(None, unshared), *self._layout_notes]
        if self.recipe != origin.recipe and not self._request.cache_bits:
            narrow = next(chip for chip in self._request.chips if not chip.has_wide_products)
            notes.append(f"The cache has 8 bits, because {hexagon_name(narrow)} can't attend to 16.")
        images = origin.config.encoder.format if origin.config.encoder else None
        if images and images.most_tokens >= context:
            notes.append(
                f"Warning: an image takes up to {images.most_tokens} tokens, more than the context holds. "
                "Use a longer --context or a smaller --image-size."
            )
        if (pooling := origin.config.pooling) and context < pooling.max_tokens:
            notes.append(
                f"Texts are cut to {context} tokens. The model takes {pooling.max_tokens}, with --context."
            )
        if context > (trained := origin.config.max_positions):
            notes.append(f"Warning: the model was trained on {trained} positions, and may fail beyond them.")
        return notes

    def _fitted(self, whole: Layout, recipe: Recipe) -> Layout:
        """To the NPUs' memory. A bundle's graphs stay as they are unless a size or an NPU changes."""
        request, config, earlier = self._request, self.origin.config, self.origin.earlier
        asks_sizes = request.contexts or request.prefill or request.cache_bits or config.pooling
        if (
            earlier
            and not asks_sizes
            and {*earlier.socs} - {CPU.name} == {chip.name for chip in request.npus}
        ):
            contexts = sorted({shape.context for shape in earlier.layout.shapes})
            by_context = (step_shapes((each,), widest(earlier.layout.shapes, each)) for each in contexts)
            return replace(whole, shapes=tuple(chain(*by_context)), cut=earlier.layout.cut)
        return fit_attention(config, recipe, whole, request.npus, chooses_widths=request.prefill is None)

    def _adapter_rank(self, given: Sequence[int]) -> int:
        """As asked, or else what the earlier bundle and the adapters need."""
        earlier, rank = self.origin.earlier, self._request.adapter_rank
        if rank is None:
            rank = max([earlier.layout.adapter_rank if earlier else 0, *given])
        if (needed := max(given, default=0)) > rank:
            raise UsageError(f"An adapter has rank {needed}. Give --adapter-rank {needed}, or leave it out.")
        if rank and self.origin.config.limits:
            raise UsageError(
                "This model clips its matrices' outputs, which PEFT adds an adapter to afterwards. "
                "For adapters, export the unquantized model."
            )
        for chip in self._request.chips if rank else ():
            check_adapters_fit(chip, self.recipe)
        return rank

    def _adapts_embeddings(self, rank: int, needed: bool) -> bool:
        """An earlier bundle's graphs keep their inputs where they can, so that its adapters still fit."""
        config, earlier = self.origin.config, self.origin.earlier
        if earlier and earlier.layout.adapter_rank == rank and not needed:
            return earlier.layout.adapts_embeddings
        return bool(rank and (config.encoder or config.per_layer_size))
