"""Loading the fields of a quantised weight from its planes: see `engine_triton.layouts`.

Triton keeps a tile in registers, from its loads to `tl.dot`, only if it is made of those loads and
of constants alone: no `tl.arange`, no argument, no reduction. So fields are spread out by joins.
Tiles of fewer than four groups need a shift that is no constant, and are slower for it.
"""

import triton
import triton.language as tl


@triton.jit
def load_words(
    plane: tl.tensor, output: tl.tensor, first: tl.tensor, word: tl.tensor,
    WORDS: tl.constexpr, COUNT: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[COUNT, outputs, words] from the first block on. A row has BLOCKS of WORDS, then zeros."""
    output, block = output[None, :, None], first + tl.arange(0, COUNT)[:, None, None]
    panel = (output // 16).to(tl.int64) * (BLOCKS * 16 * WORDS)
    within = (output % 16).to(tl.int32) * WORDS + word[None, None, :]
    cells = plane + panel + within + block * (16 * WORDS)
    return tl.load(cells, block < BLOCKS, other=0) if BLOCKS % COUNT else tl.load(cells)


@triton.jit
def load_code_pairs(
    plane: tl.tensor, output: tl.tensor, first_group: tl.tensor,
    BITS: tl.constexpr, AT: tl.constexpr, INPUTS: tl.constexpr, GROUPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[blocks, outputs, pairs, lanes]: a code in each half, from bit AT on, among other bits."""
    count: tl.constexpr = 4 * GROUPS if GROUPS < 4 else 16
    taken: tl.constexpr = (count * BITS + 15) // 16
    index, first_bit = tl.arange(0, 4 * taken), (first_group % 4 if GROUPS < 4 else 0) * (4 * BITS)
    word = index if taken == BITS else index // taken * BITS + index % taken + first_bit // 16
    blocks: tl.constexpr = (INPUTS + 127) // 128
    words = load_words(plane, output, first_group // 4, word, 4 * BITS, (GROUPS + 3) // 4, blocks)
    if count * BITS < 16:
        words >>= first_bit % 16
    each = _spread(words, BITS, 0, count // taken, 1, AT)
    return tl.permute(tl.reshape(each, [words.shape[0], words.shape[1], 4, count]), (0, 1, 3, 2))


@triton.jit
def _spread(
    words: tl.tensor, BITS: tl.constexpr,
    FIRST: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr, AT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The words shifted to bring COUNT of their fields to bit AT, in order along new axes."""
    if COUNT > 1:
        even = _spread(words, BITS, FIRST, COUNT // 2, 2 * STEP, AT)
        moved = tl.join(even, _spread(words, BITS, FIRST + STEP, COUNT // 2, 2 * STEP, AT))
    elif FIRST * BITS >= AT:
        moved = words >> FIRST * BITS - AT
    else:
        moved = words << AT - FIRST * BITS
    return moved


@triton.jit
def load_fields(
    plane: tl.tensor, output: tl.tensor, first_group: tl.tensor, BITS: tl.constexpr,
    INPUTS: tl.constexpr, SPAN: tl.constexpr, GROUPS: tl.constexpr, SHARED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[blocks, outputs, spans]: a field for each.

    SHARED: each thread needs only some of a block's spans, which joins would not allow.
    """
    count: tl.constexpr = (32 * GROUPS if GROUPS < 4 else 128) // SPAN
    taken: tl.constexpr = (count * BITS + 31) // 32
    first_bit = (first_group % 4 if GROUPS < 4 else 0) * (32 // SPAN * BITS)
    word = first_bit // 32 + tl.arange(0, taken)
    blocks: tl.constexpr = (INPUTS + 127) // 128
    words = load_words(
        plane, output, first_group // 4, word, 4 * BITS // SPAN, (GROUPS + 3) // 4, blocks
    )
    if count * BITS < 32:
        words >>= first_bit % 32
    if SHARED:
        fields = words[:, :, :, None] >> (tl.arange(0, count // taken) * BITS)[None, None, None, :]
    else:
        fields = _spread(words, BITS, 0, count // taken, 1, 0)
    return tl.reshape(fields & (1 << BITS) - 1, [words.shape[0], words.shape[1], count])
