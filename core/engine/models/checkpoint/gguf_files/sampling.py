"""The sampling settings that llama.cpp would give a GGUF file's users."""

from collections.abc import Mapping
from typing import Any

_PREFIX = "general.sampling."
# The file's key, generation_config.json's, and llama.cpp's value where the file has none.
_SETTINGS = (
    ("temp", "temperature", 0.8),
    ("top_k", "top_k", 40),
    ("top_p", "top_p", 0.95),
    ("min_p", "min_p", 0.05),
    ("penalty_repeat", "repetition_penalty", 1.0),
)


def generation_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    values = {ours: metadata.get(_PREFIX + key, usual) for key, ours, usual in _SETTINGS}
    for name in ("temperature", "top_k"):  # To llama.cpp, less than 0 is as good as 0.
        if isinstance(values[name], int | float):
            values[name] = max(values[name], 0)
    # The file holds float32, in which 0.95 reads as 0.949999988.
    return {k: float(f"{v:.7g}") if isinstance(v, float) else v for k, v in values.items()}


def describe(metadata: Mapping[str, Any]) -> str:
    """Each default and where it comes from, for the start-up log."""
    values = generation_config(metadata)
    own = {key.removeprefix(_PREFIX) for key in metadata if key.startswith(_PREFIX)}
    groups = {
        "the file's": [f"{ours} {values[ours]}" for key, ours, _ in _SETTINGS if key in own],
        "llama.cpp's defaults": [
            f"{ours} {values[ours]}" for key, ours, _ in _SETTINGS if key not in own
        ],
        "in the file, but not implemented": sorted(own - {key for key, *_ in _SETTINGS}),
    }
    return "; ".join(f"{', '.join(items)} ({origin})" for origin, items in groups.items() if items)
