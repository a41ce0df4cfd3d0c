"""Running a module on a few tokens, and following every element of every tensor.

Each tensor has a shadow of the same shape and strides, whose integers say which element of the
graph and which token each of its places holds. An op that only moves data runs on the shadows too.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from engine.models.builder.parts import Linear, Matrix, Parts
from engine.models.checkpoint.stored import flatten_transposed
from engine.models.transformers_tier.adoption import Attribute
from engine.models.transformers_tier.layers import Work, forward
from engine.models.transformers_tier.trace.graph import (
    Addresses,
    Graph,
    Level,
    Node,
    UntraceableError,
)
from engine.models.transformers_tier.trace.replay import Batched, Replay
from engine.models.transformers_tier.trace.rules import AlongAxis, Elementwise, elementwise
from engine.models.transformers_tier.trace.shadows import (
    BITS,
    EVERY_TOKEN,
    TOKENS,
    one_token,
    token_axis,
    token_rows,
)

_LARGEST_WEIGHT = 1 << 25
_MOVES = {"cat", "stack", "clone", "copy", "_unsafe_view", "repeat", "flip", "roll"}
_LOOKUPS = {"index", "index_select"}
_BLANKS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_DECIDES = "decides what to do by the values in a tensor"
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def capture(module: Any, parts: Parts) -> tuple[Graph, Addresses]:
    """The graph of a module that `parts` has adopted, and its logits."""
    if parts.rope_switch:
        raise UntraceableError("its RoPE changes with the length of a sequence")
    dtype = torch.float32 if parts.wide_activations else getattr(torch, parts.dtype)
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as hooks:
        tracer, paths = _Tracer(dtype), [""]
        graph = tracer.graph
        for constant in parts.constants:
            if isinstance(constant, Attribute) and constant.value.numel():
                tracer.add_weight(constant)

        def go(*path: str) -> None:
            paths[:] = [*paths, *path] if path else paths[:-1]
            graph.module = paths[-1]

        for path, part in module.named_modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda *_, path=path: go(path)))
            hooks.enter_context(part.register_forward_hook(lambda *_: go()))
        ids, positions = (torch.arange(TOKENS) % parts.context for _ in range(2))
        tracer.shade(ids, graph.add("token_ids", 1, level=Level.TOKEN).addresses, 0)
        tracer.shade(positions, graph.add("positions", 1, level=Level.POSITION).addresses, 0)
        with tracer, _Unread(tracer):
            logits = forward(module, _Tracing(tracer), ids, positions, None)
        return graph, tracer.row(logits)


class _Tracer(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.dtype = dtype
        self._shadows: Any = WeakIdKeyDictionary()
        self._weights: dict[int, Node] = {}  # Their shadows are large, and are not kept.
        self._attributes: dict[Node, Attribute] = {}

    def add_weight(self, constant: Attribute) -> None:
        tensor = constant.value
        if not constant.wide and tensor.dtype != self.dtype:
            tensor = constant.value = torch.zeros((), dtype=self.dtype).expand(tensor.shape)
        node = self.graph.add("weight", tensor.numel(), detail=constant.make, level=Level.CONSTANT)
        self._weights[id(tensor)], self._attributes[node] = node, constant

    def follows(self, tensor: Tensor) -> bool:
        return tensor in self._shadows or id(tensor) in self._weights

    def shadow(self, tensor: Tensor) -> Tensor:
        if tensor in self._shadows:
            return self._shadows[tensor]  # type: ignore[no-any-return]
        if tensor.numel() > _LARGEST_WEIGHT:
            raise self.refusal("uses a large weight outside a linear layer")
        node = self._weights.get(id(tensor))
        addresses = node.addresses if node else self.graph.literal(tensor.flatten())
        return torch.from_numpy(addresses << BITS | EVERY_TOKEN).view(tensor.shape)

    def shade(self, tensor: Tensor, addresses: Addresses, axis: int | None) -> Tensor:
        """`addresses` are one token's, and get `axis` for the tokens. None: they are constants."""
        if axis is None:
            codes = addresses << BITS | EVERY_TOKEN
        else:
            codes = np.stack([addresses << BITS | token for token in range(TOKENS)], axis)
        if tensor not in self._shadows:
            self._shadows[tensor] = torch.empty_like(tensor, dtype=torch.int64)
        self._shadows[tensor].copy_(torch.as_tensor(codes).reshape(tensor.shape))
        return tensor

    def row(self, tensor: Tensor) -> Addresses:
        """Of a tensor whose first axis is the tokens."""
        if (found := one_token(self.shadow(tensor).numpy(), 0)) is None:
            raise self.refusal("rearranges the tokens of a step")
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        followed = list(map(self.follows, tensors))
        if not any(followed):
            return func(*args, **kwargs)
        moves = name in _MOVES or (name in _LOOKUPS and not any(followed[1:]))
        if not moves and _READS.intersection(func.tags) and name not in _LOOKUPS:
            raise self.refusal(_DECIDES)
        if func._schema.is_mutable and args[0] not in self._shadows:
            if followed[0] or args[0]._base is not None:
                raise self.refusal(f"writes into a weight or a buffer ({name})")
            self._shadows[args[0]] = self.shadow(args[0])
        result = func(*args, **kwargs)
        results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if name in _BLANKS or name.endswith(("empty", "empty_like")):
            blank = result if name in _BLANKS else result.zero_()
            return self.shade(blank, self.graph.literal(blank), None)
        if name == "_to_copy" and self._keeps_values(args[0], result):
            self._shadows[result] = self.shadow(args[0]).clone()
        elif moves or (func.is_view and results[0].dtype == args[0].dtype):
            own = (tree_map_only(Tensor, self.shadow, args[0]), *args[1:])
            own = (own[0], self.shadow(args[1])) if name == "copy" else own
            self._shadows.update(zip(results, tree_leaves(func(*own, **kwargs)), strict=True))
        else:
            self.graph.wide = results[0].dtype != self.dtype
            try:
                self._compute(func, name, args, kwargs, tensors, results)
            except UntraceableError as error:  # It matters only if the logits depend on it.
                for each in results:
                    self._mark_unknown(each, str(self.refusal(str(error))))
        return result

    def _compute(
        self, func: Any, name: str, args: Any, kwargs: Any, inputs: Any, results: list[Tensor]
    ) -> None:
        graph, result = self.graph, results[0]
        codes = [self.shadow(each).numpy() for each in inputs]
        level = max(graph.level(np.asarray(each >> BITS)) for each in codes)
        pointwise = torch.Tag.pointwise in func.tags or name in ("_to_copy", "masked_fill", "rsub")
        if pointwise:
            codes = [np.broadcast_to(each, result.shape) for each in codes]
        if level < Level.TOKEN:
            replay = Replay.of(func, args, kwargs)
            if len(results) > 1 or result.is_complex():
                raise UntraceableError(f"uses {name}")
            if not pointwise:
                return self._replay_whole(replay, codes, result)
            rows, axis = token_rows(codes, level)
            self.shade(result, elementwise(graph, "torch", *rows, detail=replay), axis)
        elif pointwise and (rule := Elementwise(graph).rule(name)):
            if any(each.dtype == torch.int64 and each.dim() for each in inputs):
                raise UntraceableError("does arithmetic on indices")
            if kwargs.get("rounding_mode"):
                raise UntraceableError("rounds a quotient")
            rows, axis = token_rows(codes, level)
            given = iter(rows)
            args, kwargs = tree_map_only(Tensor, lambda _: next(given), (args, kwargs))
            self.shade(result, rule(*args, **kwargs), axis)
        elif name in ("mm", "addmm") and not kwargs:
            self.shade(result, self._product(*args[-2:], *args[:-2]), 0)
        elif along := AlongAxis(graph).rule(name):
            names = (each.name for each in func._schema.arguments)
            self._along_axis(along, dict(zip(names, args, strict=False)) | kwargs, results)
        else:
            raise UntraceableError(f"uses {name}")
        return None

    def _along_axis(self, rule: Any, named: dict[str, Any], results: list[Tensor]) -> None:
        x, dims = named.pop(next(iter(named))), np.ravel(named.pop("dim", -1))
        if "normalized_shape" in named:
            dims, results = -np.arange(1, len(named["normalized_shape"]) + 1), results[:1]
        (row,), axis = token_rows([self.shadow(x).numpy()], Level.TOKEN)
        assert axis is not None
        if len(dims) != 1 or dims[0] is None or (dim := int(dims[0]) % x.dim()) == axis:
            raise UntraceableError("works across tokens, or along several axes")
        dim -= dim > axis
        outer = np.moveaxis(row, dim, -1).shape[:-1]

        def grouped(tensor: Tensor) -> Addresses:
            codes = self.shadow(tensor).numpy()
            if tensor.dim() < x.dim():  # A norm's vector.
                return np.asarray(codes >> BITS)
            if (own := one_token(codes, axis)) is None:
                raise UntraceableError("mixes the tokens of a step")
            return np.moveaxis(own, dim, -1).reshape(-1, own.shape[dim])

        found = rule(grouped(x), **tree_map_only(Tensor, grouped, named))
        for result, addresses in zip(results, tree_leaves(found), strict=True):
            self.shade(result, np.moveaxis(addresses.reshape(*outer, -1), -1, dim), axis)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Addresses:
        """With a weight that no `nn.Linear` holds, such as a router's."""
        graph, addresses = self.graph, self.shadow(weight).numpy() >> BITS
        node = graph.owner(addresses)
        if not (node in self._attributes and len(pieces := self._attributes[node].pieces) == 1):
            raise UntraceableError("multiplies by a matrix that is not a stored weight")
        attribute, stored, shape = self._attributes[node], pieces[0], tuple(weight.shape[::-1])
        if stored.shape == shape[::-1] and node.is_all(addresses):
            stored = replace(stored, view=flatten_transposed, viewed_shape=shape)
        elif not (stored.shape == shape and node.is_all(addresses.T)):
            raise UntraceableError("multiplies by a part of a weight")
        matrix = Matrix("router", attribute.layer, [stored], quantize=False)
        matrix.wide = graph.wide or attribute.wide
        result = graph.add("linear", shape[0], self.row(x), detail=Linear(matrix)).addresses
        if bias is None:
            return result
        (vector,), _ = token_rows([self.shadow(bias).expand(TOKENS, shape[0]).numpy()], Level.TOKEN)
        return Elementwise(graph).add(result, vector)

    def _replay_whole(self, replay: Replay, codes: list[Any], result: Tensor) -> None:
        axes = [token_axis(each) for each in codes]
        own = [axis for axis, size in enumerate(result.shape) if size == TOKENS]
        by_position = any(axis is not None for axis in axes)
        if by_position and len(own) != 1:
            raise UntraceableError("combines the positions of a step's tokens")
        axis = own[0] if by_position else None
        rows = [
            token_rows([each], Level.CONSTANT if at is None else Level.POSITION)[0][0]
            for each, at in zip(codes, axes, strict=True)
        ]
        shape = [size for at, size in enumerate(result.shape) if at != axis]
        detail = Batched(replay, tuple(axes), axis)
        node = self.graph.add("torch", int(np.prod(shape)), *rows, detail=detail)
        self.shade(result, node.addresses.reshape(shape), axis)

    def _keeps_values(self, x: Tensor, result: Tensor) -> bool:
        """Whether a conversion needs no node. Each op converts its own operands."""
        if x.is_floating_point() == result.is_floating_point() and result.dtype != torch.bool:
            return not (x.is_complex() or result.is_complex())
        node = self.graph.owner(np.asarray(self.shadow(x).numpy() >> BITS))
        if not node or node.level < Level.TOKEN:
            return False
        return node.op == "at_least" or x.dtype == torch.bool

    def _mark_unknown(self, tensor: Tensor, why: str) -> None:
        node = self.graph.add("unknown", tensor.numel() or 1, detail=why, level=Level.TOKEN)
        self.shade(tensor, np.full(tensor.shape, node.start), None)

    def refusal(self, what: str) -> UntraceableError:
        return UntraceableError(f"{self.graph.module or 'the model'} {what}")


