"""/v1/models, as Anthropic's clients get it."""

from starlette.requests import Request

from engine.server.endpoint import Reply
from engine.server.job import Job
from engine.server.protocol.json_text import Json


async def list_models(job: Job, request: Request) -> Reply:
    names = job.service.names
    cards = [_card(job, name) for name in names]
    return {"data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}


async def describe_model(job: Job, request: Request) -> Reply:
    return _card(job, job.asked_name)


def _card(job: Job, name: str) -> Json:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": job.service.created_at,
        "lifecycle": "active",
        "max_input_tokens": job.service.llm.max_model_len,
    }
