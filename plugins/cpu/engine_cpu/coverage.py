"""Which calls have kernels, and which need none."""

import math
from typing import Any

import torch
from torch import Tensor

from engine.plugin import PRIMITIVES, Call, Value
from engine_cpu._native import EXCHANGE_BUFFER_BYTES
from engine_cpu.attention import CpuAttention
from engine_cpu.communicator import SharedMemory
from engine_cpu.weights import PanelWeight

NORMS = ("rms_norm", "add_rms_norm", "layer_norm")
MATMULS = ("linear", "segment_linear")
_VIEWS = ("narrow", "reshape", "cast")
KERNEL_OPS = frozenset(
    {*PRIMITIVES, *NORMS, "gated_act", "rope", "rope_write_kv", "weighted_sum", "lora"}
    | {"sinkhorn"}
).difference(_VIEWS)

_INDICES = ("ids", "rows", "positions", "indices", "segments", "adapters", "selected", "moduli")
_OURS = {"attention": CpuAttention, "peers": SharedMemory}
_RANKS = {"linear": (2, 3), "rope": (3,), "gather": (2,)}  # Of x.
_ANY_RANK = ("unary", "take_rows", "all_reduce")  # The others work along an axis that is not rows.


def is_view(call: Call) -> bool:
    """Whether its result is its input's memory, or else is a constant."""
    if call.op not in _VIEWS:
        return False
    x = call.args["x"]
    return call.op != "cast" or call.args["dtype"] == x.dtype or isinstance(x, Tensor)


def has_kernel(call: Call) -> bool:
    op, args = call.op, call.args
    if op not in KERNEL_OPS or not all(_suits(op, name, arg) for name, arg in args.items()):
        return False
    x = args["parts"][0] if op == "concat" else args.get("x")
    if x is None:
        return True
    shape = tuple(x.shape)
    if op in NORMS:
        vectors = (args[name] for name in ("weight", "bias") if args.get(name) is not None)
        alike = args.get("residual") is None or args["residual"].shape == shape
        if not alike or any(each.shape not in (shape[-1:], shape[1:]) for each in vectors):
            return False
    if "peers" in args and 4 * math.prod(shape[1:]) > EXCHANGE_BUFFER_BYTES:
        return False
    return len(shape) in _RANKS[op] if op in _RANKS else len(shape) > (op not in _ANY_RANK)


def _suits(op: str, name: str, arg: Any) -> bool:
    if isinstance(arg, list):
        return all(_suits(op, name, part) and part.dtype == arg[0].dtype for part in arg)
    if isinstance(arg, Value | Tensor):
        if name in _INDICES:
            return arg.dtype == torch.int32
        if name == "multipliers":
            return arg.dtype == torch.int64
        only_moved = op in ("take_rows", "concat", "gather", "all_gather")
        return arg.dtype == torch.float32 or (only_moved and arg.dtype == torch.int32)
    if name in ("weight", "down", "up"):
        return isinstance(arg, PanelWeight)
    return isinstance(arg, _OURS.get(name, object))
