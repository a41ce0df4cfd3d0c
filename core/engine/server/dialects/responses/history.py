"""A response's whole conversation: what was stored earlier, and what the request adds."""

import secrets
from base64 import b64decode, b64encode
from dataclasses import dataclass

from engine.server.dialects.responses.body import (
    InputItem,
    ItemReference,
    MessageItem,
    Part,
    ReasoningItem,
    ResponsesRequest,
    StoredItems,
)
from engine.server.dialects.responses.store import Item, Record
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.json_text import Json, read_json, write_json
from engine.server.protocol.limits import MAX_MESSAGES

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_PACKED = "engine.1."  # The format of `encrypted_content`, and its version.


def new_item_id(type: str) -> str:
    return f"{ID_PREFIXES[type]}_{secrets.token_hex(16)}"


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It hides nothing, since
    the text is beside it, and so it needs no key and outlives the server."""
    return _PACKED + b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str | None:
    """None if another service made it."""
    if not packed.startswith(_PACKED):
        return None
    try:
        return b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        message = "A reasoning item's `encrypted_content` was changed. Send it back as it came."
        raise ApiError(message, "input") from None


def not_stored(kind: str, id: str, param: str, code: str = "not_found") -> ApiError:
    return ApiError(
        f"No {kind} {id[:200]!r} is stored for this API key. It was deleted, made without `store`, "
        "or lost to a restart or to --response-store-bytes. Send the whole conversation again.",
        param,
        code=code,
    )


@dataclass(frozen=True)
class History:
    items: list[InputItem]  # With no references left.
    stored: list[Item]  # The same as the store holds them, if this response is to be stored.


async def gather_history(job: Job, request: ResponsesRequest, *, to_store: bool) -> History:
    given = request.input
    if isinstance(given, str):
        given = [MessageItem(role="user", content=given)]
    entries: list[InputItem | Item] = [*_previous(job, request), *_resolved(job, given)]
    if len(entries) > MAX_MESSAGES:
        message = f"The conversation has {len(entries):,} items and the limit is {MAX_MESSAGES:,}."
        raise ApiError(f"{message} Start a new one.", "input")
    # A few references can stand for any amount of text, so it counts as if it had been sent.
    if job.state and (size := sum(len(e.json) for e in entries if isinstance(e, Item))):
        job.size += size
        if job.size > (limit := job.state.max_conversation_bytes):
            raise ApiError(
                f"With its stored items, the request is larger than {limit:,} bytes. Start a new "
                "conversation, or raise --max-body-bytes.",
                "input",
                code="request_too_large",
            )
    return await job.run(_read, entries, to_store)


def _previous(job: Job, request: ResponsesRequest) -> tuple[Item, ...]:
    if not (id := request.previous_response_id):
        return ()
    record: Record | None = job.state and job.state.record(job.tenant, id)
    if record:
        return record.items
    raise not_stored("response", id, "previous_response_id", "previous_response_not_found")


def _resolved(job: Job, given: list[InputItem]) -> list[InputItem | Item]:
    ids = [item.id for item in given if isinstance(item, ItemReference)]
    found = job.state.items(job.tenant, ids) if job.state else {}
    for number, item in enumerate(given):
        if isinstance(item, ItemReference) and item.id not in found:
            raise not_stored("item", item.id, f"input[{number}].id")
    return [found[item.id] if isinstance(item, ItemReference) else item for item in given]


def _read(entries: list[InputItem | Item], to_store: bool) -> History:
    text = b",".join(entry.json for entry in entries if isinstance(entry, Item))
    earlier = iter(StoredItems.parse({"input": read_json(b"[%b]" % text)}).input)
    items = [next(earlier) if isinstance(entry, Item) else entry for entry in entries]
    stored = (each if isinstance(each, Item) else stored_item(_listed(each)) for each in entries)
    return History(items, list(stored) if to_store else [])


def stored_item(item: Json) -> Item:
    if item["type"] == "message" and item["role"] == "assistant":  # No prompt needs logprobs.
        item = item | {"content": [part | {"logprobs": []} for part in item["content"]]}
    return Item(item["id"], write_json(item))


def _listed(item: InputItem) -> Json:
    """In the full form that the list of input items has, without a request's short cuts."""
    fields = item.model_dump(exclude_none=True, exclude={"parsed_arguments"})
    fields["id"] = item.id or new_item_id(item.type)
    if fields.get("status") not in ("in_progress", "incomplete"):
        fields["status"] = "completed"
    if isinstance(item, MessageItem):
        kind = "output_text" if item.role == "assistant" else "input_text"
        fields["content"] = _parts(item.content, kind)
    elif isinstance(item, ReasoningItem):
        fields["content"] = _parts(item.content, "reasoning_text")
        fields["summary"] = _parts(item.summary, "summary_text")
    elif isinstance(output := getattr(item, "output", None), list):
        fields["output"] = _parts(output, "input_text")
    return fields


def _parts(content: str | list[Part], text_type: str) -> list[Json]:
    more: Json = {"annotations": []} if text_type == "output_text" else {}
    if isinstance(content, str):
        return [{"type": text_type, "text": content, **more}] if content else []
    return [
        {"type": part.type, "image_url": part.image_url, "detail": part.detail or "auto"}
        if part.type == "input_image"
        else {"type": text_type, "text": part.text, **more}
        for part in content
    ]
