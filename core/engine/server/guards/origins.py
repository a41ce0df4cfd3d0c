"""CORS: telling a browser that a page of another origin may read the replies."""

import re
from collections.abc import Iterable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from engine.plugin import EngineError
from engine.server.errors import ApiError

ANY = "*"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")  # Browsers leave it out.


def listed_origins(values: Iterable[str]) -> set[str]:
    """The origins in --allowed-origins, as browsers write them. vLLM takes a JSON list."""
    origins = set()
    for value in values:
        for word in re.findall(r"""[^\s,"']+""", re.sub(r"^\s*\[(.*)\]\s*$", r"\1", value)):
            origin = _DEFAULT_PORT.sub(r"\1\2", word.lower().removesuffix("/"))
            if origin != ANY and not _ORIGIN.fullmatch(origin):
                raise EngineError(
                    f"--allowed-origins has {word!r}, but takes a scheme and a host, such as "
                    "https://chat.example.com, with no path. '*' by itself allows any."
                )
            origins.add(origin)
    return origins


def check_page_sends_json(method: str, headers: dict[bytes, bytes]) -> None:
    """A browser sends any site's form or text here unasked, but JSON only with CORS's leave."""
    media_type = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    if method == "POST" and b"origin" in headers and media_type != b"application/json":
        message = "A request from a web page needs `Content-Type: application/json`."
        raise ApiError(message, code="forbidden_origin")


def shared_with(origin: str, app: ASGIApp, id_headers: list[str]) -> ASGIApp:
    """`app`, for a page of this origin. A preflight has no key, and is answered without `app`.
    The page must send a key itself: a password that the browser has kept is not for it."""
    return CORSMiddleware(
        app,
        allow_origins=[origin],
        allow_methods=["GET", "HEAD", "POST", "DELETE"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["retry-after", *id_headers],
    )