class _Unread(TorchFunctionMode):
    """For the ways of reading values that pass no aten op."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy) and self._tracer.follows(args[0]):
            raise self._tracer.refusal(_DECIDES)
        return func(*args, **kwargs or {})


class _Tracing(Work):
    """What is ours already becomes one node."""

    def __init__(self, tracer: _Tracer) -> None:
        self._tracer = tracer
        self._attended = 0

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        return self._node("embed", matrix.shape[1:], [self._tracer.row(ids)], matrix)

    def linear(self, x: Tensor, linear: Linear, head: bool) -> Tensor:
        op = "head" if head else "linear"
        return self._node(op, linear.matrix.shape[:1], [self._tracer.row(x)], linear)

    def segment_linear(self, x: Tensor, matrix: Matrix, chosen: Tensor, outputs: int) -> Tensor:
        operands = list(map(self._tracer.row, (x, chosen)))
        return self._node("segment_linear", (chosen.shape[1], outputs), operands, matrix)

    def weighted_sum(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._node("weighted_sum", x.shape[2:], list(map(self._tracer.row, (x, weights))))

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        tracer, size, sinks = self._tracer, v.shape[2], options.get("s_aux")
        if size < k.shape[2]:
            v = torch.cat([v, torch.zeros(*v.shape[:2], k.shape[2] - size, dtype=v.dtype)], 2)
        operands: list[Any] = list(map(tracer.row, (q, k, v)))
        operands.append(None if sinks is None else tracer.shadow(sinks).numpy() >> BITS)
        self._attended += 1
        return self._node("attend", q.shape[1:], operands, self._attended - 1)[..., :size]

    def _node(self, op: str, shape: Sequence[int], operands: Any, detail: Any = None) -> Tensor:
        tracer = self._tracer
        tracer.graph.wide = False
        node = tracer.graph.add(
            op, int(np.prod(shape)), *operands, detail=detail, level=Level.TOKEN
        )
        return tracer.shade(torch.zeros(TOKENS, *shape, dtype=tracer.dtype), node.addresses, 0)
