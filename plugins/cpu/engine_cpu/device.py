"""The opened CPU."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray
from torch import Tensor

from engine.plugin import (
    Attention,
    AttentionSpec,
    Communicator,
    Device,
    DType,
    GraphWrapper,
    Group,
    Ops,
    Peaks,
    Span,
    WeightFormat,
    host_resources,
)
from engine_cpu.communicator import join
from engine_cpu.graphs import NativeReplay
from engine_cpu.kernels import Kernels, rows_of
from engine_cpu.ops import CpuOps
from engine_cpu.pages import map_pages
from engine_cpu.priority import ATTENTION
from engine_cpu.weights import LARGE_BLOCK, layout_for


class CpuDevice(Device):
    dtypes = ("bfloat16", "float16", "float32")
    shares_memory = True
    batch_invariant = True

    def __init__(self, isa: str, threads: int) -> None:
        self._kernels = Kernels(isa, threads)

    def ops(self, dtype: DType) -> Ops:
        return CpuOps(self._kernels)

    def describe(self) -> str:
        threads = self._kernels.threads
        return f"{self._kernels.set.name} on {threads} thread{'s' * (threads > 1)}"

    def free_memory(self) -> int:
        return host_resources().free_bytes

    def pages(self, size: int) -> Tensor:
        return map_pages(size)

    def copy(self, source: Tensor | None, target: Tensor) -> None:
        target.numpy()[...] = 0 if source is None else source.numpy()  # As in `upload`.

    def attention_priority(self, spec: AttentionSpec) -> Sequence[str]:
        return ATTENTION

    def graph_wrapper(self, ops: Ops, attentions: Sequence[Attention]) -> GraphWrapper:
        return NativeReplay(self._kernels, ops)

    def communicator(self, group: Group) -> Communicator:
        return join(group, CpuOps(self._kernels))

    def upload(self, source: ndarray, target: Tensor) -> None:
        target.numpy()[...] = source  # A large torch copy would wake torch's own threads.

    def peaks(self, format: WeightFormat) -> Peaks:
        """The best of several runs of loops that only read (512 MiB), or only multiply."""
        data = map_pages(512 << 20).view(-1, 256 << 10)
        data.numpy()[:] = 1
        multiply_adds = 4e9 * self._kernels.threads
        program = self._kernels.program()
        program.read_peak(rows_of(data))
        program.multiply_peak(layout_for(format, LARGE_BLOCK), multiply_adds)
        reading, multiplying = (np.diff([program.trace() for _ in range(10)]).min(0) / 1e9).tolist()
        return Peaks(data.nbytes / reading, 2 * multiply_adds / multiplying)

    def profile(self) -> Callable[[], list[Span]]:
        return self._kernels.profile()

    def close(self) -> None:
        self._kernels.pool.close()
