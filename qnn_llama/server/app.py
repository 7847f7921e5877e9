"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from qnn_llama.errors import QnnLlamaError
from qnn_llama.runner.session.interface import Model
from qnn_llama.server.access import authorize
from qnn_llama.server.caches import Caches, default_count
from qnn_llama.server.embeddings import Embeddings
from qnn_llama.server.errors import ApiError
from qnn_llama.server.requests import ChatRequest, CompletionRequest, GenerationRequest
from qnn_llama.server.responses import AnyResponse, ChatResponse, CompletionResponse
from qnn_llama.server.tasks import Event, Task, chat_task, completion_task
from qnn_llama.server.worker import Job, Worker

MAX_BODY_BYTES = 2 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None = None
    queue_size: int = 16
    speculate: bool = True
    caches: int | None = None  # by default, up to 4 as memory allows
    ignore_tools: bool = False


class Api:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._names = list(dict.fromkeys([settings.name, *model.adapters]))
        self._created = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()
        self.worker = Worker(Caches(model, settings.caches or default_count(model)), settings.queue_size)
        self.embeddings = Embeddings(model, settings.name, settings.queue_size)

    async def health(self) -> dict[str, Any]:
        return {"status": "ok"}

    async def embed(self, http: Request) -> Response:
        return JSONResponse(await self.embeddings.embed(await _body(http, MAX_BODY_BYTES)))

    async def rerank(self, http: Request) -> Response:
        return JSONResponse(await self.embeddings.rerank(await _body(http, MAX_BODY_BYTES)))

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self._names]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "qnn-llama"}
        context = max(shape.context for shape in self._model.plan.shapes)
        return card | {"engine": self._model.engine_name, "max_model_len": context}

    async def chat(self, http: Request) -> Response:
        self._model.plan.check_generates("This route")
        limit = MAX_BODY_BYTES_WITH_IMAGES if self._model.plan.images else MAX_BODY_BYTES
        request = ChatRequest.parse(await _body(http, limit))
        if self._settings.ignore_tools:
            if request.must_call:
                raise ApiError(400, "With --ignore-tools, this server calls no tool.", param="tool_choice")
            request.tools = []
        name, adapter = self._choose(request)
        task = chat_task(self._model, request, adapter, self._settings.speculate)
        return await self._respond(http, ChatResponse(request, name, self._model), task)

    async def complete(self, http: Request) -> Response:
        self._model.plan.check_generates("This route")
        request = CompletionRequest.parse(await _body(http, MAX_BODY_BYTES))
        name, adapter = self._choose(request)
        task = completion_task(self._model, request, adapter, self._settings.speculate)
        return await self._respond(http, CompletionResponse(request, name, self._model), task)

    def _choose(self, request: GenerationRequest) -> tuple[str, str | None]:
        """The model's name and its adapter. Where there are adapters, a misspelt one mustn't get the base."""
        if not (request.model and self._model.adapters):
            return self._names[0], None
        self._check_name(request.model)
        return request.model, request.model if request.model in self._model.adapters else None

    def _check_name(self, name: str) -> None:
        if name not in self._names:
            raise ApiError(404, f"This server has only {', '.join(self._names)}.", "model_not_found", "model")

    async def _respond(self, http: Request, response: AnyResponse, task: Task) -> Response:
        job = Job(task)
        self.worker.submit(job)
        watcher = asyncio.create_task(self._abandon_on_disconnect(http, job))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        events = job.events()
        # A prompt that doesn't fit fails here, while a stream can still get a status.
        opening = response.chunks(*await anext(events))
        if response.request.stream:
            return StreamingResponse(_stream(opening, events, response), media_type="text/event-stream")
        async for event in events:
            response.chunks(*event)
        return JSONResponse(response.whole())

    async def _abandon_on_disconnect(self, http: Request, job: Job) -> None:
        """The server also reports a disconnect once the response is complete, so this always ends."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self.worker.abandon(job)


def create_server(model: Model, settings: Settings) -> uvicorn.Server:
    api = Api(model, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        api.worker.close()
        api.embeddings.close()

    async def check_access(http: Request) -> None:
        authorize(http.headers, settings.api_key)

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(check_access)], openapi_url=None)
    app.get("/v1/models")(api.models)
    app.get("/v1/models/{name}")(api.model)
    app.post("/v1/chat/completions")(api.chat)
    app.post("/v1/completions")(api.complete)
    app.post("/v1/embeddings")(api.embed)
    app.post("/v1/rerank")(api.rerank)
    app.get("/health")(api.health)
    for kind in (QnnLlamaError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))


async def _body(http: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for part in http.stream():
            body += part
            if len(body) > limit:
                raise ApiError(413, f"The request is over {limit:,} bytes. Send a shorter one.")
    except ClientDisconnect:
        raise ApiError(400, "The request was cut short.") from None
    return bytes(body)


async def _stream(
    opening: list[dict[str, Any]], events: AsyncIterator[Event], response: AnyResponse
) -> AsyncIterator[str]:
    def line(data: dict[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    for chunk in opening:
        yield line(chunk)
    try:
        async for event in events:
            for chunk in response.chunks(*event):
                yield line(chunk)
    except ApiError as error:
        yield line(error.body())
        return
    if (options := response.request.stream_options) and options.include_usage:
        yield line(response.usage_chunk())
    yield "data: [DONE]\n\n"


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = (
            "GET /health, GET /v1/models, and POST /v1/chat/completions, completions, embeddings and rerank"
        )
        error = ApiError(error.status_code, f"{error.detail}. This server has {routes}.")
    failure = ApiError.of(error)
    headers = {"Retry-After": "1"} if failure.status == 429 else None
    return JSONResponse(failure.body(), failure.status, headers)
