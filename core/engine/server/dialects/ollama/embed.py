"""Ollama's /api/embed, and the older /api/embeddings."""

import asyncio
import time

import numpy as np

from engine.server.dialects.ollama.body import OllamaEmbeddingsRequest, OllamaEmbedRequest
from engine.server.dialects.vllm.body import EmbeddingRequest
from engine.server.dialects.vllm.pooling import embed
from engine.server.job import Job, Reply
from engine.server.protocol.base import Json


async def ollama_embed(job: Job, request: OllamaEmbedRequest) -> Reply:
    """Embed texts, in Ollama's shape. The vectors have length 1."""
    began = time.monotonic_ns()
    vectors, tokens = await _embed(job, request)
    return {
        "model": request.model or job.model,
        "embeddings": await asyncio.to_thread(_normalized, vectors),
        "total_duration": time.monotonic_ns() - began,
        "load_duration": 0,
        "prompt_eval_count": tokens,
    }


async def ollama_embeddings(job: Job, request: OllamaEmbeddingsRequest) -> Reply:
    """Embed one text, in Ollama's older shape."""
    one = OllamaEmbedRequest(input=request.prompt)
    one.cache_salt = request.cache_salt
    vectors, _ = await _embed(job, one)
    return {"embedding": vectors[0] if vectors else []}


async def _embed(job: Job, request: OllamaEmbedRequest) -> tuple[list[list[float]], int]:
    """The vectors, and the count of tokens. A request with no input only loads the model."""
    if not request.input:
        return [], 0
    fields: Json = {"input": request.input, "dimensions": request.dimensions or None}
    fields["truncate_prompt_tokens"] = -1 if request.truncate else None
    asked = EmbeddingRequest.parse(fields)
    asked.cache_salt = request.cache_salt
    reply = await embed(job, asked)
    assert isinstance(reply, dict)
    return [item["embedding"] for item in reply["data"]], reply["usage"]["prompt_tokens"]


def _normalized(vectors: list[list[float]]) -> list[list[float]]:
    return [np.divide(vector, np.linalg.norm(vector) or 1).tolist() for vector in vectors]
