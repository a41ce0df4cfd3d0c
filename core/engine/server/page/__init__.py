"""The chat page: the files of `static`, which run as they are, with no build step."""

import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from engine.server.errors import ApiError

ASSETS = "/page/"
_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript"}
_HEADERS = {
    # Even if a reply's text did become markup, it could neither run nor fetch.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types dompurify"
    ),
    "cache-control": "no-cache",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}


async def chat_page(job: object, request: Request) -> Response:
    """A page to chat on."""
    return _file("index.html", request)


async def page_asset(job: object, request: Request) -> Response:
    """A script or style sheet of the chat page."""
    return _file(request.path_params["file"], request)


def _file(name: str, request: Request) -> Response:
    files = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*.*")}
    if name not in files:
        raise ApiError("The chat page has no such file. Reload the page.", code="not_found")
    content = files[name].read_bytes()
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    media_type = _MEDIA_TYPES.get(files[name].suffix, "text/plain")
    return Response(content, headers=headers, media_type=media_type)
