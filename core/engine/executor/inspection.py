"""Questions to a device that need no weights: for the doctor and the benchmarks."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from engine.discovery import Plugins, load_plugins
from engine.executor.checkpoints import find_checkpoints
from engine.executor.device_choice import choose_device
from engine.models.builder.parts import Tier
from engine.models.builder.shard import Shard
from engine.models.hub.finding import find_checkpoint
from engine.models.registry import model_dtype
from engine.plugin import Config, Peaks

if TYPE_CHECKING:
    from engine.plugin import Device
    from engine.worker.setup import Setup

# Views cost nothing, and attention backends and communicators run their own ops.
_NO_KERNEL = (
    *("narrow", "reshape", "write_kv", "attend", "select_keys", "compress", "convolve", "scan"),
    *("delta_rule", "hash_ngrams", "all_reduce", "all_gather"),
    "attend_with_bias",
)


@dataclass(frozen=True)
class AttentionReport:
    kind: str
    backend: str
    block_size: int
    refusals: dict[str, str]


@dataclass(frozen=True)
class SetupReport:
    """How a model would run. `dataclasses.asdict` makes it JSON."""

    platform: str
    kernels: str
    dtype: str
    weight_format: str
    attention: list[AttentionReport]
    native_ops: list[str]
    decomposed_ops: list[str]
    """Composites that run as their primitives."""
    reference_ops: list[str]
    """Ops that fall back to torch."""
    weight_bytes: int
    kv_bytes_per_token: int
    max_model_len: int
    kv_bytes_per_request: int
    """For one of that length. Windows and recurrent state stop growing."""
    free_bytes: int
    fits: bool
    shortfall: str | None
    tier: Tier
    untraced: str | None
    """Why its tier is python."""


def describe_setup(config: Config, plugins: Plugins | None = None) -> SetupReport:
    """Open the device and decide everything that starting would, short of reading weights."""
    plugins = plugins or load_plugins()
    choice = choose_device(plugins, config)
    config = choice.config
    checkpoints = find_checkpoints(config, partial(find_checkpoint, weights=False))

    from engine.plugin import COMPOSITES, PRIMITIVES
    from engine.plugin.ops import SAMPLING_OPS
    from engine.worker.memory import pages_for, predictor_crowds, shortfall
    from engine.worker.setup import build_setup

    with closing(choice.open()) as device:
        shard = Shard.of_rank(config, 0)
        build = partial(build_setup, config, checkpoints, device, plugins.attention_backends, shard)
        setup, free = build(), device.free_memory()
        if predictor_crowds(config, setup, free):
            setup = build(may_predict=False)
        cache = setup.cache
        native, reason = setup.ops.native(), shortfall(config, setup, free)
        ops = [op for op in PRIMITIVES + COMPOSITES + SAMPLING_OPS if op not in _NO_KERNEL]
        kv_tables = sum(not table.recurrent for table in cache.tables)
        return SetupReport(
            platform=choice.selection.platform.name,
            kernels=device.describe(),
            dtype=setup.dtype,
            weight_format=setup.format,
            attention=_describe_attention(setup, device),
            native_ops=[op for op in ops if op in native],
            decomposed_ops=[op for op in ops if op not in native and op in COMPOSITES],
            reference_ops=[op for op in ops if op not in native and op not in COMPOSITES],
            weight_bytes=setup.weight_bytes,
            kv_bytes_per_token=cache.page_bytes * kv_tables // cache.page_tokens,
            max_model_len=setup.limits.max_model_len,
            kv_bytes_per_request=cache.page_bytes * pages_for(cache, setup.limits.max_model_len),
            free_bytes=free,
            fits=reason is None,
            shortfall=reason,
            tier=setup.models[0].parts.tier,
            untraced=setup.models[0].parts.untraced,
        )


def _describe_attention(setup: Setup, device: Device) -> list[AttentionReport]:
    from engine.worker.kv.cache import layer_kind

    kinds = {}
    for group in setup.cache.groups:
        whose = "" if group.model is setup.models[0].parts else "draft "
        kinds[whose + layer_kind(group.choice.spec)] = group.choice, group.attention
    if tower := setup.tower:
        kinds["images"] = tower, tower.backend.create(tower.spec, device)
    return [
        AttentionReport(kind, choice.backend.name, attention.block_size, dict(choice.refusals))
        for kind, (choice, attention) in kinds.items()
    ]


def measure_peaks(config: Config) -> Peaks:
    """Measure the selected device's limits, for the format that the model's weights would have."""
    choice = choose_device(load_plugins(), config)
    config = choice.config
    dtype = model_dtype(find_checkpoint(config, weights=False))

    from engine.worker.setup import choose_dtype

    with closing(choice.open()) as device:
        return device.peaks(config.quantization or choose_dtype(config, dtype, device))
