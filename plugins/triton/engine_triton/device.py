"""An opened GPU, of any vendor that torch drives through a module like `torch.cuda`."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor, distributed

from engine.plugin import (
    Attention,
    AttentionSpec,
    Communicator,
    Config,
    Device,
    DeviceInfo,
    DType,
    EngineError,
    GraphWrapper,
    Group,
    Ops,
    Pending,
    Span,
)
from engine_attention.tuning import Tuner, time_on_device
from engine_triton.graphs import DeviceGraphs, NoGraphs
from engine_triton.vendor import Abilities, GpuOptions, Runtime, system_memory

# Left free however high the utilisation, for kernels and graphs that the driver loads later.
_DRIVER_HEADROOM_BYTES = 256 * 2**20
# Likewise, for the tuner's buffers and the driver's copies of the graphs. Small GPUs leave less.
_CAPTURE_HEADROOM_BYTES = 2**30
# The share of unified memory that is left to the rest of the machine.
_HOST_HEADROOM = 0.1


class GpuDevice(Device):
    """One device of a runtime: the first, unless its placement leaves peers visible.

    All work goes to the default stream, in order, so a step never overtakes the one before it.
    """

    asynchronous = True

    def __init__(
        self, api: Runtime, info: DeviceInfo, abilities: Abilities, config: Config
    ) -> None:
        self.torch_device = torch.device(api.device_type, int(str(info.details.get("ordinal", 0))))
        self.dtypes, self.largest_allocation = abilities.dtypes, abilities.largest_allocation
        self._runtime: Any = torch.get_device_module(api.device_type)
        self._api, self._info, self._abilities, self._config = api, info, abilities, config
        self._unified = bool(info.details.get("unified_memory"))
        try:
            torch.ones(1, device=self.torch_device)  # Fails if torch has no kernels for this GPU.
            index = self.torch_device.index
            self._runtime.set_device(index)
            self._total: int = self._runtime.get_device_properties(index).total_memory
            self._free_at_start = self.free_memory()
        except (RuntimeError, AssertionError) as error:  # A CPU build of torch asserts.
            raise EngineError(
                f"torch {torch.__version__} cannot use {info.name}: {error}\nCheck that this build "
                "of torch supports the GPU and that no other process has it to itself."
            ) from error
        self._reserved_at_start: int = self._runtime.memory_reserved()
        self._timing_key: str | None = None
        self.tuner = self._make_tuner()
        self.batch_invariant = self.tuner.invariant

    def _make_tuner(self) -> Tuner:
        given = self._config.platform_options
        options = given if isinstance(given, GpuOptions) else GpuOptions()
        if not self._abilities.triton:
            if options.batch_invariant:
                raise EngineError(
                    f"Batch-invariant results need Triton, which does not support "
                    f"{self._info.name}. Leave the flag out."
                )
            return Tuner()
        import triton

        if triton.knobs.runtime.interpret:
            return Tuner(options.batch_invariant)
        identity = f"{self._info.name}, torch {torch.__version__}, Triton {triton.__version__}"
        self._timing_key = identity if options.tuning_seconds else None
        stopwatch = partial(time_on_device, self.torch_device)
        return Tuner(options.batch_invariant, stopwatch, identity, options.tuning_seconds)

    def ops(self, dtype: DType) -> Ops:
        if not self._abilities.triton:
            return super().ops(dtype)
        from engine_triton.ops import TritonOps

        return TritonOps(getattr(torch, dtype), self.torch_device, self.tuner)

    def describe(self) -> str:
        architecture = self._info.details.get("architecture", self._info.name)
        if self._abilities.triton:
            return f"Triton on {architecture}"
        return f"torch ops: Triton does not support {architecture}"

    def free_memory(self) -> int:
        self._runtime.empty_cache()
        if self._unified:  # The driver would count the page cache as taken.
            return system_memory("MemAvailable")
        try:
            return int(self._runtime.mem_get_info()[0])
        except RuntimeError as error:  # Some of Intel's drivers do not keep count.
            if "querying the available free memory" not in str(error):
                raise
            return self._total - int(self._runtime.memory_reserved())

    def cache_budget(self, rehearse: Callable[[], None]) -> int:
        """`--gpu-memory-utilization` of the GPU, less the weights and a step's measured peak.
        Where other processes have left less than that, it is what they have left."""
        runtime, share = self._runtime, self._config.gpu_memory_utilization
        runtime.empty_cache()
        runtime.reset_peak_memory_stats()
        try:
            rehearse()
        except torch.OutOfMemoryError as error:
            raise EngineError(
                f"{self._info.name} has too little memory for the largest step. Lower "
                "--max-num-batched-tokens or --max-num-seqs, or use --quantization int8."
            ) from error
        runtime.synchronize()
        peak, free = runtime.max_memory_reserved(), self.free_memory()
        reserved, total = runtime.memory_reserved(), self._total
        # What the driver lost includes libraries' own memory, but other processes disturb it.
        held = max(self._free_at_start - free, reserved - self._reserved_at_start)
        work = peak - reserved
        headroom = _DRIVER_HEADROOM_BYTES
        if self._api.new_graph and not self._config.enforce_eager:
            work *= 2  # The graphs' pool is apart, and no larger than the largest step needs.
            headroom += min(total // 16, _CAPTURE_HEADROOM_BYTES)
        allowed = total * share - held
        left = free - (total * _HOST_HEADROOM if self._unified else headroom)
        budget = int(min(allowed, left) - work)
        if budget <= 0:
            fix = "Raise --gpu-memory-utilization" if allowed < left else "Free some of its memory"
            raise EngineError(
                f"No memory is left for the KV cache on {self._info.name}: the model takes "
                f"{_gib(held)} and its steps {_gib(work)}, of {_gib(min(allowed, left) + held)} "
                f"that it may use. {fix}, lower --max-num-batched-tokens, or use "
                "--quantization int8."
            )
        return budget

    def attention_priority(self, spec: AttentionSpec) -> Sequence[str]:
        return self._abilities.attention.get(spec.kind, ["reference"])

    def timing_key(self) -> str | None:
        return self._timing_key

    def seconds(self, run: Callable[[], Tensor]) -> float:
        with self.tuner.measuring():  # Our kernels are timed with the tiles that they will have.
            run()
        return time_on_device(self.torch_device, [run])[0]

    def graph_wrapper(self, ops: Ops, attentions: Sequence[Attention]) -> GraphWrapper:
        if self._api.new_graph is None:
            return NoGraphs("this build of torch has no graphs for the device")
        sharing = self._config.tensor_parallel_size * self._config.decode_context_parallel_size
        if sharing > 1 and not self._api.captures_collectives:
            return NoGraphs(
                f"{self._api.name} graphs that hold collectives give wrong results in torch "
                f"{torch.__version__}; a later release, or --pipeline-parallel-size, has graphs"
            )
        return DeviceGraphs(self._runtime, self._api, ops, attentions, self.tuner)

    def communicator(self, group: Group) -> Communicator:
        if not distributed.is_backend_available(self._api.collectives):
            raise EngineError(
                f"torch {torch.__version__} was built without {self._api.collectives}, which GPUs "
                "need in order to work together. Install a build that has it."
            )
        from engine_triton.communicator import GpuCommunicator

        self.tuner.agree_through(group.common_store)
        details = self._info.details
        linked = any(details.get(f"{link}_fully_connected") for link in ("nvlink", "xgmi"))
        return GpuCommunicator(group, self._api.collectives, self.torch_device, linked)

    def upload(self, source: ndarray, target: Tensor) -> None:
        # torch's allocator does not reuse a pinned buffer until the copy from it has run.
        staging = torch.empty(source.shape, dtype=target.dtype, pin_memory=True)
        staging.numpy()[...] = source  # torch's copy would wake a thread for every core.
        target.copy_(staging, non_blocking=True)

    def fetch(self, tensor: Tensor) -> Pending[ndarray]:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        host.copy_(tensor, non_blocking=True)
        arrived = self._runtime.Event()
        arrived.record()
        return _Fetch(host, arrived, partial(self._runtime.set_device, self.torch_device.index))

    def profile(self) -> Callable[[], list[Span]]:
        stop = super().profile()

        def wait_and_stop() -> list[Span]:
            self._runtime.synchronize()  # A kernel that is still queued has no time yet.
            return stop()

        return wait_and_stop

    def close(self) -> None:
        # After a fault on the GPU every call fails, and would hide the error that named it.
        with suppress(RuntimeError):
            self._runtime.synchronize()
            gc.collect()
            self._runtime.empty_cache()


class _Fetch:
    """Waits for its own copy only, and not for the step that was queued behind it."""

    def __init__(self, host: Tensor, arrived: Any, set_device: Callable[[], None]) -> None:
        self._host, self._arrived, self._set_device = host, arrived, set_device

    def result(self) -> ndarray:
        # Another thread may read it. That starts on GPU 0, where waiting would make a context.
        self._set_device()
        if not self._arrived.query():
            self._arrived.synchronize()
        return self._host.numpy().copy()  # Callers keep results, and pinned memory is scarce.


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
