"""The engine's speed on one shape, and how near that is to the device's limits."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from engine.executor import Executor
from engine.models.builder.parts import Matrix
from engine.models.registry import model_spec
from engine.plugin import Peaks, WorkerWrapper
from engine.scheduler import Sampling, Scheduler
from engine.scheduler import Sequence as Tokens
from engine_bench.limit import Costs, model_costs
from tools.gpu_check.kernels import device_spans, idleness, summary
from tools.gpu_check.workloads import Request, Workloads, measure, steps

Emit = Callable[[dict[str, Any]], None]
_PROFILED_STEPS = 8


class Ours:
    """The scheduler and the worker, without a tokenizer or HTTP."""

    def __init__(self, executor: Executor) -> None:
        self._scheduler = Scheduler(
            executor.capacity,
            executor.submit,
            prefix_caching=False,
            submit_early=executor.submit_early,
        )
        self._sequences: list[Tokens] = []

    def add(self, request: Request) -> None:
        settings: dict[str, Any] = {"seed": len(self._sequences), **request.sampling}
        sampling = Sampling(max_tokens=request.output_tokens, **settings)
        self._sequences.append(Tokens(request.prompt, sampling))
        self._scheduler.add(self._sequences[-1])

    def step(self) -> list[int]:
        for sequence in self._scheduler.step():
            if sequence.error:
                raise sequence.error
        counts = [len(each.tokens) - each.prompt_len for each in self._sequences]
        if not self._scheduler.busy and counts != [s.sampling.max_tokens for s in self._sequences]:
            raise RuntimeError("A request ended early: the context is too short for the workload.")
        return counts

    def clear(self) -> None:
        self._sequences = []


def decode_bytes(matrices: Sequence[Matrix], costs: Costs, batch: int, context: int) -> float:
    """What a step reads: the weights as they are held, and the KV. Of the experts it counts those
    that some token chooses, if tokens choose evenly and independently."""
    weights = sum(each.value.nbytes * (1 - (1 - each.used) ** batch) for each in matrices)
    return weights + batch * context * costs.kv_bytes


def prefill_ops(costs: Costs, length: int) -> int:
    """The least that a prompt takes: only its last token needs the last layer and the head."""
    pairs = length * (length - 1) // 2 * (costs.layers - 1) + length * costs.layers
    return (length - 1) * costs.prompt_ops + costs.output_ops + pairs * costs.attention_ops


def time_engine(emit: Emit, executor: Executor, loads: Workloads, peaks: Peaks) -> None:
    capacity = executor.capacity
    per_token = capacity.block_bytes // capacity.block_size
    costs = model_costs(model_spec(executor.checkpoint), capacity.weight_bytes, per_token)
    matrices = _matrices(executor)

    length = len(loads.prefill()[0].prompt)
    limits = {"prefill": peaks.ops_per_second * length / prefill_ops(costs, length)}
    for name, requests in loads.decodes().items():
        context = len(requests[0].prompt) + requests[0].output_tokens // 2
        read = decode_bytes(matrices, costs, len(requests), context)
        limits[name] = len(requests) * peaks.read_bytes_per_second / read

    def with_shares(rates: dict[str, float]) -> None:
        for key, rate in rates.items():
            name = key.removesuffix("_tokens_per_second")
            emit({key: rate} | ({f"{name}_share": rate / limits[name]} if name in limits else {}))

    engine = Ours(executor)
    measure(engine, loads, with_shares)
    with device_spans() as spans:
        *_, end = steps(engine, loads.serving(), staggered=True)
    if spans:
        emit({**idleness(spans), "profiled_serving_tokens_per_second": end.tokens / end.seconds})


def profile_engine(emit: Emit, executor: Executor, loads: Workloads) -> None:
    """The kernels of a step of each decode, of the prefill, and of the serving run."""
    engine, found = Ours(executor), {}
    for name, requests in loads.decodes().items():
        run = steps(engine, [Request(each.prompt, 3 * _PROFILED_STEPS) for each in requests])
        next(moment for moment in run if moment.decoding)
        next(run)  # No step in flight holds a prompt now.
        with device_spans() as spans:  # As many steps are launched as are waited for.
            list(islice(run, _PROFILED_STEPS))
        list(run)
        found[name] = spans, _PROFILED_STEPS
    for name, requests in (("prefill", loads.prefill()), ("serving", loads.serving())):
        with device_spans() as spans:
            count = len(list(steps(engine, requests, staggered=name == "serving")))
        found[name] = spans, count
    emit({"profile": {name: summary(*each) for name, each in found.items() if each[0]}})


def _matrices(executor: Executor) -> Sequence[Matrix]:
    """No interface gives each one's size, and a head is often held wider than the layers."""
    worker: Any = vars(executor)["worker"]
    while isinstance(worker, WorkerWrapper):
        worker = worker.worker
    return list(worker._setup.models[0].parts.matrices)
