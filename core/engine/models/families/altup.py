"""A decoder with alternating updates: it carries several streams, runs its blocks on the first, and
corrects the others by what they did to it. Each layer also looks the token up for itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from engine.models.builder.parts import Linear, Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model
from engine.models.checkpoint.stored import Stored
from engine.models.decoder.decoder import DecoderSpec
from engine.models.layers.norm import Norm, build_norm
from engine.models.layers.per_layer_inputs import PerLayerGate, PerLayerInputs, WithPerLayerInputs
from engine.models.layers.projection import projection, split

if TYPE_CHECKING:
    from torch import Tensor

    from engine.plugin import Activation, Ops

    Layer = Callable[[Rows, list[Tensor]], tuple[Rows, list[Tensor]]]


@dataclass(frozen=True, kw_only=True)
class AltUpSpec(DecoderSpec):
    """Each of its `layers` is an attention and an MLP."""

    streams: int
    per_layer_inputs: PerLayerInputs
    laurel_rank: int
    scales_output: bool
    last_kv_layer: int
    """The last layer that stores keys. From its attention on, only the logit rows are needed."""
    activation: Activation
    eps: float

    def build(self, parts: Parts) -> Model:
        parts.shard.require_one_stage()
        hidden = self.hidden_size
        embed = WithPerLayerInputs(self.embedding, self.per_layer_inputs, self.vocab_size).build(
            parts, hidden
        )
        spread, merge = (
            [_linear(parts, f"model.{name}.{i}", hidden, hidden) for i in range(self.streams - 1)]
            for name in ("altup_projections", "altup_unembed_projections")
        )
        layers = [self._layer(parts, index) for index in range(self.num_layers)]
        parts.layer = None
        norm, outputs = self.final_norm.build(parts, hidden), self.build_outputs(parts)

        def model(ops: Ops, **inputs: Tensor) -> Any:
            rows = Rows(ops, inputs)
            x = embed(rows)
            streams = [x, *(_as_long_as(ops, x, project(rows, x)) for project in spread)]
            for layer in layers:
                rows, streams = layer(rows, streams)
            x, *others = streams
            others = [_as_long_as(ops, x, f(rows, y)) for f, y in zip(merge, others, strict=True)]
            total = reduce(partial(ops.binary, "add"), others, x)
            return outputs(rows, norm(rows, ops.binary("mul", total, 1 / self.streams)))

        return model

    def _layer(self, parts: Parts, index: int) -> Layer:
        parts.layer = index
        name, hidden, count = f"model.layers.{index}", self.hidden_size, self.streams
        (norm, attention), (mlp_norm, mlp) = (
            (build_norm(norm, parts, hidden), block.build(parts, hidden))
            for norm, block in self.layers[index]
        )
        router_norm, laurel_norm, own_norm = (
            Norm(f"{name}.{part}_norm", self.eps).build(parts, hidden)
            for part in ("altup.router", "laurel.post_laurel", "post_per_layer_input")
        )
        router = _linear(parts, f"{name}.altup.modality_router", count, hidden)
        predictor = _linear(parts, f"{name}.altup.prediction_coefs", count * count, count)
        corrector = _linear(parts, f"{name}.altup.correction_coefs", count, count)
        for small in (router, predictor, corrector):
            small.matrix.quantize = False
        left = _linear(parts, f"{name}.laurel.linear_left", self.laurel_rank, hidden)
        right = _linear(parts, f"{name}.laurel.linear_right", hidden, self.laurel_rank)
        own = PerLayerGate(index, self.per_layer_inputs.size, self.activation).build(parts, hidden)
        scale = parts.vector("altup", Stored(f"{name}.altup.correct_output_scale", (hidden,)))
        narrows = index == self.last_kv_layer and not parts.every_row

        def layer(rows: Rows, streams: list[Tensor]) -> tuple[Rows, list[Tensor]]:
            ops = rows.ops
            add, mul = partial(ops.binary, "add"), partial(ops.binary, "mul")

            def route(x: Tensor) -> Tensor:
                return ops.unary("tanh", router(rows, mul(router_norm(rows, x), 1 / hidden)))

            stack = ops.reshape(ops.concat(streams), (count, hidden))
            blends = split(ops, predictor(rows, route(streams[0])), *[count] * count)
            streams = [
                add(ops.weighted_sum(stack, b), s) for b, s in zip(blends, streams, strict=True)
            ]
            normed = norm(rows, streams[0])
            x = attention.mix(rows, normed) if attention.mix else normed
            if narrows:
                rows, (x, normed, *streams) = rows.for_logits(x, normed, *streams)
            laurel = add(normed, laurel_norm(rows, right(rows, left(rows, normed))))
            x = mul(add(add(streams[0], attention.finish(rows, x)), laurel), 0.5**0.5)
            x = add(x, mlp.finish(rows, mlp_norm(rows, x)))

            news = ops.binary("sub", x, streams[0])
            gains = split(ops, add(corrector(rows, route(x)), 1), *[1] * count)
            first, *others = (add(mul(news, g), s) for g, s in zip(gains, streams, strict=True))
            x = own.finish(rows, mul(first, scale.value) if self.scales_output else first)
            x = own_norm(rows, x)
            return rows, [first, *(add(other, x) for other in others)]

        return layer


def _linear(parts: Parts, name: str, outputs: int, inputs: int) -> Linear:
    return parts.linear("altup", projection(name, outputs, inputs))


def _as_long_as(ops: Ops, model: Tensor, x: Tensor) -> Tensor:
    """x, with the root mean square of `model`."""
    import torch

    wide_model, wide = ops.cast(model, torch.float32), ops.cast(x, torch.float32)
    wanted, found = (ops.reduce("mean", ops.binary("mul", y, y)) for y in (wide_model, wide))
    ratio = ops.unary("sqrt", ops.binary("div", wanted, ops.binary("max", found, 1e-5)))
    return ops.cast(ops.binary("mul", wide, ratio), x.dtype)
