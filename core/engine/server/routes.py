"""Which endpoint a request is for, and what to say if there is none."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from starlette.routing import compile_path

from engine.server.endpoint import Dialect, Endpoint
from engine.server.errors import ApiError


@dataclass(frozen=True)
class HttpRoute:
    dialect: Dialect
    endpoint: Endpoint
    pattern: re.Pattern[str]
    label: str
    """Such as /v1/models/{model}. A path is the client's own text, and stays out of the log."""


@dataclass(frozen=True)
class Destination:
    dialect: Dialect
    label: str
    target: Endpoint | ApiError
    path_params: dict[str, str] = field(default_factory=dict)


class Routes:
    def __init__(self, dialects: Sequence[Dialect], is_set: Callable[[str], bool]) -> None:
        """The first dialect answers for paths that belong to none."""
        self._dialects = dialects
        self._advice = {path: text for each in dialects for path, text in each.advice.items()}
        self.served: list[HttpRoute] = []
        for dialect in dialects:
            for endpoint in dialect.endpoints:
                if (setting := endpoint.needs_setting) and not is_set(setting):
                    flag = setting.replace("_", "-")
                    self._advice[endpoint.path] = f"Start the server with --{flag}."
                else:
                    self.served.append(
                        HttpRoute(dialect, endpoint, *compile_path(endpoint.path)[:2])
                    )
        self.served.sort(key=lambda route: route.endpoint.needs_header is None)

    def find(self, method: str, path: str, headers: dict[bytes, bytes]) -> Destination:
        others: list[HttpRoute] = []  # Of this path, for other methods.
        for route in self.served:
            header = route.endpoint.needs_header
            if (match := route.pattern.match(path)) and (not header or header.encode() in headers):
                if route.endpoint.method == ("GET" if method == "HEAD" else method):
                    return Destination(
                        route.dialect, route.label, route.endpoint, match.groupdict()
                    )
                others.append(route)
        message = f"There is no route {method} {path[:200]!r}."
        if others:
            methods = list(dict.fromkeys(route.endpoint.method for route in others))
            error = ApiError(f"{message} Use {' or '.join(methods)}.", code="method_not_allowed")
            error.headers["allow"] = ", ".join(methods).replace("GET", "GET, HEAD")
            return Destination(others[0].dialect, others[0].label, error)
        owners = (each for each in self._dialects if each.prefix and path.startswith(each.prefix))
        error = ApiError(f"{message} {self._way_from(path[:200])}", code="unknown_url")
        return Destination(next(owners, self._dialects[0]), "other", error)

    def _way_from(self, path: str) -> str:
        bare = re.sub(r"^(/v1)+", "", path).rstrip("/")
        if not bare:
            return "It is the base URL to give a client. The chat page is at /."
        for route in self.served:
            if route.label in (bare, f"/v1{bare}"):
                return f"Use {route.label}."
        return self._advice.get(bare, "See /openapi.json.")
