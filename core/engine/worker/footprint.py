"""The memory that a model would take, from its setup alone."""

import math

import torch

from engine.plugin import Config
from engine.worker.memory import USEFUL_CONTEXT, pages_for, position_bytes, useful_pages
from engine.worker.setup import Setup

_ROW_COPIES = 4  # Buffers as wide as a layer's widest result that a step holds at once.
_LOGIT_COPIES = 3  # The logits, and what sampling makes of them.
_FLOAT = 4  # bytes


def fixed_bytes(setup: Setup) -> int:
    """All but the KV cache: weights, tables, and the buffers of a step."""
    limits, spec = setup.limits, setup.models[0].spec
    matrices = [matrix for parts in setup.weights for matrix in parts.matrices]
    widest = max(
        (int(each.shape[0] * each.used) for each in matrices if each.layer is not None),
        default=spec.hidden_size,
    )
    logits = limits.max_logit_rows * spec.vocab_size if spec.task == "generate" else 0
    step = _FLOAT * (_ROW_COPIES * limits.max_tokens * widest + _LOGIT_COPIES * logits)
    return setup.weight_bytes + position_bytes(setup) * limits.max_model_len + step


def loading_bytes(config: Config, setup: Setup) -> int:
    """The most that it takes before it has a cache: a matrix is read whole, and then packed."""
    counts = [math.prod(matrix.shape) for parts in setup.weights for matrix in parts.matrices]
    each = setup.weight_bytes / sum(counts)
    if config.quantization:
        each = max(each, getattr(torch, setup.dtype).itemsize)
    return setup.weight_bytes + int(each * max(counts))


def cache_bytes(config: Config, setup: Setup, shared: bool, spare: int) -> int:
    """The KV cache of a model that leaves `spare` bytes of a budget, which others need too: a
    quarter of that, or up to half if one request of the whole context needs it. The least cache
    that works may be more than `spare`."""
    if config.kv_cache_memory_bytes:
        return config.kv_cache_memory_bytes
    cache, longest = setup.cache, setup.limits.max_model_len
    room, whole = spare // cache.page_bytes, pages_for(cache, longest)
    least = pages_for(cache, config.max_model_len or 2)
    short = min(pages_for(cache, min(longest, USEFUL_CONTEXT)), room)
    share = max(room // 4, min(whole, room // 2), short, least)
    return min(share, useful_pages(config, cache, setup.limits, shared)) * cache.page_bytes
