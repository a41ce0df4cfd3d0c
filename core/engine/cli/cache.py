"""`engine cache`."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from engine.cli.flags import JsonFlag
from engine.cli.signals import uninterrupted
from engine.cli.terminal import columns, printable
from engine.graph.compile import store
from engine.plugin import EngineError
from engine.worker.kv import disk_folder


def list_entries(as_json: JsonFlag = False) -> None:
    """List the compiled code and the prefixes under ENGINE_CACHE_DIR. --json adds their factors."""
    folder, root = store.cache_folder(), disk_folder.prefixes_folder()
    found = [_describe(entry) for entry in store.entries(folder)]
    prefixes = [_describe_prefixes(entry) for entry in disk_folder.entries(root)]
    if as_json:
        listed = {"version": 1, "folder": str(folder), "entries": found}
        print(
            json.dumps(listed | {"prefixes": {"folder": str(root), "entries": prefixes}}, indent=2)
        )
        return
    rows = [["Entry", "Model", "Compiler", "Size", "Built"]]
    for each in found:
        model, compiler = (each["factors"].get(name, "") for name in ("config.model", "compiler"))
        state = f"unusable: {each['fault']}" if each["fault"] else each["built"]
        size = f"{each['size_bytes'] / 2**20:.1f} MiB"
        rows.append([each["name"], model, compiler, size, state])
    print(printable(f"{folder}\n{columns(rows)}" if found else f"{folder} has no entries."))
    rows = [["Entry", "Model", "Pages", "Size", "Used"]]
    for each in prefixes:
        size = f"{each['size_bytes'] / 2**20:.1f} MiB"
        rows.append([each["name"], each["model"], f"{each['pages']:,}", size, each["used"] or ""])
    if prefixes:
        print(printable(f"\n{root}\n{columns(rows)}"))


def clear() -> None:
    """Remove all compiled code and prefixes. Servers that are running or starting go on."""
    _clear(store.cache_folder(), store.clear)
    if disk_folder.entries(root := disk_folder.prefixes_folder()):
        _clear(root, disk_folder.clear)


def _clear(folder: Path, remove: Callable[[Path], int]) -> None:
    try:
        with uninterrupted():
            count = remove(folder)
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
        found["built"] = _time(entry.folder.stat().st_mtime)
    except (store.DamagedError, OSError) as error:
        found["fault"] = str(error)
    return found


def _describe_prefixes(entry: disk_folder.Entry) -> dict[str, Any]:
    facts, pages = entry.facts(), list(entry.pages())
    return {
        "name": entry.folder.name,
        "model": str(facts.get("model", "")),
        "factors": facts.get("factors", {}),
        "pages": len(pages),
        "size_bytes": sum(page.size for page in pages),
        "used": _time(max(pages).used) if pages else None,
    }


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
