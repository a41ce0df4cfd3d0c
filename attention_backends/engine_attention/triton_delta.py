"""The gated delta rule in Triton: token by token, or in chunks whose work is matmuls.

In a chunk, token i writes u[i] = strength[i] * (v[i] - what its key recalls). That depends on the
earlier u linearly, so (I + A) u = strength * (v - what the chunk's first state recalls), with A
lower triangular. `_solve_chunks` inverts that for all chunks at once, which leaves `_run_chunks`
five matmuls a chunk. A state is [heads, HEAD, SIZE], and a program owns some of its rows.
"""

import math

import triton
import triton.language as tl
from torch import Tensor, float32

from engine_attention.triton_recurrence import LAYOUT, STATE_TILE, TritonRecurrence
from engine_attention.tuning import tuner_of

_CHUNK = 16  # tokens. A sequence with fewer in the step goes token by token.
_SOLVERS = 16  # Programs that share one head's chunks.
_CHUNK_TILE = 32  # Rows of the state in a program of `_run_chunks`.
_NEVER = 1 << 30


class TritonDeltaRule(TritonRecurrence):
    def delta_rule(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        strengths: Tensor,
    ) -> Tensor:
        out, (tokens, heads, size) = values.new_empty(values.shape), values.shape
        bucket, width = self.batch.bucket, max(triton.next_power_of_2(self._size), 16)
        inputs = queries, keys, values, log_decay, strengths
        strides = [stride for each in inputs for stride in each.stride()[:-1]]
        arguments = *inputs, out, *self._layout(layer), *strides
        shape = {"GROUP": heads // keys.shape[1], "HEAD": size, "SIZE": self._size}
        shape |= {"PAGE": self.block_size, "WIDTH": width}
        # Where a chunk begins changes its rounding, and its sums need one decay for a whole head.
        decays = log_decay.shape[2]
        chunks = bucket.query_len >= _CHUNK and decays == 1 and not tuner_of(self._device).invariant
        tile = min(triton.next_power_of_2(size), math.ceil(STATE_TILE / width))
        _run_tokens[bucket.seqs, heads, triton.cdiv(size, tile)](
            *arguments, **shape, TILE=tile, DECAYS=decays, BELOW=_CHUNK if chunks else _NEVER
        )
        if chunks:
            solved = values.new_empty(tokens, heads, 2 * _CHUNK, dtype=float32)
            exact = {"PRECISION": "ieee" if self.spec.dtype == "float32" else None}
            _solve_chunks[bucket.seqs, heads, _SOLVERS](
                solved, *arguments, **shape, **exact, CHUNK=_CHUNK, LEVELS=_CHUNK.bit_length() - 1
            )
            _run_chunks[bucket.seqs, heads, triton.cdiv(size, _CHUNK_TILE)](
                solved, *arguments, **shape, **exact, CHUNK=_CHUNK, TILE=_CHUNK_TILE, num_stages=2
            )
        return out


@triton.jit
def _unit(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Rows in float32, each scaled to a length of 1."""
    x = tl.load(pointers, inside, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + 1e-6)


@triton.jit
def _chunk_at(position: tl.tensor, PAGE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """Chunks are counted through a sequence, and none crosses the edge of a block."""
    return position // PAGE * ((PAGE + CHUNK - 1) // CHUNK) + position % PAGE // CHUNK


@triton.jit
def _span(
    chunk: tl.tensor, cached: tl.tensor, length: tl.tensor, PAGE: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The positions of a chunk that are in this step."""
    in_block: tl.constexpr = (PAGE + CHUNK - 1) // CHUNK
    block = chunk // in_block
    start = block * PAGE + chunk % in_block * CHUNK
    stop = tl.minimum(tl.minimum(start + CHUNK, (block + 1) * PAGE), length)
    return tl.maximum(start, cached), stop


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=LAYOUT)
def _run_tokens(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, logs: tl.tensor, strengths: tl.tensor,
    out: tl.tensor, states: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    table_stride: tl.tensor, page_stride: tl.tensor,
    q_stride: tl.tensor, q_head: tl.tensor, k_stride: tl.tensor, k_head: tl.tensor,
    v_stride: tl.tensor, v_head: tl.tensor, log_stride: tl.tensor, log_head: tl.tensor,
    strength_stride: tl.tensor,
    GROUP: tl.constexpr, HEAD: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, DECAYS: tl.constexpr, BELOW: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (seqs, heads, tiles of a head). It takes the sequences of fewer than BELOW tokens."""
    seq, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    end, length = tl.load(query_starts + seq + 1), tl.load(seq_lens + seq)
    count = end - tl.load(query_starts + seq)
    if (count == 0) | (count >= BELOW):
        return
    cached, table = length - count, block_tables + seq * table_stride
    element, column = tl.program_id(2) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    rows, columns = element < HEAD, column < SIZE
    cells, inside = (
        states + (head * HEAD + element)[:, None] * SIZE + column,
        rows[:, None] & columns,
    )
    origin = tl.load(table + (cached - 1) // PAGE, cached > 0, other=0).to(tl.int64)
    state = tl.load(cells + origin * page_stride, inside & (cached > 0), other=0.0)
    tl.debug_barrier()  # Threads may hold copies of one cell: all read before any writes.

    for block in range(cached // PAGE, (length - 1) // PAGE + 1):
        start, stop = tl.maximum(block * PAGE, cached), tl.minimum((block + 1) * PAGE, length)
        for position in tl.range(start, stop, num_stages=3):
            token = (end - length + position).to(tl.int64)
            query = _unit(q + token * q_stride + head // GROUP * q_head + column, columns)
            key = _unit(k + token * k_stride + head // GROUP * k_head + column, columns)
            value = tl.load(v + token * v_stride + head * v_head + element, rows, other=0.0)
            strength = tl.load(strengths + token * strength_stride + head).to(tl.float32)
            if DECAYS == 1:
                log = tl.load(logs + token * log_stride + head * log_head)
            else:
                log = tl.load(logs + token * log_stride + head * log_head + column, columns, 0.0)
            state *= tl.exp(log.to(tl.float32))
            change = strength * (value.to(tl.float32) - tl.sum(state * key, axis=1))
            state += change[:, None] * key
            result = tl.sum(state * query, axis=1) * SIZE**-0.5
            target = out + (token * tl.num_programs(1) + head) * HEAD + element
            tl.store(target, result.to(out.dtype.element_ty), rows)
        page = tl.load(table + block).to(tl.int64)
        tl.store(cells + page * page_stride, state, inside & (page >= 0))


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=LAYOUT)
def _solve_chunks(
    solved: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, logs: tl.tensor, strengths: tl.tensor,
    out: tl.tensor, states: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    table_stride: tl.tensor, page_stride: tl.tensor,
    q_stride: tl.tensor, q_head: tl.tensor, k_stride: tl.tensor, k_head: tl.tensor,
    v_stride: tl.tensor, v_head: tl.tensor, log_stride: tl.tensor, log_head: tl.tensor,
    strength_stride: tl.tensor,
    GROUP: tl.constexpr, HEAD: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (seqs, heads, programs that take chunks in turn). A token's row of `solved` is its row
    of inverse(I + A) * strength, and then how much its query sees of each u of the chunk."""
    seq, head = tl.program_id(0), tl.program_id(1)
    end, length = tl.load(query_starts + seq + 1), tl.load(seq_lens + seq)
    count = end - tl.load(query_starts + seq)
    if count < CHUNK:
        return
    cached, column, index = length - count, tl.arange(0, WIDTH)[None, :], tl.arange(0, CHUNK)
    i, j = index[:, None], index[None, :]
    first, last = _chunk_at(cached, PAGE, CHUNK), _chunk_at(length - 1, PAGE, CHUNK)
    for chunk in range(first + tl.program_id(2), last + 1, tl.num_programs(2)):
        start, stop = _span(chunk, cached, length, PAGE, CHUNK)
        token, live = (end - length + start + index).to(tl.int64), start + index < stop
        rows, inside = token[:, None], live[:, None] & (column < SIZE)
        query = _unit(q + rows * q_stride + head // GROUP * q_head + column, inside)
        key = _unit(k + rows * k_stride + head // GROUP * k_head + column, inside)
        strength = tl.load(strengths + token * strength_stride + head, live, 0.0).to(tl.float32)
        log = tl.load(logs + token * log_stride + head * log_head, live, 0.0).to(tl.float32)
        # From token j to token i. A difference of two running sums would lose its digits.
        decay = tl.exp(tl.cumsum(tl.where(i > j, log[:, None], 0.0), axis=0))
        overlap = tl.dot(key, tl.trans(key), input_precision=PRECISION) * decay * strength[:, None]
        # The inverse of blocks of 2, 4, 8 and so on along the diagonal, each from the last.
        inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i > j) & ((i ^ j) == 1), overlap, 0.0)
        for level in tl.static_range(1, LEVELS):
            corner = tl.where((i > j) & ((i ^ j) >> level == 1), overlap, 0.0)
            corner = tl.dot(corner, inverse, input_precision="ieee")
            inverse -= tl.dot(inverse, corner, input_precision="ieee")
        seen = tl.dot(query, tl.trans(key), input_precision=PRECISION) * decay
        target = solved + (rows * tl.num_programs(1) + head) * 2 * CHUNK + j
        tl.store(target, inverse * strength[None, :], live[:, None])
        tl.store(target + CHUNK, tl.where(i >= j, seen, 0.0), live[:, None])


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=LAYOUT)
def _run_chunks(
    solved: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, logs: tl.tensor, strengths: tl.tensor,
    out: tl.tensor, states: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    table_stride: tl.tensor, page_stride: tl.tensor,
    q_stride: tl.tensor, q_head: tl.tensor, k_stride: tl.tensor, k_head: tl.tensor,
    v_stride: tl.tensor, v_head: tl.tensor, log_stride: tl.tensor, log_head: tl.tensor,
    strength_stride: tl.tensor,
    GROUP: tl.constexpr, HEAD: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (seqs, heads, tiles of a head). It holds its rows of the state transposed."""
    seq, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    end, length = tl.load(query_starts + seq + 1), tl.load(seq_lens + seq)
    count = end - tl.load(query_starts + seq)
    if count < CHUNK:
        return
    cached, table = length - count, block_tables + seq * table_stride
    column, index = tl.arange(0, WIDTH), tl.arange(0, CHUNK)
    element = tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    cells = states + (head * HEAD + element) * SIZE + column[:, None]
    held = (element < HEAD) & (column < SIZE)[:, None]
    origin = tl.load(table + (cached - 1) // PAGE, cached > 0, other=0).to(tl.int64)
    state = tl.load(cells + origin * page_stride, held & (cached > 0), other=0.0)
    tl.debug_barrier()

    for chunk in range(_chunk_at(cached, PAGE, CHUNK), _chunk_at(length - 1, PAGE, CHUNK) + 1):
        start, stop = _span(chunk, cached, length, PAGE, CHUNK)
        token, live = (end - length + start + index).to(tl.int64), start + index < stop
        rows, inside = token[:, None], live[:, None] & (column < SIZE)[None, :]
        query = _unit(q + rows * q_stride + head // GROUP * q_head + column[None, :], inside)
        key = _unit(k + rows * k_stride + head // GROUP * k_head + column[None, :], inside)
        own = live[:, None] & (element < HEAD)
        value = tl.load(v + rows * v_stride + head * v_head + element, own, 0.0).to(tl.float32)
        log = tl.load(logs + token * log_stride + head * log_head, live, 0.0).to(tl.float32)
        source = solved + (rows * tl.num_programs(1) + head) * 2 * CHUNK + index[None, :]
        inverse = tl.load(source, live[:, None], other=0.0)
        seen = tl.load(source + CHUNK, live[:, None], other=0.0)
        since = tl.exp(tl.cumsum(log, axis=0))[:, None]
        until = tl.exp(tl.sum(tl.where(index[None, :] > index[:, None], log[None, :], 0.0), axis=1))

        missing = value - since * tl.dot(key, state, input_precision=PRECISION)
        change = tl.dot(inverse, missing, input_precision=PRECISION)
        result = since * tl.dot(query, state, input_precision=PRECISION)
        result = tl.dot(seen, change, result, input_precision=PRECISION) * SIZE**-0.5
        target = out + (rows * tl.num_programs(1) + head) * HEAD + element
        tl.store(target, result.to(out.dtype.element_ty), own)
        state *= tl.exp(tl.sum(log, axis=0))
        state = tl.dot(tl.trans(key), change * until[:, None], state, input_precision=PRECISION)
        if (stop % PAGE == 0) | (stop == length):
            page = tl.load(table + start // PAGE).to(tl.int64)
            tl.store(cells + page * page_stride, state, held & (page >= 0))
