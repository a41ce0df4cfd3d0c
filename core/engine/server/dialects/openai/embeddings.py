"""/v1/embeddings."""

import asyncio
from base64 import b64encode
from typing import Any, Literal

import numpy as np

from engine.inputs.tokenizer import ModelTokenizer
from engine.server.endpoint import Reply
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.pooling import Count, InputsRequest, listed, pooled
from engine.server.protocol.prompts import each_prompt


class EmbeddingRequest(InputsRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


async def embed(job: Job, request: EmbeddingRequest) -> Reply:
    """Embed texts."""
    job.renames["prompt"] = "input"
    inputs, params = each_prompt(request.input), request.params(request.dimensions)
    if request.add_special_tokens and (tokenizer := job.service.loaded.tokenizer):
        _check_ids_are_the_models(tokenizer, inputs)
    outputs = await job.embed(inputs, params, request.add_special_tokens)
    vectors: list[Any] = [output.outputs.embedding for output in outputs]
    if request.encoding_format == "base64":
        small = len(vectors) <= 16
        vectors = _base64(vectors) if small else await asyncio.to_thread(_base64, vectors)
    items = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)]
    return pooled(job.model, "embd", outputs) | listed(items)


def _check_ids_are_the_models(tokenizer: ModelTokenizer, inputs: list[str | list[int]]) -> None:
    """Clients made for OpenAI send the ids of its tokenizer, which mean nothing to this model."""
    if not (lists := [(i, ids) for i, ids in enumerate(inputs) if ids and isinstance(ids, list)]):
        return
    first, last = tokenizer.around_text()
    for index, ids in lists:
        if not (first or last) or ids[: len(first)] != first or ids[len(ids) - len(last) :] != last:
            raise ApiError(
                f"Input {index} is token ids that lack this model's special tokens, so they may be "
                "another tokenizer's. Send text: with LangChain's OpenAIEmbeddings, set "
                "`check_embedding_ctx_length=False`. If they are this model's own ids, set "
                "`add_special_tokens` to false.",
                "input",
            )


def _base64(vectors: list[list[float]]) -> list[str]:
    return [b64encode(np.array(vector, "<f4").tobytes()).decode() for vector in vectors]
