"""`engine pull`, `engine list` and `engine ps`."""

import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from engine.cli.flags import JsonFlag
from engine.cli.model_list import ModelList
from engine.cli.terminal import columns, printable
from engine.discovery import Plugins, build_config
from engine.plugin import EngineError
from engine.plugin.sizes import size

_FOR_EVER_YEARS = 100


def pull(models: ModelList) -> None:
    """Download models, or bring them up to date, with their adapters and draft models."""
    from engine.models.hub.finding import pull_checkpoint
    from engine.server.models.catalog import on_disk

    if not models.named:
        raise EngineError("No model was given. Name a Hugging Face model, as owner/name.")
    for config, _ in models.named:
        checkpoint = pull_checkpoint(config)
        on_disk(config, checkpoint, models.shared[0])
        print(printable(f"{config.model} is in {checkpoint.folder}."))


def list_models(plugins: Plugins, as_json: JsonFlag = False) -> None:
    """List the downloaded models that `engine serve` offers when it is given none."""
    from engine.models.hub.downloaded import downloaded_models
    from engine.models.registry import model_spec

    found: list[dict[str, Any]] = []
    for name, checkpoint in downloaded_models(build_config(plugins, {"model": "-"})):
        files, spec = [file.stat() for file in checkpoint.weight_files()], model_spec(checkpoint)
        modified = datetime.fromtimestamp(max(file.st_mtime for file in files), UTC)
        found.append(
            {
                "name": name,
                "task": spec.task,
                "size_bytes": sum(file.st_size for file in files),
                "context": spec.context,
                "downloaded": modified.isoformat(timespec="seconds"),
                "path": str(checkpoint.folder),
            }
        )
    rows = [
        [x["name"], x["task"], size(x["size_bytes"]), f"{x['context']:,}", x["downloaded"][:10]]
        for x in found
    ]
    empty = "No model has been downloaded. Get one with `engine pull MODEL`."
    _show(found, as_json, ["Model", "Task", "Size", "Context", "Downloaded"], rows, empty)


def ps(
    base_url: Annotated[
        str, typer.Option(metavar="URL", help="The server's address.")
    ] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Its key. Default: $ENGINE_API_KEY.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the models that a running server has loaded."""
    found = _loaded(base_url.strip(), (api_key or os.environ.get("ENGINE_API_KEY", "")).strip())
    rows = [
        [x["name"], size(x["size_bytes"]), f"{x['context']:,}", _time_until(x["expires"])]
        for x in found
    ]
    _show(found, as_json, ["Model", "Size", "Context", "Unloads"], rows, "No model is loaded.")


def _loaded(url: str, key: str) -> list[dict[str, Any]]:
    import httpx

    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {b"authorization": f"Bearer {key}".encode()} if key else {}
    try:
        local = httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")  # No proxy reaches it.
        reply = httpx.get(f"{url}/api/ps", headers=headers, timeout=30, trust_env=not local)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise EngineError(
            f"No server answers at {url} ({error}). Start `engine serve`, or give --base-url."
        ) from None
    if reply.status_code == 401:
        raise EngineError(f"The server at {url} wants its key. Give --api-key or ENGINE_API_KEY.")
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        return [
            {
                "name": card["name"].removesuffix(":latest"),
                "size_bytes": int(card["size"]),
                "context": int(card["context_length"]),
                "expires": _expiry(card["expires_at"]),
            }
            for card in reply.json()["models"]
        ]
    raise EngineError(
        f"{url}/api/ps answered {reply.status_code}, and with no list of models. Check --base-url."
    )


def _expiry(text: str) -> str | None:
    when = datetime.fromisoformat(text).astimezone(UTC)
    return when.isoformat() if when.year < datetime.now(UTC).year + _FOR_EVER_YEARS else None


def _time_until(when: str | None) -> str:
    if when is None:
        return "never"
    seconds = max((datetime.fromisoformat(when) - datetime.now(UTC)).total_seconds(), 0)
    scale, unit = (3600, "h") if seconds > 7200 else (60, "min") if seconds > 120 else (1, "s")
    return f"in {seconds / scale:.0f} {unit}"


def _show(
    found: object, as_json: bool, heading: list[str], rows: list[list[str]], empty: str
) -> None:
    if as_json:
        print(json.dumps({"version": 1, "models": found}, indent=2))
    else:
        print(printable(columns([heading, *rows], indent="")) if rows else empty)
