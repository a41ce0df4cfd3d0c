"""What a vendor's platform tells the shared device about its GPUs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.plugin import DType, setting


@dataclass(frozen=True)
class Abilities:
    """What one GPU can do."""

    dtypes: tuple[DType, ...]
    """The first is used for a model whose own dtype is not listed."""
    fp8: str | None
    """The name of torch's dtype for an fp8 KV cache, or None if it cannot have one."""
    triton: bool
    """False for a GPU too old for Triton, which runs torch's ops."""
    attention: Mapping[str, Sequence[str]]
    """Attention backends, best first, by `AttentionSpec.kind`."""
    largest_allocation: int | None = None
    """See `Device.largest_allocation`."""


@dataclass(frozen=True)
class Runtime:
    """How torch drives a vendor's GPUs.

    torch's module for the device needs these of `torch.cuda`'s: `set_device`, `synchronize`,
    `Event`, `get_device_properties`, `mem_get_info`, `empty_cache`, `memory_reserved`,
    `max_memory_reserved` and `reset_peak_memory_stats`. For graphs it also needs `graph`,
    `graph_pool_handle`, `Stream`, `stream` and `current_stream`.
    """

    name: str
    """What the log calls its graphs."""
    device_type: str
    """torch's name for it, which is also that of a module like `torch.cuda`."""
    collectives: str
    """The torch.distributed backend."""
    new_graph: Callable[[], Any] | None
    """Makes an empty device graph. None: it has no graphs."""
    capture_options: Mapping[str, object] = field(default_factory=dict)
    """Further arguments of the module's `graph`."""
    captures_collectives: bool = True
    """False: workers that share out a layer run without graphs."""


@dataclass(frozen=True)
class GpuOptions:
    """A platform gets these flags by making this class, or a subclass, its `options`."""

    batch_invariant: bool = setting(
        False, help="Give a request the same bits whatever else runs, with engine's kernels alone."
    )
    tuning_seconds: float = setting(
        60.0,
        help="How long a start may spend timing kernels that it has not timed before. 0: none.",
        affects_code=False,
        ge=0,
    )


def system_memory(field: str, root: Path = Path("/")) -> int:
    """A field of /proc/meminfo in bytes, for GPUs that share the host's memory."""
    rows = (line.split() for line in (root / "proc/meminfo").read_text().splitlines())
    return next(int(row[1]) * 1024 for row in rows if row[0] == f"{field}:")
