"""The end of a step of a model that embeds or classifies: one vector for each sequence."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.models.builder.parts import Output
from engine.models.builder.rows import Rows
from engine.models.decoder.pooling import Mode, PoolingModel
from engine.plugin import Device, DType, Ops, Pending, StepOutput, StepPlan, as_tensor
from engine.worker.buffers import uploaded
from engine.worker.sampler import NO_TOKENS


@dataclass(frozen=True, slots=True)
class _PendingVectors:
    fetched: Pending[ndarray]

    def result(self) -> StepOutput:
        vectors = self.fetched.result()
        finite = np.isfinite(vectors).all(axis=1)
        return StepOutput(finite.astype(np.int32) - 1, pooled=vectors)


class Pooler:
    """A `Finish`. It leaves out the tokens that the plan's input "unpooled" marks."""

    def __init__(self, device: Device, ops: Ops, model: PoolingModel, dtype: DType) -> None:
        self._device = device
        self._upload = partial(uploaded, device)
        self._ops = ops
        self._spec = model.spec
        self._dense = [
            (ops.pack(built.weight.value.cpu(), dtype), built, layer.activation)
            for built, layer in zip(model.dense, model.spec.pooling.dense, strict=True)
        ]

    def describe(self) -> str:
        spec = self._spec
        return f"{spec.task}, by {' and '.join(spec.pooling.modes)} pooling, to size {spec.size}"

    def __call__(self, plan: StepPlan, outputs: Mapping[Output, Tensor]) -> Pending[StepOutput]:
        if not (rows := len(plan.logit_rows)):
            return NO_TOKENS
        if self._spec.every_token:
            states = as_tensor(outputs["hidden"][: len(plan.token_ids)]).float()
            x = torch.cat([self._pool(mode, plan, states) for mode in self._spec.pooling.modes], 1)
        else:
            x = as_tensor(outputs["last_hidden"][:rows]).clone()
        for weight, layer, activation in self._dense:
            bias = layer.bias.value if layer.bias else None
            x = self._ops.linear(x.to(self._ops.dtype), weight, bias)
            x = self._ops.unary(activation, x) if activation else x
            x = layer.norm(Rows(self._ops, {}), x) if layer.norm else x
        return _PendingVectors(self._device.fetch(x.float()))

    def _pool(self, mode: Mode, plan: StepPlan, states: Tensor) -> Tensor:
        starts, stops = plan.query_starts[:-1], plan.query_starts[1:]
        firsts = starts
        if (unpooled := plan.token_inputs.get("unpooled")) is not None:
            firsts = starts + np.add.reduceat(unpooled, starts, dtype=np.int32)
        if mode in ("cls", "lasttoken"):
            return states.index_select(0, self._upload(firsts if mode == "cls" else stops - 1))
        owners = np.arange(len(starts)).repeat(stops - starts)
        indices = np.arange(len(owners))
        counted = indices >= firsts[owners]
        result = states.new_zeros(len(starts), states.shape[1])
        if mode == "max":
            kept = states.masked_fill(self._upload(~counted[:, None]), -torch.inf)
            places = self._upload(owners[:, None]).expand_as(kept)
            return result.scatter_reduce_(0, places, kept, "amax", include_self=False)
        weights = counted * (indices - starts[owners] + 1 if mode == "weightedmean" else 1)
        totals = np.add.reduceat(weights, starts) ** (0.5 if mode == "mean_sqrt_len_tokens" else 1)
        if unpooled is not None or mode == "weightedmean":
            states = states * self._upload(weights[:, None].astype(np.float32))
        result.index_add_(0, self._upload(owners), states)
        return result / self._upload(totals[:, None].astype(np.float32))
