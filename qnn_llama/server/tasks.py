"""What a request makes the engine's thread do: a reply for each of its prompts and choices, one after another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from qnn_llama.runner.engines.stats import Stats
from qnn_llama.runner.sampling.logprobs import Logprob
from qnn_llama.runner.sampling.options import Options
from qnn_llama.runner.session.interface import Model
from qnn_llama.runner.session.reply import Piece, Reply
from qnn_llama.server.caches import Caches
from qnn_llama.server.errors import ApiError
from qnn_llama.server.requests import ChatRequest, CompletionRequest, GenerationRequest
from qnn_llama.text.messages import checked_messages
from qnn_llama.text.tokenizer import NO_TOOLS


@dataclass(frozen=True)
class Started:
    """A choice's prompt was accepted."""

    echo: str = ""  # the text that goes before the reply
    first_token: int | None = None  # of an echoed prompt that is scored. Nothing predicts it
    scores: tuple[Logprob, ...] = ()  # of the prompt's other tokens


Event = tuple[int, Started | Piece]  # with the index of its choice
Task = Callable[[Caches], Iterator[Event]]


def chat_task(model: Model, request: ChatRequest, adapter: str | None, speculate: bool) -> Task:
    tokenizer, choices = model.tokenizer, _choices(model, request, speculate)
    messages = checked_messages([message.for_session() for message in request.messages])
    if model.system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": model.system})
    offered = request.tools if request.callable_tools() else []
    tools = [tool.model_dump(exclude_none=True) for tool in offered] or None
    if tools and not tokenizer.has_tools:
        remedy = "Leave them out, or start the server with --ignore-tools."
        raise ApiError(400, f"{NO_TOOLS} {remedy}", param="tools")
    call: dict[str, Any] = {
        "tools": tools,
        "template_args": _template_args(model, request),
        "continue_final_message": request.continues,
    }
    echo = messages[-1]["content"] if request.echo and request.continues else ""

    def run(caches: Caches) -> Iterator[Event]:
        ids = model.conversation(messages, **call, adapter=adapter).ids
        for index, options in enumerate(choices):
            session = caches.take(ids, adapter, request.cache_salt)
            session.forget_date()  # as in `ids`, though the conversation may be an old one
            stream = session.stream(messages, **call, **options)
            yield index, Started(echo)
            yield from ((index, piece) for piece in stream)

    return run


def completion_task(model: Model, request: CompletionRequest, adapter: str | None, speculate: bool) -> Task:
    tokenizer, choices = model.tokenizer, _choices(model, request, speculate)

    def encoded(prompt: str | list[int]) -> list[int]:
        plain = isinstance(prompt, str) and not request.add_special_tokens
        return model.prompt_ids(tokenizer.encode_rendered(str(prompt)) if plain else prompt)

    def run(caches: Caches) -> Iterator[Event]:
        for number, (prompt, ids) in enumerate([(each, encoded(each)) for each in request.prompt]):
            session, started = caches.take(ids, adapter, request.cache_salt), Started()
            if request.echo:
                shown = tokenizer.hidden if request.skip_special_tokens is False else ()
                started = Started(prompt if isinstance(prompt, str) else tokenizer.decode(ids, shown))
            if request.echo and request.logprobs is not None:
                started = Started(started.echo, ids[0], tuple(session.score(ids, request.logprobs)))
            empty = [Piece("", Reply("", [], "length", model.engine_name, Stats(prompt_tokens=len(ids))))]
            for index, options in enumerate(choices, number * request.n):
                stream = empty if request.max_tokens == 0 else session.stream_completion(ids, **options)
                yield index, started
                yield from ((index, piece) for piece in stream)

    return run


def _choices(model: Model, request: GenerationRequest, speculate: bool) -> list[dict[str, Any]]:
    """The options of each of a prompt's n replies."""
    generation = model.tokenizer.spec.generation
    options: dict[str, Any] = {
        "temperature": generation.sampling.get("temperature", 1.0),
        "speculate": speculate,
    }
    options |= request.options()
    if isinstance(request, ChatRequest):
        options["reasoning_budget"] = request.reasoning_budget(model.tokenizer)
    Options.parse(options, generation)  # a mistake shouldn't wait in the queue
    return [options | {"seed": None if request.seed is None else request.seed + n} for n in range(request.n)]


def _template_args(model: Model, request: ChatRequest) -> dict[str, Any]:
    tokenizer = model.tokenizer
    arguments = request.thinking_args(tokenizer)
    if request.documents:
        if not tokenizer.template_reads("documents"):
            message = "This model's chat template has no documents. Leave them out."
            raise ApiError(400, message, param="documents")
        arguments["documents"] = request.documents
    return arguments | request.chat_template_kwargs
