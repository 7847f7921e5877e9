"""qnn-llama serve: the OpenAI API."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from qnn_llama.cli.commands.run import (
    AnyEngine,
    Bundle,
    Context,
    KvUpdater,
    Power,
    ProviderOption,
    Serial,
    Speculate,
    Threads,
)
from qnn_llama.cli.inputs import read_provider_options
from qnn_llama.cli.output import MovedCheckpoint, loaded


def serve(
    bundle: Bundle,
    engine: AnyEngine = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs --api-key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(envvar="QNN_LLAMA_API_KEY", help="The bearer token that clients must send.")
    ] = None,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait. The rest get a 429.")] = 16,
    caches: Annotated[
        int | None,
        typer.Option(
            min=1, max=256, help="Conversations that stay cached.", show_default="4, as memory allows"
        ),
    ] = None,
    ignore_tools: Annotated[
        bool, typer.Option("--ignore-tools", help="Drop the tools that a client sends unasked.")
    ] = False,
    kv_updater: KvUpdater = "smart_mask",
    speculate: Speculate = True,
    serial: Serial = None,
    power: Power = None,
    provider_option: ProviderOption = None,
    threads: Threads = None,
    context: Context = None,
    checkpoint: MovedCheckpoint = None,
) -> None:
    """Serve a model over the OpenAI API."""
    from qnn_llama.server.access import bind, check_address
    from qnn_llama.server.app import Settings, create_server

    check_address(host, api_key)
    settings = Settings(Path(bundle).resolve().name, api_key, queue, speculate, caches, ignore_tools)
    for_npu = {"serial": serial, "power": power, "provider_options": read_provider_options(provider_option)}
    with (
        bind(host, port) as listener,
        loaded(
            bundle, engine, kv_updater, context=context, checkpoint=checkpoint, threads=threads, **for_npu
        ) as model,
    ):
        server = create_server(model, settings)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        listener.listen()  # first, as a script may connect as soon as it reads the address
        print(f"Serving {settings.name} on the {model.engine_name} engine at {url}", file=sys.stderr)
        server.run([listener])
