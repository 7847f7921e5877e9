"""Turns a prompt and a reply's options into the parts of a turn. Whatever is wrong with them is found here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qnn_llama.errors import ContextOverflow, UsageError
from qnn_llama.model.steps import Pick
from qnn_llama.runner.engines.prefiller import Prefiller
from qnn_llama.runner.engines.sequence import Stepper
from qnn_llama.runner.sampling.constraint import Guide
from qnn_llama.runner.sampling.grammar import Grammar
from qnn_llama.runner.session.conversation import Conversation
from qnn_llama.runner.session.generation import Turn
from qnn_llama.runner.session.generator import TokenGenerator
from qnn_llama.runner.session.reply import Options
from qnn_llama.runner.session.reply_text import Transcript
from qnn_llama.runner.speculation.draft_model import DraftModel
from qnn_llama.runner.speculation.drafts import Drafter
from qnn_llama.text.messages import image_keys

if TYPE_CHECKING:
    from qnn_llama.runner.session.model import Model


@dataclass(frozen=True)
class TurnSetup:
    model: "Model"
    stepper: Stepper
    prefiller: Prefiller
    drafter: Drafter
    slides: bool
    cancelled: Callable[[], bool]
    draft_model: DraftModel | None

    def begin(self, prompt: Conversation | list[int], given: dict[str, Any]) -> Turn:
        model, tokenizer = self.model, self.model.tokenizer
        options = Options.parse(given, tokenizer.spec.generation)
        if asked := options.logit_bias.keys() - tokenizer.spec.generation.logit_bias.keys():
            model.checked_ids(asked)
        if isinstance(prompt, Conversation):
            ids, phase, preceding = prompt.ids, prompt.first_phase, prompt.ids if prompt.continues else []
            if phase == "start" and options.constrained and not tokenizer.conventions.reasoning.expected:
                phase = "answer"  # or any model could escape its constraint by writing the tag
        elif options.reasoning_budget is not None:
            raise UsageError("Plain text has no reasoning, so leave out reasoning_budget, or use chat.")
        else:
            ids, phase, preceding = prompt, "answer", prompt
        has_tools = isinstance(prompt, Conversation) and bool(prompt.tools)
        pick = Pick(options.sampling(), vocabulary=min(tokenizer.size, model.engine.plan.vocabulary))
        grammar = Grammar(model.token_trie, options) if options.constrained else None
        guide = Guide(tokenizer, pick, options, grammar, phase)
        drafter = self.drafter if options.speculate else None
        turn = Turn(
            TokenGenerator(
                self.stepper, self.prefiller, pick, drafter, guide, self.cancelled, self.draft_model
            ),
            Transcript(tokenizer, options, phase, has_tools, preceding),
            prompt,
            tokenizer.stop_ids,
            options.max_new_tokens or self._default_limit(len(ids)),
            self.slides,
        )
        if not turn.make_room():
            messages = turn.conversation.messages if turn.conversation else []
            raise overflow_error(len(turn.ids), self.stepper.capacity, messages)
        model.checked_ids(turn.ids)
        return turn

    def _default_limit(self, prompt_tokens: int) -> int:
        capacity, total = self.stepper.capacity, self.model.tokenizer.spec.generation.max_length
        if not total or total >= capacity:
            return capacity
        if prompt_tokens >= total:
            raise UsageError(
                f"The prompt comes to {prompt_tokens} tokens, and the model's generation_config.json sets "
                f"max_length to {total}. Give max_new_tokens, which overrides it."
            )
        return total - prompt_tokens


def overflow_error(tokens: int, capacity: int, messages: list[dict[str, Any]]) -> ContextOverflow:
    roles = [message["role"] for message in messages]
    remedy = "Shorten the message or the system prompt" if "system" in roles else "Shorten it"
    if image_keys(messages):
        remedy = "Give fewer images, export with a smaller --image-size"
    elif roles.count("user") > 1:
        remedy = "Shorten the message, drop earlier turns (overflow slide does that)"
    return ContextOverflow(
        f"The prompt comes to {tokens} tokens, and the context holds {capacity}. "
        f"{remedy}, or export a larger --context."
    )
