"""The runs of calls that `TritonOps` does in fewer launches. Each definition says in ops what the
method of the same name computes."""

from typing import Any, get_args

import torch

from engine.plugin import Activation, Fusion, Ops, Value
from engine_attention.paged import PagedAttention
from engine_triton.layouts import is_float


def _wide_rms_norm(ops: Ops, x: Any, weight: Any, eps: Any, _dtype: Any) -> Any:
    return ops.cast(ops.rms_norm(ops.cast(x, torch.float32), weight, eps), _dtype)


def _norm_rope_write_kv(
    ops: Ops, queries: Any, keys: Any, values: Any, query_gain: Any, key_gain: Any, eps: Any,
    positions: Any, table: Any, attention: Any, layer: Any,
) -> Any:  # fmt: skip
    queries, keys = ops.rms_norm(queries, query_gain, eps), ops.rms_norm(keys, key_gain, eps)
    return ops.rope_write_kv(queries, keys, values, positions, table, attention, layer)


def _linear_gated_act(ops: Ops, kind: Any, x: Any, weight: Any, bias: Any) -> Any:
    return ops.gated_act(kind, ops.linear(x, weight, bias))


def _linear_float32(ops: Ops, x: Any, weight: Any, bias: Any) -> Any:
    return ops.cast(ops.linear(x, weight, bias), torch.float32)


def _experts(
    ops: Ops, kind: Any, x: Any, experts: Any, gate_up: Any, down: Any,
    inner: Any, _hidden: Any, inner_bias: Any, outer_bias: Any,
) -> Any:  # fmt: skip
    x = ops.gated_act(kind, ops.segment_linear(x, gate_up, experts, inner, inner_bias))
    return ops.segment_linear(x, down, experts, _hidden, outer_bias)


def _clamped_experts(
    ops: Ops, slope: Any, limit: Any, _least: Any, x: Any, experts: Any, gate_up: Any, down: Any,
    inner: Any, _half: Any, _hidden: Any, inner_bias: Any, outer_bias: Any,
) -> Any:  # fmt: skip
    x = ops.binary("min", ops.segment_linear(x, gate_up, experts, inner, inner_bias), limit)
    gate, up = ops.narrow(x, 0, _half), ops.narrow(x, _half, inner)
    gate = ops.binary("mul", gate, ops.unary("sigmoid", ops.binary("mul", gate, slope)))
    x = ops.binary("mul", gate, ops.binary("add", ops.binary("max", up, _least), 1))
    return ops.segment_linear(x, down, experts, _hidden, outer_bias)


def _capped_experts(
    ops: Ops, kind: Any, limit: Any, _least: Any, x: Any, experts: Any, gate_up: Any, down: Any,
    inner: Any, _half: Any, _hidden: Any, inner_bias: Any, outer_bias: Any,
) -> Any:  # fmt: skip
    x = ops.binary("min", ops.segment_linear(x, gate_up, experts, inner, inner_bias), limit)
    gate, up = ops.narrow(x, 0, _half), ops.narrow(x, _half, inner)
    x = ops.binary("mul", ops.unary(kind, gate), ops.binary("max", up, _least))
    return ops.segment_linear(x, down, experts, _hidden, outer_bias)


def _mix_rms_norm(ops: Ops, x: Any, shares: Any, residual: Any, weight: Any, eps: Any) -> Any:
    return ops.add_rms_norm(ops.weighted_sum(x, shares), residual, weight, eps)


def _mix_with_extra(
    ops: Ops, x: Any, shares: Any, extra: Any, residual: Any, weight: Any, eps: Any
) -> Any:
    total = ops.binary("add", ops.weighted_sum(x, shares), extra)
    return ops.add_rms_norm(total, residual, weight, eps)


def _alike(first: object, *others: object) -> bool:
    """An addition may also take a number, or broadcast."""
    return isinstance(first, Value) and all(
        isinstance(each, Value) and (each.shape, each.dtype) == (first.shape, first.dtype)
        for each in others
    )


def _has_pages(attention: object, query_gain: Any, key_gain: Any, **_: Any) -> bool:
    paged = isinstance(attention, PagedAttention) and not attention.keys_only
    return paged and query_gain.dim() == key_gain.dim() == 1


def _is_bounded(limit: Any, _least: Any, inner: Any, _half: Any, **_: Any) -> bool:
    return bool(limit > 0 and (_least, inner) == (-limit, 2 * _half))


def _is_float(weight: Any, **_: Any) -> bool:
    return is_float(weight)


FUSIONS = (
    Fusion("rms_norm", _wide_rms_norm, lambda x, _dtype, **_: x.dtype == _dtype),
    Fusion("add_rms_norm", Ops.add_rms_norm, lambda x, residual, **_: _alike(x, residual)),
    Fusion("norm_rope_write_kv", _norm_rope_write_kv, _has_pages),
    Fusion("linear_gated_act", _linear_gated_act, _is_float),
    Fusion("linear_float32", _linear_float32, _is_float),
    Fusion("experts", _experts),
    Fusion("clamped_experts", _clamped_experts, _is_bounded),
    Fusion(
        "capped_experts",
        _capped_experts,
        lambda kind, **args: kind in get_args(Activation) and _is_bounded(**args),
    ),
    Fusion("mix_rms_norm", _mix_rms_norm),
    Fusion("mix_rms_norm", _mix_with_extra, lambda extra, residual, **_: _alike(extra, residual)),
)
