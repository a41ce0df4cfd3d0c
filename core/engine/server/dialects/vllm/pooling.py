"""/classify, /v1/rerank and /v1/score."""

from dataclasses import replace

from engine.server.dialects.vllm.body import RerankRequest, ScoreRequest
from engine.server.endpoint import Reply
from engine.server.job import Job
from engine.server.protocol.pooling import InputsRequest, listed, pooled
from engine.server.protocol.prompts import each_prompt


async def classify(job: Job, request: InputsRequest) -> Reply:
    """Classify texts."""
    job.renames["prompt"] = "input"
    inputs = each_prompt(request.input)
    outputs = await job.classify(inputs, request.params(), request.add_special_tokens)
    items = [
        {
            "index": index,
            "label": job.service.llm.labels[probs.index(max(probs))],
            "probs": probs,
            "num_classes": len(probs),
        }
        for index, probs in enumerate(output.outputs.probs for output in outputs)
    ]
    return pooled(job.model, "classify", outputs) | listed(items)


async def rerank(job: Job, request: RerankRequest) -> Reply:
    """Rank documents by how well they suit a query."""
    job.renames["prompt"] = "documents"
    # As in Cohere's API, a long document is cut, and never refused.
    params = replace(request.params(), truncate_prompt_tokens=request.truncate_prompt_tokens or -1)
    texts = [each if isinstance(each, str) else each.text for each in request.documents]
    outputs = await job.score([request.query], texts, params, request.most_tokens)
    scores = [output.outputs.score for output in outputs]
    best = sorted(range(len(texts)), key=scores.__getitem__, reverse=True)[: request.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if request.return_documents else {})
        for index in best
    ]
    return pooled(job.model, "rerank", outputs) | {"results": results}


async def score(job: Job, request: ScoreRequest) -> Reply:
    """Score each document against its query, or against the one query."""
    (_, queries), (field, documents) = request.sides()
    job.renames["prompt"] = field
    outputs = await job.score(queries, documents, request.params(), request.most_tokens)
    items = [
        {"object": "score", "index": index, "score": output.outputs.score}
        for index, output in enumerate(outputs)
    ]
    return pooled(job.model, "score", outputs) | listed(items)
