"""The ops that models are written in.

Primitives have a reference in torch. Composites are written in primitives, so a plugin that
covers the primitives runs every model. A plugin subclasses `Ops` and overrides what it can do
faster. The first axis of a value is its rows; inputs may be views with strided rows, and a
primitive's may also be what `narrow` made of [rows, heads, width]. No op changes its inputs or an
earlier call's result, and only those that take an `Attention` or a `Communicator` touch anything
else. Unless its op says otherwise, a result has the dtype of the first floating-point input.

A later release may add kinds, so an override passes a `kind` that it does not know to `super()`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Literal, cast, get_args

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin.arrays import as_tensor
from engine.plugin.attention import Attention
from engine.plugin.communicator import Communicator
from engine.plugin.config import DType, Quantization, WeightFormat
from engine.plugin.fusion import Fusion
from engine.plugin.sampling import SamplingOps
from engine.plugin.weights import Blocks, Minifloats, Quantized, Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Unary = Activation | Literal["rsqrt", "sqrt", "exp", "sigmoid", "tanh", "softplus"]
Binary = Literal["add", "sub", "mul", "div", "max", "min", "at_least"]
Reduction = Literal["mean", "sum", "max"]

PRIMITIVES = (
    *("embed", "linear", "unary", "binary", "reduce", "cast", "concat", "take_rows"),
    *("narrow", "reshape", "top_k", "gather", "segment_linear"),
    *("write_kv", "attend", "select_keys", "compress", "convolve", "scan", "delta_rule"),
    *("hash_ngrams", "all_reduce", "all_gather"),
    "attend_with_bias",
)
COMPOSITES = (
    *("rms_norm", "add_rms_norm", "layer_norm", "gated_act", "rope", "rope_write_kv"),
    *("weighted_sum", "moe", "lora", "route", "sinkhorn"),
    *("add_rms_norm_linear", "gated_act_linear", "rms_norm_rope", "all_reduce_add_rms_norm"),
)
SAMPLING_OPS = ("edit_logits", "mask_logits", "sample", "logprobs")

_UNARY: dict[Unary, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "rsqrt": torch.rsqrt,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
}
_BINARY: dict[Binary, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "max": torch.clamp_min,
    "min": torch.clamp_max,
    "at_least": lambda a, b: (a >= b).to(a.dtype),
}
_REDUCTIONS: dict[Reduction, Callable[..., Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "max": torch.amax,
}


class Ops(SamplingOps):
    """The reference ops, on any torch device. `dtype` is the type of activations between ops:
    the model's, or float32."""

    quantizations: tuple[Quantization, ...] = ()
    """The integer formats that `pack` takes."""
    int5_block: int | None = None
    """If set, `pack` also takes "int5" for a matrix whose inputs divide by it. Under int4, core
    then asks for that where errors cost most."""
    stored_kinds: tuple[str, ...] = ()
    """The kinds of `Blocks` and `Minifloats` that `pack_stored` takes, for any matrix."""
    mixed_stacks: bool = False
    """Whether the pieces of a stack of experts may differ in kind, as a linear layer's may."""
    fusions: Sequence[Fusion] = ()
    """The runs of calls that it does in one. Where two overlap, the earlier one wins."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def native(self) -> frozenset[str]:
        """The ops that the plugin runs itself. By default: those that the subclass overrides."""
        names = PRIMITIVES + COMPOSITES + SAMPLING_OPS
        return frozenset(n for n in names if getattr(type(self), n) is not getattr(Ops, n))

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        """Copy a floating-point host matrix, [outputs, inputs], for `linear` and `embed`."""
        outputs, inputs = matrix.shape
        copy = matrix.to(self.device, getattr(torch, format), copy=True)
        return Weight((outputs, inputs), format, (copy,))

    def pack_quantized(self, matrix: Quantized) -> Weight | None:
        """Copy integers from a checkpoint as they are. None: core dequantises them and says so."""
        return None

    def pack_stored(self, pieces: Sequence[Blocks | Minifloats]) -> Weight:
        """Copy a checkpoint's own bits: the pieces, one below the other. Core counts their bytes.

        There may be hundreds, and their rows may be strided views of a mapped file, which stays
        mapped while any is kept. `join_pieces` copies them together. FP8 pieces may differ in the
        width of their scales.
        """
        return self.pack(torch.cat([piece.unpack() for piece in pieces]), "float32")

    def offload(self, weight: Weight) -> Callable[[], Weight] | None:
        """For sleep: copy a weight to the host, and return a function that makes it again. Core
        then drops the weight. None: it cannot be done, and waking reads the checkpoint.

        The default moves `Weight.tensors`. A weight that has none, since the plugin holds it, is
        unpacked and later packed, unless that would quantise it again.
        """
        if weight.tensors:
            host = replace(weight, tensors=tuple(tensor.cpu() for tensor in weight.tensors))
            return lambda: replace(host, tensors=tuple(t.to(self.device) for t in host.tensors))
        if weight.format in get_args(DType):
            return partial(self.pack, weight.unpack().cpu(), cast(DType, weight.format))
        return None

    # Primitives

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """The weight's rows at int32 `ids`: [rows, inputs]."""
        return weight.unpack().index_select(0, ids).to(self.dtype)

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        """x [rows, inputs] times the weight's transpose, plus bias [outputs], in x's dtype.

        If the device lists float32, x and the weight may both be that in any model: a router's are.
        """
        return functional.linear(x, weight.unpack().to(x.dtype), bias)

    def unary(self, kind: Unary, x: Tensor) -> Tensor:
        """Apply a function to each element."""
        return _UNARY[kind](x)

    def binary(self, kind: Binary, a: Tensor, b: Tensor | float) -> Tensor:
        """Elementwise arithmetic. `b` has a's dtype, and is broadcast to a's shape.

        "at_least" gives 1 where a >= b, and 0 elsewhere.
        """
        return _BINARY[kind](a, b)

    def reduce(self, kind: Reduction, x: Tensor) -> Tensor:
        """Reduce the last axis to length 1."""
        return _REDUCTIONS[kind](x, dim=-1, keepdim=True)

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Convert to another floating-point type."""
        return x.to(dtype)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Join along the last axis."""
        return torch.cat(list(parts), dim=-1)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """x's rows at int32 `rows`. The result has the row axis of `rows`. x may be int32."""
        return as_tensor(x).index_select(0, rows)

    def narrow(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A view of part of the last axis."""
        return x[..., start:stop]

    def reshape(self, x: Tensor, row_shape: tuple[int, ...]) -> Tensor:
        """Give each row another shape."""
        return x.reshape(x.shape[0], *row_shape)

    def top_k(self, x: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest along the last axis, largest first, and their int32 indices. Among equals
        the lowest index comes first."""
        values, indices = x.sort(dim=-1, descending=True, stable=True)
        return values[..., :k], indices[..., :k].int()

    def gather(self, x: Tensor, indices: Tensor) -> Tensor:
        """The elements of each row of x, [rows, n], at that row's int32 `indices`, [rows, k]."""
        return x.gather(1, indices.long())

    def segment_linear(
        self, x: Tensor, weight: Weight, segments: Tensor, outputs: int, bias: Tensor | None = None
    ) -> Tensor:
        """A matmul in which each row chooses k matrices: [rows, k, outputs].

        `weight` is a stack of matrices of `outputs` rows each, a multiple of 32, and `bias` is
        [matrices, outputs]. `segments`, int32 [rows, k] or a constant [1, k], says which; -1 gives
        zeros. x is [rows, k, inputs], or [rows, 1, inputs] if one input serves all k.
        """
        # Every matrix meets every row, so that no shape depends on data and nothing waits.
        result = x.new_zeros(x.shape[0], segments.shape[1], outputs)
        for index, matrix in enumerate(weight.unpack().to(x.dtype).split(outputs)):
            product = functional.linear(x, matrix, None if bias is None else bias[index])
            result = torch.where((segments == index)[..., None], product, result)
        return result

    def write_kv(self, keys: Tensor, values: Tensor, attention: Attention, layer: int) -> None:
        """`Attention.write`. `layer` counts within the attention's group."""
        attention.write(layer, keys, values)

    def attend(
        self,
        queries: Tensor,
        attention: Attention,
        layer: int,
        sinks: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """`Attention.forward`."""
        extras = {"sinks": sinks, "selected": selected}
        return attention.forward(
            layer, queries, **{k: v for k, v in extras.items() if v is not None}
        )

    def attend_with_bias(
        self, queries: Tensor, bias: Tensor, attention: Attention, layer: int
    ) -> Tensor:
        """`Attention.forward_with_bias`."""
        return attention.forward_with_bias(layer, queries, bias)

    def select_keys(
        self, queries: Tensor, weights: Tensor, attention: Attention, layer: int
    ) -> Tensor:
        """`Attention.select`."""
        return attention.select(layer, queries, weights)

    def compress(self, scores: Tensor, values: Tensor, attention: Attention, layer: int) -> Tensor:
        """`Attention.compress`."""
        return attention.compress(layer, scores, values)

    def convolve(self, x: Tensor, taps: Tensor, attention: Attention, layer: int) -> Tensor:
        """`Attention.convolve`."""
        return attention.convolve(layer, x, taps)

    def scan(
        self, x: Tensor, decay: Tensor, b: Tensor, c: Tensor, attention: Attention, layer: int
    ) -> Tensor:
        """`Attention.scan`."""
        return attention.scan(layer, x, decay, b, c)

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        strengths: Tensor,
        attention: Attention,
        layer: int,
    ) -> Tensor:
        """`Attention.delta_rule`."""
        return attention.delta_rule(layer, queries, keys, values, log_decay, strengths)

    def hash_ngrams(
        self,
        ids: Tensor,
        multipliers: Tensor,
        moduli: Tensor,
        separator: int,
        attention: Attention,
        layer: int,
    ) -> Tensor:
        """Hash each token with the one before it, with the two before it, and so on up to n tokens.

        The token i places back is multiplied by int64 `multipliers[i]`, and the products are joined
        by exclusive or. Each hash is divided by its row of int32 `moduli`, [n - 1, k], and the
        result is the remainders: int32 [tokens, (n - 1) * k]. What lies before an earlier
        `separator`, or before the sequence, counts as that token. The tokens are kept in a conv
        cache of n channels or more, which keeps n - 1 inputs.
        """
        longest, channels = len(multipliers), attention.spec.head_size
        taps = torch.eye(longest, channels, device=ids.device).flip(0)
        x = (ids - separator).float()[:, None].repeat(1, channels)  # So a state of 0 is separators.
        tokens = attention.convolve(layer, x, taps).nan_to_num().long()
        hashed, unbroken, results = ids * multipliers[:1], torch.ones_like(ids), []
        for back in range(1, longest):
            hashed = hashed ^ (tokens[:, back] * unbroken + separator) * multipliers[back]
            unbroken = unbroken * (tokens[:, back] != 0)
            results.append(hashed[:, None] % moduli[back - 1])
        return torch.cat(results, dim=1).int()

    def all_reduce(self, x: Tensor, peers: Communicator) -> Tensor:
        """`Communicator.all_reduce`."""
        return peers.all_reduce(x)

    def all_gather(self, x: Tensor, peers: Communicator) -> Tensor:
        """`Communicator.all_gather`."""
        return peers.all_gather(x)

    # Composites

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Scale the last axis to a root mean square of 1, in float32, then times `weight`."""
        wide = self.cast(x, torch.float32)
        mean_square = self.reduce("mean", self.binary("mul", wide, wide))
        scale = self.unary("rsqrt", self.binary("add", mean_square, eps))
        return self.binary("mul", self.cast(self.binary("mul", wide, scale), x.dtype), weight)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return the norm of x + residual, and that sum."""
        total = self.binary("add", x, residual)
        return self.rms_norm(total, weight, eps), total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Give the last axis a mean of 0 and a variance of 1, in float32, then scale and shift."""
        wide = self.cast(x, torch.float32)
        centred = self.binary("sub", wide, self.reduce("mean", wide))
        variance = self.reduce("mean", self.binary("mul", centred, centred))
        unit = self.binary("mul", centred, self.unary("rsqrt", self.binary("add", variance, eps)))
        scaled = self.binary("mul", self.cast(unit, x.dtype), weight)
        return scaled if bias is None else self.binary("add", scaled, bias)

    def gated_act(self, kind: Activation, x: Tensor) -> Tensor:
        """The activation of the first half of the last axis, times the second half."""
        gate, up = _halves(self, x)
        return self.binary("mul", self.unary(kind, gate), up)

    def rope(self, x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        """Rotate x, [tokens, heads, head_size], pairing element i with i + head_size / 2.

        `table` is float32 [positions, head_size]: a position's cosines, then its sines.
        """
        cos, sin = _halves(self, self.reshape(self.take_rows(table, positions), (1, x.shape[-1])))
        a, b = _halves(self, self.cast(x, torch.float32))
        first = self.binary("sub", self.binary("mul", a, cos), self.binary("mul", b, sin))
        second = self.binary("add", self.binary("mul", b, cos), self.binary("mul", a, sin))
        return self.cast(self.concat([first, second]), x.dtype)

    def rope_write_kv(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        table: Tensor,
        attention: Attention,
        layer: int,
    ) -> Tensor:
        """Rotate the keys, store them and the values, and return the rotated queries."""
        self.write_kv(self.rope(keys, positions, table), values, attention, layer)
        return self.rope(queries, positions, table)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        """The sum over k, in order, of x [rows, k, width] times weights [rows, k] of its dtype."""
        _, k, width = x.shape
        flat = self.reshape(self.binary("mul", x, self.reshape(weights, (k, 1))), (k * width,))
        total = self.narrow(flat, 0, width)
        for start in range(width, k * width, width):
            total = self.binary("add", total, self.narrow(flat, start, start + width))
        return total

    def sinkhorn(self, x: Tensor, iterations: int, eps: float) -> Tensor:
        """From float32 logits, [rows, n, n], to matrices whose rows and columns add up to about 1.

        Each column becomes its softmax, plus eps. Then rows and columns in turn, rows first and
        last, are divided by their sums plus eps: the rows `iterations` times.
        """
        x = self.unary("exp", self.binary("sub", x, _down_columns(self, "max", x)))
        x = self.binary("add", self.binary("div", x, _down_columns(self, "add", x)), eps)
        for turn in range(iterations):
            if turn:
                x = self.binary("div", x, self.binary("add", _down_columns(self, "add", x), eps))
            x = self.binary("div", x, self.binary("add", self.reduce("sum", x), eps))
        return x

    def route(
        self,
        logits: Tensor,
        chosen: int,
        scoring: Literal["softmax", "sigmoid"],
        normalized: bool,
        scale: float,
        correction: Tensor | None,
        groups: tuple[int, int] | None,
    ) -> tuple[Tensor, Tensor]:
        """Each row's best experts, int32 [rows, chosen], and their scores times `scale`, which add
        up to that if `normalized`. It works in float32.

        `correction`, float32 [experts], is added to sigmoid scores for the choice alone. With it,
        `groups` may be (n, k): only the best k of n groups of experts are chosen from.
        """
        wide = self.cast(logits, torch.float32)
        if correction is not None:
            scores = self.unary("sigmoid", wide)
            ranks = self.binary("add", scores, correction)
            if groups and groups[1] < groups[0]:
                ranks = _sink_other_groups(self, ranks, *groups)
            _, experts = self.top_k(ranks, chosen)
            weights = self.gather(scores, experts)
        elif scoring == "sigmoid":
            best, experts = self.top_k(wide, chosen)
            weights = self.unary("sigmoid", best)
        else:
            scores = self.unary("exp", self.binary("sub", wide, self.reduce("max", wide)))
            if not normalized:
                scores = self.binary("div", scores, self.reduce("sum", scores))
            weights, experts = self.top_k(scores, chosen)
        if normalized:
            total = self.binary("add", self.reduce("sum", weights), 1e-20)
            weights = self.binary("div", weights, total)
        if scale != 1:
            weights = self.binary("mul", weights, scale)
        return experts, self.cast(weights, logits.dtype)

    def moe(
        self,
        kind: Activation,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
    ) -> Tensor:
        """The weighted sum of each row's gated MLPs. x and the result are [rows, hidden].

        `experts` and `weights` are [rows, k]. The matrices are stacks, as in `segment_linear`.
        """
        hidden, size = x.shape[1], down.shape[1]
        inner = self.segment_linear(self.reshape(x, (1, hidden)), gate_up, experts, 2 * size)
        outputs = self.segment_linear(self.gated_act(kind, inner), down, experts, hidden)
        return self.weighted_sum(outputs, weights)

    def lora(self, base: Tensor, x: Tensor, adapters: Tensor, down: Weight, up: Weight) -> Tensor:
        """Add to `base`, [rows, outputs], x times its adapter's two matrices.

        `adapters` is int32 [rows], and -1 adds nothing. The matrices are stacks, as in
        `segment_linear`: `up` has its outputs padded to a multiple of 32.
        """
        (_, outputs), rank = base.shape, up.shape[1]
        segments, padded = self.reshape(adapters, (1,)), -(-outputs // 32) * 32
        inner = self.segment_linear(self.reshape(x, (1, x.shape[1])), down, segments, rank)
        change = self.reshape(self.segment_linear(inner, up, segments, padded), (padded,))
        return self.binary("add", base, self.narrow(change, 0, outputs))

    # Composites that no model calls. `--compile` uses one wherever it finds the same calls, if the
    # device has it.

    def add_rms_norm_linear(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Tensor,
        eps: float,
        weight: Weight,
        bias: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """A norm that can write its result quantised, as the matmul wants it. Also the sum."""
        normed, total = self.add_rms_norm(x, residual, norm, eps)
        return self.linear(normed, weight, bias), total

    def gated_act_linear(
        self, kind: Activation, x: Tensor, weight: Weight, bias: Tensor | None
    ) -> Tensor:
        """An activation that can write its result quantised, as the matmul wants it."""
        return self.linear(self.gated_act(kind, x), weight, bias)

    def rms_norm_rope(
        self, x: Tensor, weight: Tensor, eps: float, positions: Tensor, table: Tensor
    ) -> Tensor:
        """Normalise each head of queries or keys, and rotate it."""
        return self.rope(self.rms_norm(x, weight, eps), positions, table)

    def all_reduce_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, peers: Communicator
    ) -> tuple[Tensor, Tensor]:
        """`add_rms_norm` of the sum of every rank's x."""
        return self.add_rms_norm(self.all_reduce(x, peers), residual, weight, eps)


def _sink_other_groups(ops: Ops, scores: Tensor, count: int, kept: int) -> Tensor:
    """A group is worth the sum of its best two."""
    experts = scores.shape[1]
    grouped = ops.reshape(scores, (count, experts // count))
    worth = ops.reshape(ops.reduce("sum", ops.top_k(grouped, 2)[0]), (count,))
    least = ops.narrow(ops.top_k(worth, kept)[0], kept - 1, kept)
    # 1e30 stands in for infinity, which times 0 is not 0.
    penalty = ops.binary("mul", ops.binary("sub", ops.binary("at_least", worth, least), 1), 1e30)
    return ops.reshape(ops.binary("add", grouped, ops.reshape(penalty, (count, 1))), (experts,))


def _down_columns(ops: Ops, kind: Binary, x: Tensor) -> Tensor:
    """From [rows, n, n] to [rows, 1, n]."""
    n = x.shape[-1]
    flat = ops.reshape(x, (1, n * n))
    lines = (ops.narrow(flat, start, start + n) for start in range(0, n * n, n))
    return reduce(partial(ops.binary, kind), lines)


def _halves(ops: Ops, x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    return ops.narrow(x, 0, width // 2), ops.narrow(x, width // 2, width)
