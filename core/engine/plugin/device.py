"""An opened device: everything that core asks of hardware."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin.attention import Attention, AttentionSpec
from engine.plugin.communicator import Communicator, Group
from engine.plugin.compiler import Compiler
from engine.plugin.config import DType, WeightFormat
from engine.plugin.graphs import GraphWrapper
from engine.plugin.inductor import Inductor
from engine.plugin.ops import Ops
from engine.plugin.profile import Peaks, Span, start_torch_profile
from engine.plugin.worker import Pending, Ready


class Device(ABC):
    """Only `free_memory` is required. Everything else defaults to a reference."""

    torch_device: torch.device = torch.device("cpu")
    """Where the runner keeps its buffers. A runtime without torch tensors leaves it on the host."""

    dtypes: tuple[DType, ...] = ("float32", "bfloat16", "float16")
    """What `--dtype` may be. The first is used for a model whose own dtype is not listed."""

    asynchronous: bool = False
    """True if ops return before they have run, so the host should plan one step ahead."""

    batch_invariant: bool = False
    """True if its ops give a token the same bits in any step. If the attention backends that are
    chosen do too, speculation changes no output, and is on by default."""

    shares_memory: bool = False
    """True if its memory is the machine's own, which other programs need too. By default the KV
    cache is then sized for requests of a usual length, and not for the longest."""

    largest_allocation: int | None = None
    """The most bytes in one tensor, if the device has such a limit. The KV cache keeps to it."""

    def ops(self, dtype: DType) -> Ops:
        """The ops for a model of this dtype."""
        return Ops(getattr(torch, dtype), self.torch_device)

    def describe(self) -> str:
        """Its kernels in a few words, for the start-up log."""
        return "torch reference ops"

    @abstractmethod
    def free_memory(self) -> int:
        """The bytes that can still be allocated. An allocator that holds on to the memory of
        dropped tensors gives it back first: a worker that goes to sleep relies on that."""

    def cache_budget(self, rehearse: Callable[[], None]) -> int:
        """The most to give the KV cache, once the weights are loaded. By default: half of what
        is free. `rehearse` runs the largest step eagerly, for a device that measures its peak."""
        return self.free_memory() // 2

    def pages(self, size: int) -> Tensor:
        """This many zero bytes, for a KV cache that several attentions share."""
        return torch.zeros(size, dtype=torch.uint8, device=self.torch_device)

    def copy(self, source: Tensor | None, target: Tensor) -> None:
        """Copy between two runs of `pages`, in order with the steps. None stands for zeros."""
        target[...] = 0 if source is None else source

    def attention_priority(self, spec: AttentionSpec) -> Sequence[str]:
        """The names of attention backends, best first. One that is not installed is skipped.

        For each of `dtypes`, one must accept standard attention with grouped heads of 64.
        """
        return ["reference"]

    def timing_key(self) -> str | None:
        """What its speed depends on, such as its model and software. With one, core times the
        attention backends that work, takes the fastest, and stores the times under this key.
        None, the default: it takes the first. All workers of a model must answer alike in that."""
        return None

    def seconds(self, run: Callable[[], Tensor]) -> float:
        """How long the device takes over `run`, which may be called many times. By default: the
        best of several runs by the host's clock."""
        return _best_seconds(self, run)

    def graph_wrapper(self, ops: Ops, attentions: Sequence[Attention]) -> GraphWrapper:
        """How to replay the steps of a model that uses these ops and attentions."""
        return GraphWrapper()

    def compiler(self) -> Compiler:
        """What `--compile` uses."""
        return Inductor(self.torch_device)

    def communicator(self, group: Group) -> Communicator:
        """Join a group of workers."""
        return Communicator(group, "gloo")

    def upload(self, source: ndarray, target: Tensor) -> None:
        """Copy to the device without waiting for it. The caller may change `source` at once."""
        target.copy_(torch.from_numpy(source))

    def fetch(self, tensor: Tensor) -> Pending[ndarray]:
        """Begin a copy to the host, of a tensor or a `DeviceArray`. Reading the result is a step's
        only wait for the device. Copies arrive in order."""
        return Ready(tensor.cpu().numpy())

    def peaks(self, format: WeightFormat) -> Peaks:
        """Measure read bandwidth, and the matmul rate for weights of this format.

        By default: the best of several sums over 1 GiB, and of large torch matmuls.
        """
        dtype = getattr(torch, format if format in self.dtypes else self.dtypes[0])
        side, repeats = (8192, 10) if self.asynchronous else (1024, 1)
        data = torch.ones(2**28, device=self.torch_device)
        matrix = torch.randn(side, side, device=self.torch_device).to(dtype)
        return Peaks(
            data.nbytes / _best_seconds(self, data.sum, repeats),
            2 * side**3 / _best_seconds(self, lambda: matrix @ matrix.T, repeats),
        )

    def profile(self) -> Callable[[], list[Span]]:
        """Begin to note the time of every op. The function returned, called once and on the same
        thread, stops and says what has run. By default: with torch's profiler."""
        return start_torch_profile()

    def close(self) -> None:  # noqa: B027 - optional
        """Release whatever outlives its tensors, such as threads and memory pools."""


def _best_seconds(device: Device, run: Callable[[], Tensor], repeats: int = 1) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        results = [run() for _ in range(repeats)]
        device.fetch(results[-1].flatten()[:1].float()).result()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
