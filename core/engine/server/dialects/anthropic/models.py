"""/v1/models, as Anthropic's clients get it."""

from starlette.requests import Request

from engine.server.endpoint import Reply
from engine.server.job import Job
from engine.server.models.served import ServedModel
from engine.server.protocol.json_text import Json


async def list_models(job: Job, request: Request) -> Reply:
    cards = [_card(*each) for each in await job.models.listed()]
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return {"data": cards, "has_more": False, "first_id": first, "last_id": last}


async def describe_model(job: Job, request: Request) -> Reply:
    return _card(job.served, job.asked_name)


def _card(model: ServedModel, name: str) -> Json:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": model.created_at,
        "lifecycle": "active",
        "max_input_tokens": model.max_model_len,
    }
