"""The least time in which a device could do a piece of work.

The work is counted at its smallest and is granted both measured peaks at once, so a result's
share of the limit is flattered only by weights that stay in the processor's cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from engine.executor import measure_peaks, start_executor
from engine.models.builder.parts import Parts
from engine.models.builder.spec import ModelSpec
from engine.models.hub.finding import find_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Capacity, Config, Peaks

if TYPE_CHECKING:  # `make gpu-check` counts costs where the client's libraries may be missing.
    from engine_bench.timing import Timing


@dataclass(frozen=True)
class Costs:
    """What a model asks of a device. A multiply-add is two operations."""

    step_bytes: int
    """The weights that every step reads."""
    kv_bytes: int
    """For each token of context."""
    prompt_ops: int
    """For a token whose successor is known: its last layer need only make a key and a value."""
    output_ops: int
    """For a token whose successor is wanted: every layer, and the LM head."""
    attention_ops: int
    """For each query and token of its context, in one layer."""
    layers: int


@dataclass(frozen=True)
class Limit:
    peaks: Peaks
    costs: Costs

    def least_seconds(
        self, timings: Sequence[Timing], concurrency: int | None = None, *, prefill: bool = True
    ) -> float:
        """For these requests, `concurrency` at a time. Without `prefill`: from the first token."""
        costs = self.costs
        ops = kv_tokens = 0
        for timing in timings:
            prompt, cached = timing.prompt_tokens, timing.cached_tokens
            decoded = max(timing.output_tokens - 1, 0)
            context = _sum_between(prompt, prompt + decoded)
            ops += decoded * costs.output_ops + context * costs.layers * costs.attention_ops
            # One read of a shared prefix could serve every request that has it.
            kv_tokens += context - decoded * (cached + 1)
            if prefill:
                known = max(prompt - 1, cached)
                pairs = _sum_between(cached, known) * (costs.layers - 1) + prompt * costs.layers
                ops += (known - cached) * costs.prompt_ops + costs.output_ops
                ops += pairs * costs.attention_ops
        lengths = [timing.output_tokens - (not prefill) for timing in timings]
        steps = max(*lengths, sum(lengths) / (concurrency or len(timings)))
        read = steps * costs.step_bytes + kv_tokens * costs.kv_bytes
        return max(ops / self.peaks.ops_per_second, read / self.peaks.read_bytes_per_second)


def _sum_between(low: int, high: int) -> int:
    """low + 1, and so on up to high."""
    return (high * (high + 1) - low * (low + 1)) // 2


def model_costs(spec: ModelSpec, weight_bytes: int, kv_bytes: int) -> Costs:
    spec.build(parts := Parts("float32", 1))
    used = {matrix: int(math.prod(matrix.shape) * matrix.used) for matrix in parts.matrices}
    multiplied, held = sum(used.values()), sum(math.prod(matrix.shape) for matrix in used)
    early = sum(n for m, n in used.items() if m.layer not in (None, spec.num_layers - 1))
    layers = [cache.spec for cache in parts.caches if not cache.spec.recurrent]
    last = layers[-1] if layers else None
    keys_and_values = 2 * last.num_kv_heads * last.head_size * spec.hidden_size if last else 0
    return Costs(
        # A step reads next to none of a separate embedding table, or of the experts not chosen.
        step_bytes=weight_bytes * multiplied // held,
        kv_bytes=kv_bytes,
        prompt_ops=2 * (early + keys_and_values),
        output_ops=2 * multiplied,
        attention_ops=4 * last.num_heads * last.head_size if last else 0,
        layers=len(layers),
    )


def find_capacity(config: Config) -> Capacity:
    """Load the model, to see what it takes."""
    with closing(start_executor(config)) as executor:
        return executor.capacity


def measure_limit(config: Config, capacity: Capacity | None = None) -> Limit:
    """Opens the device in this process, and loads the model unless its capacity is given."""
    capacity = capacity or find_capacity(config)
    return limit_for(config, capacity.weight_bytes, capacity.block_bytes // capacity.block_size)


def limit_for(config: Config, weight_bytes: int, kv_bytes: int) -> Limit:
    """Opens the device in this process, and reads no weights."""
    costs = model_costs(model_spec(find_checkpoint(config, weights=False)), weight_bytes, kv_bytes)
    bits = 16 * costs.step_bytes / costs.output_ops  # For each weight that is multiplied.
    if config.quantization is None and bits < 12:  # It is stored quantised.
        config = replace(config, quantization="int4" if bits < 7 else "int8")
    return Limit(measure_peaks(config), costs)
