"""/api/embed, and the older /api/embeddings. A request with no input only loads the model."""

import asyncio
import time

import numpy as np

from engine.api import PoolingParams
from engine.server.dialects.ollama.body import OllamaEmbeddingsRequest, OllamaEmbedRequest
from engine.server.dialects.ollama.models import load
from engine.server.endpoint import Reply
from engine.server.job import Job


async def embed_all(job: Job, request: OllamaEmbedRequest) -> Reply:
    """Embed texts, in Ollama's shape. The vectors have length 1."""
    job.renames["prompt"] = "input"
    began = time.monotonic_ns()
    await load(job, request, bool(request.input))
    params = PoolingParams(
        dimensions=request.dimensions or None,
        truncate_prompt_tokens=-1 if request.truncate else None,
        cache_salt=request.cache_salt,
    )
    texts = [request.input] if isinstance(request.input, str) else request.input
    outputs = await job.embed(texts, params) if request.input else []
    vectors = [output.outputs.embedding for output in outputs]
    return {
        "model": request.model or job.model,
        "embeddings": await asyncio.to_thread(_normalized, vectors),
        "total_duration": time.monotonic_ns() - began,
        "load_duration": job.load_nanoseconds,
        "prompt_eval_count": sum(len(output.prompt_token_ids) for output in outputs),
    }


async def embed_one(job: Job, request: OllamaEmbeddingsRequest) -> Reply:
    """Embed one text, in Ollama's older shape."""
    await load(job, request, bool(request.prompt))
    if not request.prompt:
        return {"embedding": []}
    params = PoolingParams(truncate_prompt_tokens=-1, cache_salt=request.cache_salt)
    [output] = await job.embed([request.prompt], params)
    return {"embedding": output.outputs.embedding}


def _normalized(vectors: list[list[float]]) -> list[list[float]]:
    return [np.divide(vector, np.linalg.norm(vector) or 1).tolist() for vector in vectors]
