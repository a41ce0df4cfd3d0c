"""Answering a file in OpenAI's batch format."""

import asyncio
import codecs
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from engine.plugin import EngineError
from engine.server.endpoints import ENDPOINTS
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.base import Json, Object, read_json, write_json
from engine.server.service import Service

Line = tuple[int, bytes]  # Its number in the file, and its text.

_VERSION = 1  # Of a result's line: OpenAI's shape, with this added.
_URLS = [url for url, endpoint in ENDPOINTS.items() if endpoint.in_batch]


class _Request(Object):
    custom_id: str | int
    method: str = "POST"
    url: str
    body: Json


def read_lines(path: Path) -> list[Line]:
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


async def answer_lines(
    service: Service,
    lines: Sequence[Line],
    out: BinaryIO,
    report: Callable[[int, str | None], None],
) -> None:
    """Write a result for each line, in order. `report` gets a line's number and its error."""
    pending = enumerate(lines)
    finished: dict[int, Json] = {}
    ids: dict[str | int, int] = {}
    written = 0

    async def work() -> None:
        nonlocal written
        for position, (number, text) in pending:
            finished[position], error = await _answer(service, number, text, ids)
            report(number, error)
            while written in finished:
                out.write(_line(finished.pop(written)))
                written += 1
            out.flush()

    # Twice the batch, so that a finished request's place is filled in the next step.
    workers = 2 * (service.loaded.config.max_num_seqs or 256)
    try:
        await asyncio.gather(*(work() for _ in range(workers)))
    finally:  # After Ctrl-C, what was finished is kept.
        out.writelines(_line(finished[position]) for position in sorted(finished))


def _line(result: Json) -> bytes:
    return write_json(result) + b"\n"


async def _answer(
    service: Service, number: int, text: bytes, ids: dict[str | int, int]
) -> tuple[Json, str | None]:
    result: Json = {
        "version": _VERSION,
        "id": f"batch_req_{secrets.token_hex(12)}",
        "custom_id": None,
    }
    try:
        data = read_json(text)
        if isinstance(data, dict):
            result["custom_id"] = data.get("custom_id")
        request = _checked(data, number, ids)
    except ApiError as error:
        fault = {"code": error.code, "message": f"Line {number}: {error}"}
        return result | {"response": None, "error": fault}, error.message

    job = Job(service, f"req_{secrets.token_hex(12)}")
    try:
        status, message = 200, None
        body = await ENDPOINTS[request.url].answer(job, request.body)
    except Exception as error:
        cause = job.explain(error)
        status, message, body = cause.status, cause.message, cause.body()
    finally:
        job.close()
    response = {"status_code": status, "request_id": job.id, "body": body}
    return result | {"response": response, "error": None}, message


def _checked(data: object, number: int, ids: dict[str | int, int]) -> _Request:
    request = _Request.parse(data)
    request.url = request.url.strip().lower()
    if request.method.strip().upper() != "POST":
        raise ApiError("`method` must be POST.", code="invalid_method")
    if request.url not in _URLS:
        raise ApiError(f"`url` must be one of {', '.join(_URLS)}.", code="invalid_url")
    if request.body.pop("stream", None) not in (None, False):
        raise ApiError("A batch cannot stream. Remove `stream`.", code="unsupported_parameter")
    if (first := ids.setdefault(request.custom_id, number)) != number:
        raise ApiError(f"Line {first} has the same `custom_id`.", code="duplicate_custom_id")
    return request
