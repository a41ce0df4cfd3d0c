"""Device graphs for decoding: CUDA's, HIP's and XPU's, which torch gives one interface."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.plugin import Bucket, EngineError, GraphWrapper, Limits, Ops, Step
from engine_triton.platform import Runtime

# Above the last size a step is long enough to hide the cost of launching its kernels.
_BATCH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


class NoGraphs(GraphWrapper):
    """Runs every step eagerly, and says why."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def describe(self) -> str:
        return f"eager: {self._reason}"


class DeviceGraphs(GraphWrapper):
    """One graph for each decode batch size, all in one memory pool. Prefills run eagerly.

    `runtime` is torch's module for the device, such as `torch.cuda`.
    """

    captures_compiled = True

    def __init__(self, runtime: Any, api: Runtime, ops: Ops) -> None:
        self._runtime, self._api, self._ops = runtime, api, ops
        self._pool = runtime.graph_pool_handle()
        self._stream = runtime.Stream()  # Graphs share a pool's memory only within one stream.
        self._outputs: dict[torch.dtype, Tensor] = {}
        self._sizes: set[int] = set()

    def buckets(self, limits: Limits) -> list[Bucket]:
        most = min(limits.max_seqs, limits.max_tokens, limits.max_logit_rows, _BATCH_SIZES[-1])
        sizes = [size for size in _BATCH_SIZES if size < most] + [most]
        return [Bucket(size, size, size, 1, limits.max_model_len) for size in sizes]

    def capture(self, step: Step, bucket: Bucket) -> Callable[[], Tensor]:
        assert self._api.new_graph is not None
        runtime, graph = self._runtime, self._api.new_graph()
        if not self._sizes:
            gc.collect()  # Freeing an earlier engine's graph in mid-capture would spoil this one.
        try:
            # An eager run compiles the kernels and makes the libraries' workspaces for the stream.
            self._stream.wait_stream(runtime.current_stream())
            with runtime.stream(self._stream):
                output = self._output_like(step.run(self._ops))
            options = self._api.capture_options
            with runtime.graph(graph, pool=self._pool, stream=self._stream, **options):
                output.copy_(step.run(self._ops))
        except RuntimeError as error:
            # Ending a spoilt capture raises too, and says only that something went wrong before.
            first = error.__context__ or error
            raise EngineError(
                f"Capturing the {self._api.name} graph for {bucket.tokens} tokens failed: "
                f"{first}\nIf memory ran out, lower --gpu-memory-utilization. Otherwise try "
                "another --attention-backend, or run without graphs by passing --enforce-eager."
            ) from error
        self._sizes.add(bucket.seqs)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def describe(self) -> str:
        sizes = f"{len(self._sizes)} decode batch sizes up to {max(self._sizes, default=0)}"
        return f"{self._api.name} graphs for {sizes}"

    def _output_like(self, result: Tensor) -> Tensor:
        """Graphs share a buffer for each dtype, so the pool keeps nothing alive between replays."""
        shared = self._outputs.get(result.dtype)
        if shared is None or len(shared) < result.numel():
            shared = self._outputs[result.dtype] = result.new_empty(result.numel())
        return shared[: result.numel()].view(result.shape)
