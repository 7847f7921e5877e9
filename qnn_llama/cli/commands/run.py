"""qnn-llama run: one answer, or a chat."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from qnn_llama.cli.inputs import (
    existing_file,
    read_pairs,
    read_piped,
    read_provider_options,
    read_schema,
    read_template_args,
    read_tools,
)
from qnn_llama.cli.output import Lines, MovedCheckpoint, loaded
from qnn_llama.errors import UsageError
from qnn_llama.files import user_path

Bundle = Annotated[
    str, typer.Argument(help="A bundle or a pack, here or on the hub; or a checkpoint for --engine float.")
]
Engine = Annotated[str, typer.Option(help="float, sim, cpu, htp or adb.")]
AnyEngine = Annotated[
    str | None,
    typer.Option(help="float, sim, cpu, htp, adb or npu.", show_default="sim; for a pack npu, or else cpu"),
]
KvUpdater = Annotated[Literal["smart_mask", "shift_pointer"], typer.Option(help="How the cache is updated.")]
Serial = Annotated[str | None, typer.Option(help="The device for --engine adb, if there are several.")]
Power = Annotated[
    str | None,
    typer.Option(help="The NPU's performance mode during a reply, such as balanced.", show_default="burst"),
]
ProviderOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="For ONNX Runtime's QNN plugin. May be repeated."),
]
Threads = Annotated[int | None, typer.Option(help="For the cpu engine.", show_default="the fast cores")]
Context = Annotated[int | None, typer.Option(help="The context length, when running a checkpoint.")]
Speculate = Annotated[
    bool, typer.Option(help="Verify several drafted tokens a call. On an NPU the text is the same.")
]


TemplateArgs = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=JSON", help="For the chat template, such as enable_thinking=false. May be repeated."
    ),
]


def _sampling(text: str, default: str | bool = False, **more: Any) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel="Sampling", **more)


def _form(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="The reply's form")


def run(
    bundle: Bundle,
    prompt: Annotated[str | None, typer.Argument(help="Without one: a chat, or what is piped in.")] = None,
    engine: AnyEngine = None,
    kv_updater: KvUpdater = "smart_mask",
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    adapter: Annotated[str | None, typer.Option(help="The name of one of the bundle's adapters.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image for the first message. May be repeated.")
    ] = None,
    template_arg: TemplateArgs = None,
    tools: Annotated[Path | None, typer.Option(help="A JSON file of tools, in OpenAI's form.")] = None,
    tool_choice: Annotated[
        str | None, typer.Option(help="auto, none, required, or the name of the tool to call.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_new_tokens: Annotated[int | None, _sampling("The longest reply.")] = None,
    temperature: Annotated[
        float | None, _sampling("0 always takes the likeliest token.", "the model's, or 0")
    ] = None,
    top_k: Annotated[int | None, _sampling("Keep this many tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this probability.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, discourages tokens seen so far.")] = None,
    frequency_penalty: Annotated[
        float | None, _sampling("Lowers a token's logit each time it is said.")
    ] = None,
    presence_penalty: Annotated[float | None, _sampling("Lowers a token's logit once it is said.")] = None,
    logit_bias: Annotated[
        list[str] | None, _sampling("Add to a token's logit. May be repeated.", metavar="ID=NUMBER")
    ] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _form("End the reply at this text. May be repeated.")] = None,
    schema: Annotated[Path | None, _form("A JSON schema file that replies must follow.")] = None,
    choice: Annotated[list[str] | None, _form("One of the only replies allowed. Repeat it.")] = None,
    regex: Annotated[str | None, _form("A regular expression that replies must match.")] = None,
    reasoning_budget: Annotated[int | None, _form("Close the reasoning after this many tokens.")] = None,
    logprobs: Annotated[int | None, _form("With --json: each token's logprob, and this many others.")] = None,
    keep_special_tokens: Annotated[bool, _form("Print special tokens too.", "--keep-special-tokens")] = False,
    speculate: Speculate = True,
    overflow: Annotated[
        Literal["error", "slide"] | None,
        typer.Option(help="When the context is full. A chat slides; one answer is an error."),
    ] = None,
    session: Annotated[Path | None, typer.Option(help="Resume from this file, and save to it.")] = None,
    serial: Serial = None,
    power: Power = None,
    provider_option: ProviderOption = None,
    threads: Threads = None,
    context: Context = None,
    checkpoint: MovedCheckpoint = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each reply as a JSON object.")] = False,
) -> None:
    """Answer a prompt, or chat."""
    from qnn_llama.cli.chat import Chat
    from qnn_llama.cli.terminal import Terminal
    from qnn_llama.runner.sampling.options import Options
    from qnn_llama.runner.session import saved

    options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": stop,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
        "logit_bias": read_pairs(logit_bias, "--logit-bias", "198=-100"),
        "json_schema": read_schema(schema) if schema else None,
        "choice": choice or None,
        "regex": regex,
        "reasoning_budget": reasoning_budget,
        "logprobs": logprobs,
        "skip_special_tokens": not keep_special_tokens,
        "speculate": speculate,
        "tool_choice": tool_choice,
    }
    # Mistakes are found before the model loads, which can take minutes.
    template_args, offered = read_template_args(template_arg), read_tools(tools) if tools else None
    Options.parse(options).callable(offered)
    images = [existing_file(path) for path in image or []]
    chat_only = {
        "--system": system is not None,
        "--template-arg": template_arg,
        "--tools": tools,
        "--image": image,
    }
    if raw and (flag := next((flag for flag, given in chat_only.items() if given), None)):
        raise UsageError(f"--raw has no chat template, which {flag} needs. Leave one of them out.")
    if logprobs is not None and not as_json:
        raise UsageError("Only --json prints logprobs. Add it, or leave out --logprobs.")
    if session:
        saved.check_writable(session := user_path(session))
    if prompt is None and not sys.stdin.isatty():
        prompt = read_piped().removesuffix("\n") if raw else read_piped().rstrip()
    if prompt is not None and not (prompt if raw else prompt.strip()):
        raise UsageError("The prompt is empty. Give one as an argument, or pipe one in.")

    for_npu = {"serial": serial, "power": power, "provider_options": read_provider_options(provider_option)}
    with loaded(
        bundle, engine, kv_updater, context=context, checkpoint=checkpoint, threads=threads, **for_npu
    ) as model:
        overflow = overflow or ("slide" if prompt is None else "error")
        open_session = partial(model.session, system, overflow, template_args=template_args)
        conversation = open_session(adapter=adapter)
        if session and session.exists():
            conversation.restore(session)
            if system is not None and {"role": "system", "content": system} not in conversation.messages:
                raise UsageError(f"{session} has another system prompt. Leave out --system, or start anew.")
        defaults = model.tokenizer.spec.generation.sampling
        if taken := [f"{name} {value}" for name, value in defaults.items() if options[name] is None]:
            Lines().note(f"[From the model's generation_config.json: {', '.join(taken)}.]")
        chat = Chat(conversation, options, raw, as_json, session, offered, images)
        if prompt is None:
            Terminal(chat, model.tokenizer, open_session).interact(model.engine_name)
        elif chat.answer(prompt).finish_reason == "cancelled":
            raise typer.Exit(130)
