"""Whether a model fits, and how large its KV cache is."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from engine.models.weights.estimate import estimate
from engine.plugin import Config, EngineError, Limits, Quantization, StepPlan
from engine.plugin.plan import most_blocks
from engine.plugin.sizes import size
from engine.worker.kv.cache import KvCache
from engine.worker.peers import Peers
from engine.worker.setup import Setup, formats_of

USEFUL_CONTEXT = 4096
_USUAL_TOKENS = 1024  # Of a request, where memory is not the engine's alone.
_CACHED_REQUESTS = 64
_MARGIN = 3  # By default a cache gets only part of what is free, so advice leaves room.


def check_setup(config: Config, setup: Setup, free: int) -> None:
    """Refuse what cannot be served in `free` bytes, or at all. It reads no weights."""
    speculates = config.speculative_config and config.speculative_config.get("method") != "none"
    if speculates and not setup.cache.in_order:
        raise EngineError(
            "This platform's kernels cannot take a recurrent state back after a wrong guess. "
            "Leave out --speculative-config."
        )
    has_draft = not all(built.parts.lender for built in setup.models[1:])
    if has_draft and any(table.recurrent for table in setup.cache.tables):
        raise EngineError(
            "A draft model cannot be used where either model has recurrent state. Leave out "
            "--speculative-config."
        )
    if reason := shortfall(config, setup, free):
        raise EngineError(reason)


def shortfall(config: Config, setup: Setup, free: int) -> str | None:
    """Why the weights and the least cache that was asked for do not fit in `free` bytes."""
    least = pages_for(setup.cache, config.max_model_len or 1) * setup.cache.page_bytes
    cache = config.kv_cache_memory_bytes or least
    tables = position_bytes(setup) * setup.limits.max_model_len
    if setup.weight_bytes + tables + cache <= free:
        return None
    fixes = ["free some memory", "use a smaller model"]
    spare = free - tables - (config.kv_cache_memory_bytes or _MARGIN * least)
    narrower = sorted(setup.ops.quantizations, reverse=True)  # int8 first.
    if fitting := next((q for q in narrower if _weight_bytes(config, setup, q) <= spare), None):
        fixes.append(f"use --quantization {fitting}")
    if config.kv_cache_memory_bytes and (left := free - setup.weight_bytes - tables) >= least:
        fixes.append(f"lower --kv-cache-memory-bytes to {max(left // 2, least)}")
    if (length := _longest(config, setup, free)) >= 2:
        fixes.append(f"lower --max-model-len to {length}")
    return (
        f"The model needs {size(setup.weight_bytes)} for weights, {size(tables)} for its tables of "
        f"positions and {size(cache)} for its KV cache, but only {size(free)} of memory is free. "
        f"To make it fit, {', or '.join(fixes)}."
    )


def predictor_crowds(config: Config, setup: Setup, free: int) -> bool:
    """Whether it has a predictor that nobody asked for, and too little room for a context too."""
    if not setup.predicts or config.speculative_config is not None:
        return False
    wanted = min(config.max_model_len or USEFUL_CONTEXT, setup.limits.max_model_len)
    return bool(shortfall(config, setup, free)) or _longest(config, setup, free) < wanted


def size_cache(
    config: Config,
    peers: Peers,
    cache: KvCache,
    limits: Limits,
    run_eagerly: Callable[[StepPlan], None],
    shared: bool,
) -> tuple[int, Limits]:
    """The number of KV pages, and the limits with a context that they can hold. `shared` is
    `Device.shares_memory`."""

    def rehearse() -> None:
        cache.allocate(1)  # Every table points at it: the results are thrown away.
        run_eagerly(_largest_plan(limits, cache))

    budget = config.kv_cache_memory_bytes or max(peers.cache_budget(rehearse), 0)
    pages, lengths = budget // cache.page_bytes, range(1, limits.max_model_len + 1)
    if not config.kv_cache_memory_bytes:
        pages = min(pages, useful_pages(config, cache, limits, shared))
    if (most := cache.most_pages()) is not None and most < pages:
        pages, needed = most, config.max_model_len or 2
        if (tokens := bisect_right(lengths, pages, key=partial(pages_for, cache))) < needed:
            raise EngineError(
                f"The device limits the size of one allocation, so the KV cache holds {tokens:,} "
                f"tokens, too few for one request of {needed:,}. Lower --max-model-len, or divide "
                "the model with --tensor-parallel-size."
            )
    pages = peers.least(pages)
    if limits.whole_prompts:
        pages = min(pages, _pages_in_flight(cache, limits))
    tokens = bisect_right(lengths, pages, key=partial(pages_for, cache))
    if tokens < (needed := config.max_model_len or 2):
        least = pages_for(cache, needed) * cache.page_bytes
        shorter = f", or lower --max-model-len to {tokens}" if tokens >= 2 else ""
        raise EngineError(
            f"A KV cache of {size(budget)} holds {tokens:,} tokens, too few for one request"
            + (f" of {needed:,}" if config.max_model_len else "")
            + f". Set --kv-cache-memory-bytes to at least {least}{shorter}."
        )
    return pages, replace(limits, max_model_len=tokens)


def describe_cache(setup: Setup, pages: int, widest: Limits, limits: Limits) -> str:
    cache, context = setup.cache, setup.limits.max_model_len
    held = f"{pages * cache.page_tokens:,} tokens of {cache.groups[0].choice.spec.kv_dtype}"
    if len(cache.tables) > 1 or cache.tables[0].recurrent:
        held = f"{pages:,} blocks of {cache.page_tokens} tokens for {len(cache.tables)} tables"
    capped = ", the most that the device allocates at once" * (pages == cache.most_pages())
    text = f"{held} in {size(pages * cache.page_bytes)}{capped}; context {limits.max_model_len:,}"
    if limits.max_model_len < widest.max_model_len:
        return f"{text}, cut from {widest.max_model_len:,} to fit (see --kv-cache-memory-bytes)"
    if limits.max_model_len < context:
        return f"{text}, cut from {context:,} by the platform (see --max-model-len)"
    return text


def position_bytes(setup: Setup) -> int:
    return sum(each.position_bytes for built in setup.models for each in built.parts.constants)


def _weight_bytes(config: Config, setup: Setup, quantization: Quantization) -> int:
    """An estimate, for another --quantization."""

    def packed(config: Config) -> int:
        return sum(
            estimate(
                parts.matrices, formats_of(config, built, setup.ops), built.tensors, setup.ops
            ).bytes
            for built in setup.models
            for parts in built.weights
        )

    return setup.weight_bytes - packed(config) + packed(replace(config, quantization=quantization))


def _longest(config: Config, setup: Setup, free: int) -> int:
    """The longest context that fits beside the weights."""
    cache, each = setup.cache, position_bytes(setup)

    def overflows(length: int) -> bool:
        least, fixed = pages_for(cache, length) * cache.page_bytes, config.kv_cache_memory_bytes
        kv = fixed or _MARGIN * least
        return kv < least or setup.weight_bytes + length * each + kv > free

    return bisect_right(range(1, setup.limits.max_model_len + 1), False, key=overflows)


def useful_pages(config: Config, cache: KvCache, limits: Limits, shared: bool) -> int:
    """The most that a cache takes by default, however much memory is free."""
    longest, seqs = limits.max_model_len, limits.max_seqs
    if config.enable_prefix_caching:  # Finished requests' blocks are of use too.
        seqs = max(seqs, _CACHED_REQUESTS)
    usual = min(longest, _USUAL_TOKENS) if shared else longest
    step = len(cache.tables) * -(-limits.max_tokens // cache.page_tokens)  # Ahead of a window.
    pages = pages_for(cache, longest) + (seqs - 1) * pages_for(cache, usual) + step
    return min(pages, _pages_in_flight(cache, limits)) if limits.whole_prompts else pages


def _pages_in_flight(cache: KvCache, limits: Limits) -> int:
    """Of whole prompts, nothing outlives a step, and at most two steps are in flight."""
    return 2 * (pages_for(cache, limits.max_tokens) + 2 * limits.max_seqs)


def pages_for(cache: KvCache, length: int) -> int:
    return sum(most_blocks(table, length, cache.page_tokens) for table in cache.tables)


def _largest_plan(limits: Limits, cache: KvCache) -> StepPlan:
    """As many tokens and sampled rows as a step may have, in as few sequences as hold them."""
    length = min(limits.max_tokens, limits.max_model_len)
    seqs = min(-(-limits.max_tokens // length), limits.max_seqs)
    starts = (np.arange(seqs + 1, dtype=np.int32) * length).clip(max=limits.max_tokens)
    tables = (np.zeros((seqs, -(-length // cache.page_tokens)), np.int32),) * len(cache.tables)
    rows = np.zeros(limits.max_logit_rows, np.int32)
    sampling = np.tile(np.array([1, 50, 0.9, 0, 0.5], np.float32), (len(rows), 1))
    ids = np.zeros(starts[-1], np.int32)
    return StepPlan(ids, starts, np.diff(starts), tables, rows, sampling, num_logprobs=1)
