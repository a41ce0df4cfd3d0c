"""/v1/models."""

from starlette.requests import Request

from engine.server.endpoint import Reply
from engine.server.job import Job
from engine.server.models.served import ServedModel
from engine.server.protocol.json_text import Json


async def list_models(job: Job, request: Request) -> Reply:
    """List the served models and their adapters."""
    return {"object": "list", "data": [_card(*each) for each in await job.models.listed()]}


async def describe_model(job: Job, request: Request) -> Reply:
    """Describe a served model, or an adapter."""
    return _card(job.served, job.asked_name)


def _card(model: ServedModel, name: str) -> Json:
    return {
        "id": name,
        "parent": model.name if name in model.adapters else None,
        "object": "model",
        "created": model.created,
        "owned_by": "engine",
        "max_model_len": model.max_model_len,
        "task": model.task,
        "images": model.images,
        "loaded": model.is_ready,
    }
