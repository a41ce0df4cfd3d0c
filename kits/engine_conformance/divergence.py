"""Finding the first op of a model that departs from the reference."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from engine.models.builder.parts import Constant, Matrix
from engine.plugin import (
    COMPOSITES,
    PRIMITIVES,
    Attention,
    Device,
    Limits,
    Ops,
    StepPlan,
    Weight,
)
from engine.worker.buffers import Addressing, StepBuffers
from engine_conformance.case import Failed, explain
from engine_conformance.checked_platform import Variant
from engine_conformance.comparison import expect_close, tolerance
from engine_conformance.op_calls import MATMULS
from engine_conformance.plans import describe
from engine_conformance.reference import DenseAttention, ReferenceOps
from engine_conformance.tiny_model import Family, TinyModel


def first_divergence(
    family: Family,
    device: Device,
    attention: Attention,
    variant: Variant,
    limits: Limits,
    blocks: int,
    plans: Sequence[StepPlan],
) -> str | None:
    """Run the plans eagerly. The reference gets each op's own inputs, so errors never add up."""
    ops = device.ops(variant.dtype)
    model = family.load(ops, attention, variant)
    dense = DenseAttention(family.attention_spec(variant), attention.block_size)
    shadow = _Shadow(ops, dense, variant, Places(model))
    buffers = StepBuffers(device, limits, [Addressing(attention.block_size)])
    for each in (attention, dense):
        each.allocate(blocks)
    for index, plan in enumerate(plans):
        view = buffers.view(buffers.fill(plan))
        view.inputs["token_ids"].clamp_(min=0)  # Any token will do for one not yet sampled.
        for each in (attention, dense):
            each.prepare(view.batch)
        try:
            model(shadow, **view.inputs)
        except Failed as failure:
            return f"{failure}, in step {index} ({describe(plan)})"
    return None


class Places:
    """Follows a step's op calls through a model, by the weights that they are given."""

    def __init__(self, model: TinyModel) -> None:
        self._owners: dict[int, tuple[str, str]] = {}
        norms = [each for each in model.parts.constants if each.role == "norm"]
        weights: list[Matrix | Constant] = [*model.parts.matrices, *norms]
        for part in weights:
            within = f"layer {part.layer}", f" ({part.role})"
            self._owners[id(part.value)] = (
                (f"the {part.role}", "") if part.layer is None else within
            )
        self._current = ""

    def visit(self, op: str, arguments: Iterable[Any]) -> str:
        """Name a call. Calls must come in order."""
        part = ""
        for argument in arguments:
            self._current, part = self._owners.get(id(argument), (self._current, part))
        if op == "embed":  # Its matrix may be the head's.
            self._current = "the embedding"
        return f"{self._current}, {op}{part}"


class _Shadow(Ops):
    """Runs each op on the device and on the reference, and raises where they part."""

    def __init__(self, ops: Ops, dense: DenseAttention, variant: Variant, places: Places) -> None:
        super().__init__(ops.dtype, ops.device)
        self._ops = ops
        self._reference = ReferenceOps()
        self._dense = dense
        self._variant = variant
        self._places = places
        for op in PRIMITIVES + COMPOSITES:
            # A composite that the plugin leaves to core is followed down to its primitives.
            inherited = op in COMPOSITES and getattr(type(ops), op) is getattr(Ops, op)
            run = partial(getattr(Ops, op), self) if inherited else partial(self._both, op)
            setattr(self, op, partial(self._visit, op, run, inherited))

    def _visit(self, op: str, run: Callable[..., Any], inherited: bool, *arguments: Any) -> Any:
        place = self._places.visit(op, arguments)
        if inherited:
            return run(*arguments)
        try:
            return run(*arguments)
        except Exception as error:
            raise Failed(f"{place}: {explain(error)}") from error

    def _both(self, op: str, *arguments: Any) -> Any:
        want = getattr(self._reference, op)(*map(self._on_host, arguments))
        got = getattr(self._ops, op)(*arguments)
        limit = tolerance(self._variant if op in MATMULS else Variant(self._variant.dtype))
        name = "the result"
        if op == "attend":
            limit, name = 2 * limit, "on the KV that was written before it, the result"
        if want is not None:
            pairs = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
            for one, right in pairs:
                expect_close(name, one, right, limit)
        return got

    def _on_host(self, argument: Any) -> Any:
        match argument:
            case list():
                return [self._on_host(part) for part in argument]
            case Tensor():
                return argument.cpu().float() if argument.is_floating_point() else argument.cpu()
            case Weight():
                return self._reference.pack(argument.unpack(), "float32")
            case Attention():
                return self._dense
        return argument
