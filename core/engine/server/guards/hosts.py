"""The names under which the server may be reached, and the web pages that may call it.

Any site can point a name of its own at 127.0.0.1. The browser then lets its pages read a local
server's replies, but still writes that name in `Host`.
"""

import re
from collections.abc import Iterable
from ipaddress import ip_address

from engine.plugin import EngineError
from engine.server.errors import ApiError
from engine.server.guards.origins import ANY, listed_origins
from engine.server.settings import ServerSettings

_AUTHORITY = re.compile(r"([a-z0-9_.-]{1,253}|\[[0-9a-f:.]{2,45}\])(?::[0-9]{0,5})?")
# The origins of desktop programs' own pages. A browser gives no page one: a file's is "null".
_DESKTOP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")


class Hosts:
    def __init__(self, settings: ServerSettings, on_loopback: bool) -> None:
        listed = listed_hosts(settings.allowed_hosts)
        self._checked = ANY not in listed and (on_loopback or bool(listed))
        self._names = listed | {settings.host.strip("[]").lower()}
        self._origins = listed_origins(settings.allowed_origins)

    def shares_with(self, origin: str) -> bool:
        """Whether pages of this origin may read replies. --allowed-hosts does not grant that: it
        lists the server's own names, and a page under one of those needs no CORS."""
        scheme, _, authority = origin.partition("://")
        if scheme in _DESKTOP_SCHEMES or not self._origins.isdisjoint((ANY, origin)):
            return True
        return _is_local(_name_in(authority) or "")

    def check(self, headers: dict[bytes, bytes], address: str) -> None:
        """`address` is the one at which the request arrived, as a health probe writes it."""
        if not self._checked:
            return
        if host := headers.get(b"host"):  # Every browser sends one.
            name = _name_in(host.decode("latin-1"))
            if name != address and not self._allows(name):
                raise _refusal("The request is addressed to", name, "forbidden_host")
        if b"origin" in headers and not self.shares_with(
            origin := headers[b"origin"].decode("latin-1")
        ):
            name = _name_in(origin.partition("://")[2])
            if name != address and not self._allows(name):
                raise _refusal("The request comes from a page of", name, "forbidden_origin")

    def _allows(self, name: str | None) -> bool:
        return name is not None and (name in self._names or _is_local(name))


def listed_hosts(values: Iterable[str]) -> set[str]:
    """The names in --allowed-hosts. A port means nothing: a proxy's is not the server's."""
    names = set()
    for word in " ".join(values).replace(",", " ").split():
        if not (name := word if word == ANY else _name_in(word)):
            raise EngineError(
                f"--allowed-hosts has {word!r}, but takes hosts alone, such as llm.example.com or "
                "[fd00::1], with no scheme or path. '*' by itself allows any."
            )
        names.add(name)
    return names


def _name_in(authority: str) -> str | None:
    match = _AUTHORITY.fullmatch(authority.strip().lower())
    return match[1].strip("[]").removesuffix(".") if match else None


def _is_local(name: str) -> bool:
    """Whether it means this machine whatever any name server says."""
    if name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        address = ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _refusal(subject: str, name: str | None, code: str) -> ApiError:
    if not name:
        advice = "no valid host. Use localhost, or a host that is in --allowed-hosts."
    else:
        listed = f"[{name}]" if ":" in name else name
        other = "its origin in --allowed-origins, or " if code == "forbidden_origin" else ""
        advice = (
            f"{name}, which is not allowed. If you trust it, start the server with {other}"
            f"--allowed-hosts {listed}"
        )
    return ApiError(f"{subject} {advice}", code=code)
