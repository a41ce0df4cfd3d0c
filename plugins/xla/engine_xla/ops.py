"""The primitives one at a time: for `--enforce-eager` and the conformance kit.

Each runs the lowering that a compiled step uses. Sampling stays on core's references.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array
from torch import Tensor

from engine.plugin import Call, LoweredOps
from engine_xla.arrays import to_jax, to_torch
from engine_xla.attention import XlaAttention
from engine_xla.eager import eager
from engine_xla.lowering import LOWERINGS

_STATIC = ("kind", "dtype", "start", "stop", "row_shape", "k", "outputs")


def _run(lowering: Callable[..., Any], **args: Any) -> Any:
    return eager(lowering, *(name for name in _STATIC if name in args))(**args)


class XlaOps(LoweredOps):
    lowerings = {op: partial(_run, lowering) for op, lowering in LOWERINGS.items()} | {
        "write_kv": lambda attention, **args: attention.store(**args),
        "attend": lambda attention, layer, queries, **_: attention.attend(layer, queries),
    }

    def to_device(self, tensor: Tensor) -> Array:
        return to_jax(tensor)

    def to_host(self, buffer: Array) -> Tensor:
        return to_torch(buffer)

    def accepts(self, call: Call) -> bool:
        ours = "attention" not in call.args or isinstance(call.args["attention"], XlaAttention)
        return ours and super().accepts(call)
