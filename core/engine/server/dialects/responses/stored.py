"""The routes that read and delete stored responses."""

from starlette.requests import Request
from starlette.responses import Response

from engine.server.dialects.responses.history import not_stored
from engine.server.dialects.responses.store import Record
from engine.server.endpoint import Reply
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.json_text import write_json

_LIMITS = {str(number): number for number in range(1, 101)}


def _record(job: Job, request: Request) -> Record:
    id = request.path_params["response_id"]
    record: Record | None = job.state.record(job.tenant, id)
    if record is None:
        raise not_stored("response", id, "response_id")
    return record


async def retrieve(job: Job, request: Request) -> Reply:
    """Get a stored response."""
    if request.query_params.get("stream", "false").lower() != "false":
        message = "A stored response cannot be streamed again. Leave `stream` out."
        raise ApiError(message, "stream", code="unsupported_parameter")
    return Response(_record(job, request).body, media_type="application/json")


async def delete(job: Job, request: Request) -> Reply:
    """Delete a stored response."""
    _record(job, request)
    id = request.path_params["response_id"]
    job.state.remove(job.tenant, id)
    return {"id": id, "object": "response", "deleted": True}


async def input_items(job: Job, request: Request) -> Reply:
    """List the conversation that a stored response answered, a page at a time."""
    query = request.query_params
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise ApiError("`order` must be asc or desc.", "order")
    if not (limit := _LIMITS.get(query.get("limit", "20"))):
        raise ApiError("`limit` must be a whole number from 1 to 100.", "limit")
    record = _record(job, request)
    items = record.items[: record.inputs][:: 1 if order == "asc" else -1]
    if after := query.get("after"):
        # The last of several with one id, so that paging always ends.
        places = {item.id: place for place, item in enumerate(items, 1)}
        if after not in places:
            raise ApiError("`after` is not the id of one of this response's input items.", "after")
        items = items[places[after] :]
    page = items[:limit]
    first, last = (page[0].id, page[-1].id) if page else (None, None)
    head = {"object": "list", "first_id": first, "last_id": last, "has_more": len(items) > limit}
    data = b",".join(item.json for item in page)
    body = b'%b,"data":[%b]}' % (write_json(head).removesuffix(b"}"), data)
    return Response(body, media_type="application/json")
