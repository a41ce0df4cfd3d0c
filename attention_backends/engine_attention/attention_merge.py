"""Merging attention over several runs of keys, and storing the result.

A run leaves three things for each row: the peak of its scores, as a base-2 logarithm; the total of
its weights, relative to that peak; and the sum of its values by those weights. Products that meet a
sum are explicit `fma`s, so that every copy of this code rounds alike.
"""

import triton
import triton.language as tl

NO_PEAK = tl.constexpr(-1e30)  # Finite, so that a row which sees no key has no weight, not NaN.


@triton.jit
def fold(
    peak: tl.tensor, total: tl.tensor, result: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_result: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Two runs as one. An empty run changes no bit of the other."""
    new_peak = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    fades = tl.broadcast_to(fade[:, None], result.shape)
    return (
        new_peak,
        tl.fma(total, fade, next_total * next_fade),
        tl.fma(result, fades, next_result * next_fade[:, None]),
    )


@triton.jit
def store_result(
    out: tl.tensor, sinks: tl.tensor, peak: tl.tensor, total: tl.tensor, result: tl.tensor,
    first_token: tl.tensor, kv_head: tl.tensor, row: tl.tensor, live: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE: tl.constexpr, PARTIAL: tl.constexpr,
) -> None:  # fmt: skip
    token, head = (first_token + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    if sinks is not None:
        sink = tl.load(sinks + head, live, other=0.0)
        new_peak = tl.maximum(peak, sink * 1.4426950408889634)
        fade = tl.exp2(peak - new_peak)
        weight = tl.exp2(
            tl.fma(sink, tl.full(sink.shape, 1.4426950408889634, tl.float32), -new_peak)
        )
        peak, total = new_peak, tl.fma(total, fade, weight)
        scale = fade / total
    else:
        total = tl.where(total == 0, 1.0, total)
        scale = 1 / total
    column = tl.arange(0, result.shape[1])[None, :]
    target = out + (token * (KV_HEADS * GROUP) + head) * (VALUE + PARTIAL)
    result = (result * scale[:, None]).to(out.dtype.element_ty)
    tl.store(target[:, None] + column, result, live[:, None] & (column < VALUE))
    if PARTIAL:
        log_total = (peak + tl.log2(total)) * 0.6931471805599453
        tl.store(target + VALUE, tl.where(peak < -1e29, -float("inf"), log_total), live)


@triton.jit
def store_part(
    part: tl.tensor, peak: tl.tensor, total: tl.tensor, result: tl.tensor, live: tl.tensor
) -> None:
    """A part is float32: [rows, width] results, then [rows] peaks, then [rows] totals."""
    ROWS: tl.constexpr = result.shape[0]
    WIDTH: tl.constexpr = result.shape[1]
    row = tl.arange(0, ROWS)
    tl.store(part + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], result, live[:, None])
    tl.store(part + ROWS * WIDTH + row, peak, live)
    tl.store(part + ROWS * (WIDTH + 1) + row, total, live)


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """True for the one program that may read what all have stored. It leaves the counter at 0."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def merge_parts(
    first: tl.tensor, count: tl.tensor, row: tl.tensor, live: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold these rows of consecutive parts in order, with AT_ONCE parts' loads in flight."""
    peak, total = tl.full(row.shape, NO_PEAK, tl.float32), tl.zeros(row.shape, tl.float32)
    result = tl.zeros([row.shape[0], WIDTH], tl.float32)
    cell = row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    for start in tl.range(0, count, AT_ONCE, num_stages=1):
        for step in tl.static_range(AT_ONCE):
            part, held = (
                first + (start + step) * (ROWS * (WIDTH + 2)),
                live & (start + step < count),
            )
            peak, total, result = fold(
                peak, total, result,
                tl.load(part + ROWS * WIDTH + row, held, NO_PEAK, cache_modifier=".cg"),
                tl.load(part + ROWS * (WIDTH + 1) + row, held, 0.0, cache_modifier=".cg"),
                tl.load(part + cell, held[:, None], 0.0, cache_modifier=".cg"),
            )  # fmt: skip
    return peak, total, result
