"""/v1/embeddings, /classify, /v1/rerank and /v1/score."""

import asyncio
import secrets
import time
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.api import ModelTokenizer, PoolingParams, PoolingRequestOutput, ScoringOutput
from engine.server.dialects.vllm.body import (
    ClassifyRequest,
    EmbeddingRequest,
    PairsRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from engine.server.errors import ApiError
from engine.server.job import Job, Reply
from engine.server.protocol.base import Json
from engine.server.protocol.prompts import each_prompt, engine_prompts


async def embed(job: Job, request: EmbeddingRequest) -> Reply:
    """Embed texts."""
    params = _params(job, request, "input", request.dimensions)
    if request.add_special_tokens and (tokenizer := job.service.loaded.tokenizer):
        _check_ids_are_the_models(tokenizer, each_prompt(request.input))
    prompts = engine_prompts(request.input, request.add_special_tokens, request.cache_salt)
    with job.service.room_for(len(prompts)):
        outputs = await job.service.llm.embed(prompts, pooling_params=params)
    vectors: list[Any] = [output.outputs.embedding for output in outputs]
    if request.encoding_format == "base64":
        small = len(vectors) <= 16
        vectors = _base64(vectors) if small else await asyncio.to_thread(_base64, vectors)
    items = [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(vectors)]
    return _reply(job, "embd", outputs) | _listed(items)


async def classify(job: Job, request: ClassifyRequest) -> Reply:
    """Classify texts."""
    llm, params = job.service.llm, _params(job, request, "input")
    prompts = engine_prompts(request.input, request.add_special_tokens, request.cache_salt)
    with job.service.room_for(len(prompts)):
        outputs = await llm.classify(prompts, pooling_params=params)
    items = [
        {
            "index": index,
            "label": llm.labels[probs.index(max(probs))],
            "probs": probs,
            "num_classes": len(probs),
        }
        for index, probs in enumerate(output.outputs.probs for output in outputs)
    ]
    return _reply(job, "classify", outputs) | _listed(items)


async def rerank(job: Job, request: RerankRequest) -> Reply:
    """Rank documents by how well they suit a query."""
    params = _params(job, request, "documents")
    # As in Cohere's API, a long document is cut, and never refused.
    params = replace(params, truncate_prompt_tokens=params.truncate_prompt_tokens or -1)
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    outputs = await _scores(job, request, [request.query], texts, params)
    scores = [output.outputs.score for output in outputs]
    best = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)[: request.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if request.return_documents else {})
        for index in best
    ]
    return _reply(job, "rerank", outputs) | {"results": results}


async def score(job: Job, request: ScoreRequest) -> Reply:
    """Score each document against its query, or against the one query."""
    (_, queries), (field, documents) = request.sides()
    outputs = await _scores(job, request, queries, documents, _params(job, request, field))
    items = [
        {"object": "score", "index": index, "score": output.outputs.score}
        for index, output in enumerate(outputs)
    ]
    return _reply(job, "score", outputs) | _listed(items)


async def _scores(
    job: Job, request: PairsRequest, queries: list[str], documents: list[str], params: PoolingParams
) -> list[PoolingRequestOutput[ScoringOutput]]:
    service = job.service

    async def starts(texts: list[str], tokens: int) -> list[str]:
        if not tokens:
            return texts
        # What is longer than the context is still refused, or cut, as such.
        tokenizer, tokens = service.tokenizer, min(tokens, 2 * service.llm.max_model_len)
        return await job.run(lambda: [tokenizer.start_of(text, tokens) for text in texts])

    with service.room_for(len(documents)):
        queries = await starts(queries, request.max_tokens_per_query)
        documents = await starts(documents, request.max_tokens_per_doc)
        return await service.llm.score(queries, documents, pooling_params=params)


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


def _params(
    job: Job, request: PoolingRequest, field: str, dimensions: int | None = None
) -> PoolingParams:
    job.renames["prompt"] = field
    return PoolingParams(
        dimensions=dimensions,
        use_activation=request.use_activation,
        truncate_prompt_tokens=request.truncate_prompt_tokens,
        prompt_name=request.prompt_name,
        cache_salt=request.cache_salt,
    )


def _base64(vectors: list[list[float]]) -> list[str]:
    return [b64encode(np.array(vector, "<f4").tobytes()).decode() for vector in vectors]


def _listed(items: list[Json]) -> Json:
    return {"object": "list", "created": int(time.time()), "data": items}


def _reply(job: Job, kind: str, outputs: Sequence[PoolingRequestOutput[Any]]) -> Json:
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    return {
        "id": f"{kind}-{secrets.token_hex(12)}",
        "model": job.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
