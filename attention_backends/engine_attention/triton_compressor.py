"""`Attention.compress` in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from engine_attention.paged import PagedAttention
from engine_attention.sparse_attention import place_of

_CELLS = 4096  # Of a window's scores, in one program.


class TritonCompressor(PagedAttention):
    capturable = capturable_mixed = True

    def compress(self, layer: int, scores: Tensor, values: Tensor) -> Tensor:
        self.write(layer, scores, values)
        (tokens, heads, size), window = scores.shape, self.spec.window or 0
        arrays, pages, out = self.batch.device, self.pages(layer), scores.new_empty(tokens, size)
        depth = triton.next_power_of_2(window)
        tile = min(max(_CELLS // depth, 1), triton.next_power_of_2(size))
        _compress[tokens, triton.cdiv(size, tile)](
            *pages, out, arrays.query_starts, arrays.seq_lens, arrays.block_tables,
            self.batch.bucket.seqs, arrays.block_tables.stride(0), *pages[0].stride()[:3],
            WINDOW=window, GROUP=window // heads, HEAD=size, PAGE=self.block_size,
            DEPTH=depth, TILE=tile,
        )  # fmt: skip
        return out


@triton.jit(
    do_not_specialize=["seqs", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "block_tables"],
)
def _compress(
    score_pages: tl.tensor, value_pages: tl.tensor, out: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    seqs: tl.tensor, table_stride: tl.tensor,
    page_stride: tl.tensor, slot_stride: tl.tensor, head_stride: tl.tensor,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, PAGE: tl.constexpr,
    DEPTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Grid: (tokens, tiles of a head)."""
    seq, length = place_of(query_starts, seq_lens, seqs)
    element = tl.program_id(1) * TILE + tl.arange(0, TILE)
    result = tl.zeros([TILE], tl.float32)
    if (length > 0) & (length % GROUP == 0):
        age = tl.arange(0, DEPTH)
        position = length - WINDOW + age
        seen = (position >= 0) & (age < WINDOW)
        page = tl.load(block_tables + seq * table_stride + position // PAGE, seen, other=0)
        row = page.to(tl.int64) * page_stride + position % PAGE * slot_stride
        at = (row + age // GROUP * head_stride)[:, None] + element[None, :]
        held = seen[:, None] & (element < HEAD)[None, :]
        score = tl.load(score_pages + at, held, other=0.0).to(tl.float32)
        score = tl.where(seen[:, None], score, -float("inf"))
        weight = tl.exp(score - tl.max(score, axis=0)[None, :])
        value = tl.load(value_pages + at, held, other=0.0).to(tl.float32)
        result = tl.sum(weight * value, axis=0) / tl.sum(weight, axis=0)
    target = out + tl.program_id(0).to(tl.int64) * HEAD + element
    tl.store(target, result.to(out.dtype.element_ty), element < HEAD)
