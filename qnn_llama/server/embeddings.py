"""The routes of an embedding model and of a reranker: OpenAI's /v1/embeddings, and vLLM's /v1/rerank."""

import asyncio
import base64
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qnn_llama.runner.embedding.embedder import Encoded
from qnn_llama.runner.session.interface import Model
from qnn_llama.server.errors import ApiError

MAX_TEXTS = 2048  # as OpenAI's
Texts = Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    user: str | None = None
    prompt_name: str | None = None


class _Embeddings(_Request):
    input: Texts | str
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None


class _Rerank(_Request):
    query: str
    documents: Texts
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = True


Request = TypeVar("Request", bound=_Request)


class Embeddings:
    def __init__(self, model: Model, name: str, queue_size: int) -> None:
        self._model, self._name, self._room = model, name, queue_size + 1
        self._worker = ThreadPoolExecutor(1, "engine")

    async def embed(self, body: bytes) -> dict[str, Any]:
        request, pooling = _parse(_Embeddings, body), self._model.plan.pooling
        if pooling and request.dimensions not in (None, pooling.dimensions):
            raise ApiError(400, f"This model gives {pooling.dimensions} dimensions.", param="dimensions")
        result = await self._encode(
            [request.input] if isinstance(request.input, str) else request.input, request
        )
        data = []
        for index, (vector, cut) in enumerate(zip(result.vectors, result.cut, strict=True)):
            as_bytes = request.encoding_format == "base64"
            embedding = (
                base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_bytes else vector.tolist()
            )
            data.append({"object": "embedding", "index": index, "embedding": embedding, "cut_tokens": cut})
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens))
        return {"object": "list", "model": self._name, "data": data, "usage": usage}

    async def rerank(self, body: bytes) -> dict[str, Any]:
        request = _parse(_Rerank, body)
        result = await self._encode(request.documents, request, request.query)
        scores = result.vectors[:, 0].tolist()
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
        results = [
            {"index": index, "relevance_score": scores[index], "cut_tokens": result.cut[index]}
            | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
            for index in order
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens))
        return {"id": f"rerank-{uuid.uuid4().hex}", "model": self._name, "results": results, "usage": usage}

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    async def _encode(self, texts: list[str], request: _Request, query: str | None = None) -> Encoded:
        if not self._room:
            raise ApiError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
        self._room -= 1
        try:
            work = partial(self._model.encode, texts, query=query, prompt_name=request.prompt_name)
            return await asyncio.wrap_future(self._worker.submit(work))
        finally:
            self._room += 1


def _parse(kind: type[Request], body: bytes) -> Request:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0]) if fault["loc"] else None
        remedy = " Give text, not token ids." * (name == "input")
        raise ApiError(400, f"{name or 'The body'}: {fault['msg']}.{remedy}", param=name) from None
