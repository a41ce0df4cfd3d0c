"""/v1/models."""

from starlette.requests import Request

from engine.server.endpoint import Reply
from engine.server.job import Job
from engine.server.protocol.json_text import Json


async def list_models(job: Job, request: Request) -> Reply:
    """List the served model and its adapters."""
    return {"object": "list", "data": [_card(job, name) for name in job.service.names]}


async def describe_model(job: Job, request: Request) -> Reply:
    """Describe the served model, or an adapter."""
    return _card(job, job.asked_name)


def _card(job: Job, name: str) -> Json:
    service = job.service
    return {
        "id": name,
        "parent": service.name if name in service.loaded.adapters else None,
        "object": "model",
        "created": service.created,
        "owned_by": "engine",
        "max_model_len": service.llm.max_model_len,
    }
