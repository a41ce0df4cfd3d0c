"""`engine cache`."""

import json
from datetime import UTC, datetime
from typing import Any

from engine.cli.flags import JsonFlag
from engine.cli.signals import uninterrupted
from engine.cli.terminal import columns, printable
from engine.graph.compile import store
from engine.plugin import EngineError


def list_entries(as_json: JsonFlag = False) -> None:
    """List the entries under ENGINE_CACHE_DIR, and check each one. --json adds their factors."""
    folder = store.cache_folder()
    found = [_describe(entry) for entry in store.entries(folder)]
    if as_json:
        print(json.dumps({"version": 1, "folder": str(folder), "entries": found}, indent=2))
        return
    rows = [["Entry", "Model", "Compiler", "Size", "Built"]]
    for each in found:
        model, compiler = (each["factors"].get(name, "") for name in ("config.model", "compiler"))
        state = f"unusable: {each['fault']}" if each["fault"] else each["built"]
        size = f"{each['size_bytes'] / 2**20:.1f} MiB"
        rows.append([each["name"], model, compiler, size, state])
    print(printable(f"{folder}\n{columns(rows)}" if found else f"{folder} has no entries."))


def clear() -> None:
    """Remove every entry. Servers that are running or starting are not affected."""
    folder = store.cache_folder()
    try:
        with uninterrupted():
            count = store.clear(folder)
    except OSError as error:
        raise EngineError(
            f"{folder} cannot be cleared: {error.strerror}. Check that you may write to it."
        ) from error
    print(printable(f"Removed {count} {'entry' if count == 1 else 'entries'} from {folder}."))


def _describe(entry: store.CacheEntry) -> dict[str, Any]:
    found = {
        "name": entry.folder.name,
        "factors": {},
        "size_bytes": 0,
        "built": None,
        "fault": None,
    }
    try:
        found["factors"] = entry.factors()
        found["size_bytes"] = len(entry.read())
        built = datetime.fromtimestamp(entry.folder.stat().st_mtime, UTC)
        found["built"] = built.isoformat(timespec="seconds")
    except (store.DamagedError, OSError) as error:
        found["fault"] = str(error)
    return found
