"""Answering a file in OpenAI's batch format."""

import asyncio
import codecs
import hashlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from engine.plugin import EngineError
from engine.server.dialects import endpoints_with_bodies
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.models.served import Models, OneModel
from engine.server.protocol.base import Object
from engine.server.protocol.json_text import Json, read_json, write_json
from engine.server.service import Service

_VERSION = 1  # Of a result's line: OpenAI's shape, with this and `fingerprint` added.
_ENDPOINTS = {url: each for url, each in endpoints_with_bodies().items() if each.in_batch}


@dataclass(frozen=True)
class Line:
    number: int  # In the file.
    text: bytes
    custom_id: object
    fingerprint: str | None = None  # Of the request and the model. None if it is refused.
    refusal: ApiError | None = None


class _BatchRequest(Object):
    custom_id: str | int
    method: str = "POST"
    url: str
    body: Json


def read_lines(path: Path) -> list[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise EngineError(f"Cannot read {path}: {error.strerror}. Check -i.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise EngineError(f"{path} is UTF-16 text. Save it as UTF-8.")
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    requests = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not requests:
        raise EngineError(f"{path} has no requests. Write one JSON object on each line.")
    return requests


def check_lines(texts: Iterable[tuple[int, bytes]], model: bytes) -> Iterator[Line]:
    """Check all but each line's body. `model` is the digest of what will answer them."""
    numbers: dict[str | int, int] = {}
    for number, text in texts:
        custom_id = None
        try:
            if isinstance(data := read_json(text), dict):
                custom_id = data.get("custom_id")
            request = _checked(data)
            if (first := numbers.setdefault(request.custom_id, number)) != number:
                message = f"Line {first} has the same `custom_id`."
                raise ApiError(message, code="duplicate_custom_id")
        except ApiError as error:
            yield Line(number, text, custom_id, refusal=error.copy())
        else:
            asked = write_json([request.custom_id, request.url, request.body])
            yield Line(number, text, custom_id, hashlib.sha256(model + asked).hexdigest()[:32])


async def answer_lines(
    service: Service, lines: Iterable[Line], take: Callable[[Line, bytes, ApiError | None], None]
) -> None:
    """As each line finishes, `take` gets it, its result's line, and its error if it failed."""
    pending, models = iter(lines), OneModel(service)

    async def work() -> None:
        for line in pending:
            outcome, error = await _answer(models, line)
            result = {
                "version": _VERSION,
                "id": f"batch_req_{secrets.token_hex(12)}",
                "custom_id": line.custom_id,
                "fingerprint": line.fingerprint,
            }
            take(line, write_json(result | outcome) + b"\n", error)

    # Twice the batch, so that a finished request's place is filled in the next step.
    workers = 2 * (service.loaded.config.max_num_seqs or 256)
    await asyncio.gather(*(work() for _ in range(workers)))


async def _answer(models: Models, line: Line) -> tuple[Json, ApiError | None]:
    if refusal := line.refusal:
        fault = {"code": refusal.code, "message": f"Line {line.number}: {refusal}"}
        return {"response": None, "error": fault}, refusal
    request = _checked(read_json(line.text))
    with Job(models, f"req_{secrets.token_hex(12)}") as job:
        try:
            status, cause = 200, None
            body = await _ENDPOINTS[request.url].answer(job, request.body)
        except Exception as error:
            cause = job.explain(error)
            status, body = cause.status, cause.body()
    response = {"status_code": status, "request_id": job.id, "body": body}
    return {"response": response, "error": None}, cause


def _checked(data: object) -> _BatchRequest:
    request = _BatchRequest.parse(data)
    request.url = request.url.strip().lower()
    if request.method.strip().upper() != "POST":
        raise ApiError("`method` must be POST.", code="invalid_method")
    if request.url not in _ENDPOINTS:
        raise ApiError(f"`url` must be one of {', '.join(_ENDPOINTS)}.", code="invalid_url")
    if request.body.pop("stream", None) not in (None, False):
        raise ApiError("A batch cannot stream. Remove `stream`.", code="unsupported_parameter")
    return request
