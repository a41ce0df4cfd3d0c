"""A checkpoint's scales for an fp8 KV cache, applied around the attention so that any backend
has them: keys and values are divided before they are stored, queries and results multiplied."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from engine.models.builder.parts import Constant, Parts
from engine.models.builder.state import LayerCache, Scales
from engine.plugin import EngineError

if TYPE_CHECKING:
    from torch import Tensor

    from engine.models.checkpoint.reader import ReadTensor

# Scales are calibrated for a largest value of 448, and some GPUs' fp8 ends at 240. A power of two
# changes only the exponent, so values round as they did in calibration.
_HEADROOM = 2


def add_scales(parts: Parts, cache: LayerCache, module: str, own: range, kv_heads: int) -> None:
    """Give `cache` the scales stored under `module`. This worker holds `own` of the KV heads."""
    spec, stored = cache.spec, parts.kv_scales
    key, value = (_find(stored, module, side) for side in "kv")
    if key is None and value is None:
        return
    if spec.kind == "mla":  # Its values are part of its keys.
        value = key

    def constant(name: str | None, repeats: int) -> Constant:
        make = partial(_read, name, stored.get(name or "", ()), own, kv_heads, repeats)
        return parts.constant("kv_scales", make)

    group = spec.num_heads // spec.num_kv_heads
    cache.scales = Scales(*(constant(name, n) for n in (1, group) for name in (key, value)))


def _find(stored: Mapping[str, object], module: str, side: str) -> str | None:
    """Each quantiser has a name of its own for it."""
    ends = (f".{side}_scale", ".kv_scale", f".{side}_proj.output_scale")
    inside = [name for name in stored if name.startswith(f"{module}.")]
    return next((name for end in ends for name in inside if name.endswith(end)), None)


def _read(
    name: str | None, shape: tuple[int, ...], own: range, heads: int, repeats: int, read: ReadTensor
) -> Tensor:
    """[len(own) * repeats, 1]"""
    import torch

    if name is None:
        return torch.ones(len(own) * repeats, 1)
    scales = read(name, shape).float().flatten()
    if len(scales) not in (1, heads) or not (scales.isfinite() & (scales > 0)).all():
        raise EngineError(
            f"The model's {name} must hold one number above 0, or one for each of its {heads} KV "
            "heads, to scale an fp8 cache. Leave out --kv-cache-dtype fp8."
        )
    return (
        _HEADROOM * scales.expand(heads)[own.start : own.stop].repeat_interleave(repeats)[:, None]
    )
