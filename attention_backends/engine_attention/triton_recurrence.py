"""Recurrent layers in Triton. A program owns part of one sequence's state for a whole step, so
it can read a block and then overwrite it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.plugin import Attention, AttentionSpec, Device

STATE_TILE = 2048  # Elements of a head's state in one program.
_CHANNELS, _TOKENS = 64, 32  # A convolution's tile.
LAYOUT = ["query_starts", "seq_lens", "block_tables"]


class TritonRecurrence(Attention):
    capturable = capturable_mixed = True

    def __init__(self, spec: AttentionSpec, device: Device) -> None:
        self.spec, self._device = spec, device
        self.block_size = spec.block_size or 16
        self._size = spec.state_size or 0
        self.block_bytes = 4 * spec.num_layers * spec.num_heads * spec.head_size * self._size

    def allocate(self, num_blocks: int) -> None:
        self.memory = self._states = torch.empty(0)  # Must go before the new cache can fit.
        self.share(self._device.pages(num_blocks * self.block_bytes).view(num_blocks, -1))

    def share(self, memory: Tensor) -> None:
        self.memory = memory
        self._states = memory.view(torch.float32).unflatten(1, (self.spec.num_layers, -1))

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        out, channels = x.new_empty(x.shape), x.shape[1]
        _convolve[self.batch.bucket.seqs, triton.cdiv(channels, _CHANNELS)](
            x, taps, out, *self._layout(layer), x.stride(0), *taps.stride(),
            CHANNELS=channels, SIZE=self._size, PAGE=self.block_size, TILE=_CHANNELS,
            TOKENS=_TOKENS, WIDTH=triton.next_power_of_2(self._size),
        )  # fmt: skip
        return out

    def scan(self, layer: int, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        out, (_, heads, head_size) = x.new_empty(x.shape), x.shape
        width = triton.next_power_of_2(self._size)
        tile = min(triton.next_power_of_2(head_size), math.ceil(STATE_TILE / width))
        _scan[self.batch.bucket.seqs, heads, triton.cdiv(head_size, tile)](
            x, decay, b, c, out, *self._layout(layer),
            *x.stride()[:2], decay.stride(0), *b.stride()[:2], *c.stride()[:2],
            GROUP=heads // b.shape[1], HEAD=head_size, SIZE=self._size, PAGE=self.block_size,
            TILE=tile, WIDTH=width,
        )  # fmt: skip
        return out

    def _layout(self, layer: int) -> tuple[Tensor | int, ...]:
        arrays, states = self.batch.device, self._states[:, layer]
        lengths = arrays.query_starts, arrays.seq_lens
        tables = arrays.block_tables
        return states, *lengths, tables, tables.stride(0), states.stride(0)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=LAYOUT)
def _convolve(
    x: tl.tensor, taps: tl.tensor, out: tl.tensor, states: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    table_stride: tl.tensor, page_stride: tl.tensor,
    stride: tl.tensor, tap_stride: tl.tensor, tap_channel_stride: tl.tensor,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (seqs, tiles of channels). A state is the latest inputs, [SIZE, CHANNELS]."""
    seq = tl.program_id(0).to(tl.int64)
    first_token, length = tl.load(query_starts + seq), tl.load(seq_lens + seq)
    count = tl.load(query_starts + seq + 1) - first_token
    if count == 0:
        return
    cached, table = length - count, block_tables + seq * table_stride
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = channel < CHANNELS
    inputs = x + first_token.to(tl.int64) * stride + channel
    origin = tl.load(table + (cached - 1) // PAGE, cached > 0, other=0).to(tl.int64)
    before, resumed = states + origin * page_stride + channel, inside & (cached > 0)

    for first in range(0, count, TOKENS):
        token = (first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        result = tl.zeros([TOKENS, TILE], tl.float32)
        for tap in tl.static_range(SIZE + 1):
            at = token + (tap - SIZE)  # Among the step's tokens; below 0, in the state.
            new = tl.load(inputs + at * stride, inside & (at >= 0) & (at < count), other=0.0)
            old = tl.load(before + (at + SIZE) * CHANNELS, resumed & (at < 0), other=0.0)
            gain = tl.load(taps + tap * tap_stride + channel * tap_channel_stride, inside)
            result += (new.to(tl.float32) + old) * gain
        target = out + (first_token + token) * CHANNELS + channel
        tl.store(target, result.to(out.dtype.element_ty), inside & (token < count))

    age = tl.arange(0, WIDTH)[:, None]
    earlier = tl.load(before + age * CHANNELS, resumed & (age < SIZE), other=0.0)
    tl.debug_barrier()  # Every thread has read the old state before any overwrites it.
    for block in range(cached // PAGE, (length - 1) // PAGE + 1):
        page = tl.load(table + block).to(tl.int64)
        place = tl.minimum((block + 1) * PAGE, length) - cached - SIZE + age
        cells = inside & (age < SIZE) & (page >= 0)
        state = tl.load(inputs + place.to(tl.int64) * stride, cells & (place >= 0), other=0.0)
        kept = (place + SIZE)[:, :, None] == tl.arange(0, WIDTH)[None, :, None]
        shifted = tl.sum(tl.where(kept, earlier[None, :, :], 0.0), axis=1)
        target_state = states + page * page_stride + age * CHANNELS + channel
        tl.store(target_state, state.to(tl.float32) + shifted, cells)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=LAYOUT)
def _scan(
    x: tl.tensor, decay: tl.tensor, b: tl.tensor, c: tl.tensor, out: tl.tensor, states: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    table_stride: tl.tensor, page_stride: tl.tensor,
    x_stride: tl.tensor, x_head_stride: tl.tensor, decay_stride: tl.tensor,
    b_stride: tl.tensor, b_group_stride: tl.tensor, c_stride: tl.tensor, c_group_stride: tl.tensor,
    GROUP: tl.constexpr, HEAD: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (seqs, heads, tiles of a head). The state, [heads, HEAD, SIZE], stays in registers."""
    seq, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    end, length = tl.load(query_starts + seq + 1), tl.load(seq_lens + seq)
    cached = length - (end - tl.load(query_starts + seq))
    if cached == length:
        return
    table = block_tables + seq * table_stride
    element, column = tl.program_id(2) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    rows, columns = element < HEAD, column < SIZE
    cells = states + (head * HEAD + element)[:, None] * SIZE + column[None, :]
    inside = rows[:, None] & columns[None, :]
    origin = tl.load(table + (cached - 1) // PAGE, cached > 0, other=0).to(tl.int64)
    state = tl.load(cells + origin * page_stride, inside & (cached > 0), other=0.0)
    tl.debug_barrier()  # Threads may hold copies of one cell: all read before any writes.

    x_head = x + head * x_head_stride + element
    b_group = b + head // GROUP * b_group_stride + column
    c_group = c + head // GROUP * c_group_stride + column
    for block in range(cached // PAGE, (length - 1) // PAGE + 1):
        start, stop = tl.maximum(block * PAGE, cached), tl.minimum((block + 1) * PAGE, length)
        for position in tl.range(start, stop, num_stages=3):
            token = (end - length + position).to(tl.int64)
            value = tl.load(x_head + token * x_stride, rows, other=0.0)
            b_row = tl.load(b_group + token * b_stride, columns, other=0.0)
            c_row = tl.load(c_group + token * c_stride, columns, other=0.0)
            fade = tl.load(decay + token * decay_stride + head)
            state = fade * state + value[:, None] * b_row[None, :]
            target = out + (token * tl.num_programs(1) + head) * HEAD + element
            tl.store(target, tl.sum(state * c_row[None, :], axis=1), rows)
        page = tl.load(table + block).to(tl.int64)
        tl.store(cells + page * page_stride, state, inside & (page >= 0))
