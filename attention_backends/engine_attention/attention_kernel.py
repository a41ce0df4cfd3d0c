"""The Triton kernel of paged attention. Every length comes from device memory."""

import triton
import triton.language as tl

from engine_attention.attention_merge import (
    NO_PEAK,
    arrives_last,
    fold,
    merge_parts,
    store_part,
    store_result,
)
from engine_attention.attention_units import find_unit, list_units, span_of, span_start, take_next
from engine_attention.overlap import wait_for_inputs

_VARYING = ["tokens", "seqs", "table_stride", "fewest_queries", "most_queries", "shares", "room"]


@triton.jit(
    do_not_specialize=_VARYING,
    do_not_specialize_on_alignment=["query_starts", "seq_lens", "block_tables", "lookahead"],
)
def attend(
    queries: tl.tensor, key_pages: tl.tensor, value_pages: tl.tensor,
    out: tl.tensor, parts: tl.tensor, counters: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, block_tables: tl.tensor,
    lookahead: tl.tensor, sinks: tl.tensor, slots: tl.tensor, bias: tl.tensor,
    tokens: tl.tensor, seqs: tl.tensor, fewest_queries: tl.tensor, most_queries: tl.tensor,
    shares: tl.tensor, room: tl.tensor,
    table_stride: tl.tensor, query_stride: tl.tensor, query_head_stride: tl.tensor,
    scale_log2: tl.tensor, PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    HEAD: tl.constexpr, VALUE: tl.constexpr, WIDTH: tl.constexpr, REST_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, CAP_LOG2: tl.constexpr,
    BIAS_REACH: tl.constexpr, TOP_K: tl.constexpr, PARTIAL: tl.constexpr, INVARIANT: tl.constexpr,
    COMPRESSION: tl.constexpr,
    SEQS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_PARTS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Attend for the sequences that have `fewest_queries` to `most_queries`. Any grid will do.

    The pages are HND. Without `value_pages`, a value is a key's first VALUE elements. With `slots`,
    [tokens, TOP_K], each token has those keys alone. A feature that is off is 0 or None, but
    COMPRESSION is then 1, as it is with `slots`. PAGE counts keys.

    `parts` has `room` for each KV head. `counters`, one more than that, begin and end as zeros.
    """
    REACH: tl.constexpr = WINDOW if WINDOW else CHUNK
    # A step's few pages are looked up a step ahead, so that its loads need not wait for the table.
    AHEAD: tl.constexpr = TOP_K == 0 and PAGE >= 16 and (PAGE & (PAGE - 1)) == 0
    listed, units = list_units(
        query_starts, seq_lens, seqs, fewest_queries, most_queries, shares, room,
        SEQS, GROUP, ROWS, REACH, CAUSAL, TOP_K, INVARIANT, COMPRESSION,
    )  # fmt: skip
    work = tl.program_id(0)
    while work < units * KV_HEADS:
        seq, index, splits, part = find_unit(listed, work // KV_HEADS)
        kv_head, split = work % KV_HEADS, index % splits
        first_token, query_len, tile, rows = _rows_of(
            query_starts, seq, index // splits, GROUP, ROWS, TOP_K
        )
        if TOP_K:
            table, length = slots + first_token.to(tl.int64) * TOP_K, TOP_K
        else:
            table, length = block_tables + seq.to(tl.int64) * table_stride, tl.load(seq_lens + seq)
        row, live = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, ROWS) < rows
        token, head = (first_token + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP

        # Some row sees each of the keys from begin to end, and all see those from clear to hidden.
        cached = length - query_len
        own = cached + row // GROUP
        first_seen, last_seen = _visible(own, length, CAUSAL, WINDOW, CHUNK)
        begin, hidden = _visible(cached + tile * ROWS // GROUP, length, CAUSAL, WINDOW, CHUNK)
        last_own = cached + (tile * ROWS + rows - 1) // GROUP
        clear, end = _visible(last_own, length, CAUSAL, WINDOW, CHUNK)
        if COMPRESSION > 1:  # From positions to the last groups that they complete.
            last_seen = (last_seen + 1) // COMPRESSION - 1
            hidden, end = (hidden + 1) // COMPRESSION - 1, (end + 1) // COMPRESSION - 1
        if lookahead is not None:
            last_seen += tl.load(lookahead + token, live, other=0)
            if CHUNK:
                last_seen = tl.minimum(last_seen, own // CHUNK * CHUNK + CHUNK - 1)
            last_seen = tl.minimum(last_seen, length - 1)
            end = tl.max(tl.where(live, last_seen, 0))
        hidden, end = hidden + 1, end + 1

        # A step is KEYS keys. They begin at multiples of that, wherever the rows are.
        start, stop = begin // KEYS, tl.cdiv(end, KEYS)
        if INVARIANT:
            first_span = span_of(begin, REACH) + split
            last = tl.maximum(end - 1, 0) if COMPRESSION > 1 else end - 1
            spans = tl.where(splits > 1, 1, span_of(last, REACH) + 1 - first_span)
            start = tl.maximum(start, span_start(first_span, REACH) // KEYS)
        else:
            steps = stop - start
            start, stop = start + steps * split // splits, start + steps * (split + 1) // splits
        if AHEAD:
            next_pages = _pages_of(table, start, end, PAGE, KEYS)

        wait_for_inputs(OVERLAP)
        column = tl.arange(0, WIDTH)[None, :]
        source = queries + (token * query_stride + head * query_head_stride)[:, None]
        query = tl.load(source + column, live[:, None] & (column < VALUE), other=0.0)
        if HEAD > VALUE:
            rest = VALUE + tl.arange(0, REST_WIDTH)[None, :]
            query_rest = tl.load(source + rest, live[:, None] & (rest < HEAD), other=0.0)

        peak, total = tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
        result = tl.zeros([ROWS, WIDTH], tl.float32)
        for span in tl.range(spans if INVARIANT else 1, disable_licm=True):
            run_stop = stop
            if INVARIANT:
                run_stop = tl.minimum(stop, span_start(first_span + span + 1, REACH) // KEYS)
            run_peak, run_total = tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
            run = tl.zeros([ROWS, WIDTH], tl.float32)
            for step in tl.range(start, run_stop, disable_licm=True):
                lane, first_key = tl.arange(0, KEYS), step * KEYS
                held = lane < end - first_key
                if REACH:
                    held &= lane >= begin - first_key
                if AHEAD:
                    page = tl.full([KEYS], next_pages[0], tl.int32)
                    for later in tl.static_range(1, len(next_pages)):
                        page = tl.where(lane >= later * PAGE, next_pages[later], page)
                    offset = (first_key + lane if PAGE > KEYS else lane) % PAGE
                    next_pages = _pages_of(table, step + 1, end, PAGE, KEYS)
                elif TOP_K:
                    slot = tl.load(table + first_key + lane, held, other=-1)
                    page, offset = tl.where(slot < 0, -1, slot // PAGE), slot % PAGE
                else:
                    page = tl.load(table + (first_key + lane) // PAGE, held, other=0)
                    offset = (first_key + lane) % PAGE
                if PARTIAL + TOP_K:
                    held &= page >= 0
                at = (page.to(tl.int64) * PAGE_STRIDE + (kv_head * PAGE + offset) * HEAD)[:, None]
                written = held[:, None] & (column < VALUE)
                key = tl.load(key_pages + at + column, written, other=0.0).to(query.dtype)
                if value_pages is not None:
                    value = tl.load(value_pages + at + column, written, other=0.0).to(query.dtype)
                else:
                    value = key

                score = tl.dot(query, tl.trans(key), input_precision="ieee")
                if HEAD > VALUE:
                    key_rest = tl.load(key_pages + at + rest, held[:, None] & (rest < HEAD), 0.0)
                    key_rest = tl.trans(key_rest.to(query.dtype))
                    score = tl.dot(query_rest, key_rest, score, input_precision="ieee")
                if bias is not None:
                    away = (first_key + lane)[None, :] - own[:, None]
                    away = tl.minimum(tl.maximum(away, -BIAS_REACH), BIAS_REACH)
                    middle = bias + head[:, None] * (2 * BIAS_REACH + 1) + BIAS_REACH
                    score += tl.load(middle + away) * (1.4426950408889634 / scale_log2)
                if CAP_LOG2 > 0:  # tanh, in units of the cap.
                    score = 2 * tl.sigmoid(score * (scale_log2 * (2 / CAP_LOG2))) - 1
                    factor = CAP_LOG2
                else:
                    factor = scale_log2
                if PARTIAL + TOP_K:
                    score = tl.where(held[None, :], score, -float("inf"))
                if (first_key + KEYS > hidden) | (first_key < clear):
                    seen = lane[None, :] <= (last_seen - first_key)[:, None]
                    if REACH:
                        seen &= lane[None, :] >= (first_seen - first_key)[:, None]
                    score = tl.where(seen, score, -float("inf"))
                new_peak = tl.maximum(run_peak, tl.max(score, axis=1) * factor)
                factors = tl.full([ROWS, KEYS], factor, tl.float32)
                shifts = tl.broadcast_to(-new_peak[:, None], score.shape)
                weight = tl.exp2(tl.fma(score, factors, shifts))
                fade = tl.exp2(run_peak - new_peak)
                run_peak, run_total = new_peak, tl.fma(run_total, fade, tl.sum(weight, axis=1))
                run *= fade[:, None]
                run = tl.dot(weight.to(query.dtype), value, run, input_precision="ieee")
            if INVARIANT:
                peak, total, result = fold(peak, total, result, run_peak, run_total, run)
                start = run_stop
            else:
                peak, total, result = run_peak, run_total, run

        # Found again, for want of registers to keep them. The compiler cannot know that this is 0.
        work += tl.minimum(tl.load(query_starts), 0)
        seq, index, splits, part = find_unit(listed, work // KV_HEADS)
        kv_head, split = work % KV_HEADS, index % splits
        first_token, query_len, tile, rows = _rows_of(
            query_starts, seq, index // splits, GROUP, ROWS, TOP_K
        )
        row, live = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, ROWS) < rows
        if splits == 1:
            store_result(
                out, sinks, peak, total, result, first_token, kv_head, row, live,
                KV_HEADS, GROUP, VALUE, PARTIAL,
            )  # fmt: skip
        else:
            first_part = kv_head * room + part - split
            siblings = parts + first_part.to(tl.int64) * (ROWS * (WIDTH + 2))
            store_part(siblings + split * (ROWS * (WIDTH + 2)), peak, total, result, live)
            if arrives_last(counters + 1 + first_part, splits):
                for first_row in range(0, rows, MERGE_ROWS):
                    some = first_row + tl.arange(0, MERGE_ROWS)
                    merged_peak, merged_total, merged = merge_parts(
                        siblings, splits, some, some < rows, ROWS, WIDTH, MERGE_PARTS
                    )
                    store_result(
                        out, sinks, merged_peak, merged_total, merged, first_token, kv_head,
                        tile * ROWS + some, some < rows, KV_HEADS, GROUP, VALUE, PARTIAL,
                    )  # fmt: skip
        work = take_next(counters, units * KV_HEADS)

    wait_for_inputs(OVERLAP)
    if fewest_queries == 1:  # Padding rows get zeros.
        ROW: tl.constexpr = KV_HEADS * GROUP * (VALUE + PARTIAL)
        last_first = tl.num_programs(0) - 1 - tl.program_id(0)  # The last have the least to do.
        for padding in range(tl.load(query_starts + seqs) + last_first, tokens, tl.num_programs(0)):
            for first in range(0, ROW, 1024):
                cell = first + tl.arange(0, 1024)
                tl.store(out + tl.cast(padding, tl.int64) * ROW + cell, 0.0, cell < ROW)


@triton.jit
def _rows_of(
    query_starts: tl.tensor, seq: tl.tensor, index: tl.tensor,
    GROUP: tl.constexpr, ROWS: tl.constexpr, TOP_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The sequence's first token and its queries; which of its tiles this is, and its live rows."""
    first_token = tl.load(query_starts + seq)
    if TOP_K:  # Each token is a sequence of its own.
        tiles: tl.constexpr = (GROUP + ROWS - 1) // ROWS
        first_token, query_len, tile = first_token + index // tiles, 1, index % tiles
    else:  # Backwards: a prompt's last tiles see the most keys, so they should start first.
        query_len = tl.load(query_starts + seq + 1) - first_token
        tile = (query_len * GROUP - 1) // ROWS - index
    return first_token, query_len, tile, tl.minimum(query_len * GROUP - tile * ROWS, ROWS)


@triton.jit
def _pages_of(
    table: tl.tensor, step: tl.tensor, end: tl.tensor, PAGE: tl.constexpr, KEYS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Scalars, because a tensor that passes from step to step would go through shared memory."""
    first = step * (KEYS // PAGE) if KEYS > PAGE else step // (PAGE // KEYS)
    pages = (tl.load(table + first, step * KEYS < end, other=0),)
    for later in tl.static_range(1, KEYS // PAGE):
        page = tl.load(table + first + later, later * PAGE < end - step * KEYS, other=0)
        pages += (page,)  # type: ignore[assignment]
    return pages


@triton.jit
def _visible(
    own: tl.tensor, length: tl.tensor,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The first and last positions that a query sees."""
    first, last = own * 0, own if CAUSAL else own * 0 + length - 1
    if WINDOW:
        first = tl.maximum(own + 1 - WINDOW, 0)
        if not CAUSAL:
            last = tl.minimum(last, own + WINDOW - 1)
    if CHUNK:
        first = tl.maximum(first, own // CHUNK * CHUNK)
        last = tl.minimum(last, own // CHUNK * CHUNK + CHUNK - 1)
    return first, last
