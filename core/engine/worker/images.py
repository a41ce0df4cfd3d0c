"""Running the image encoder, keeping its outputs, and handing them to the decoder."""

from collections import OrderedDict
from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.models.decoder.vision import VisionModel, VisionSpec
from engine.plugin import Attention, Bucket, Device, GraphWrapper, Limits, Ops, StepPlan, as_tensor
from engine.plugin.plan import Image
from engine.worker.buffers import Addressing
from engine.worker.runner import Runnable, Runner

_CACHE_BYTES = 64 << 20


class ImageEncoder:
    """Encodes one tile at a time, on a runner and an attention of its own."""

    def __init__(
        self,
        device: Device,
        ops: Ops,
        model: VisionModel,
        attention: Attention,
        wrap: Callable[[Runnable, Limits], tuple[Runnable, GraphWrapper]],
    ) -> None:
        self._ops = ops
        self._model = model
        count = model.spec.tower.side**2
        blocks = np.arange(-(-count // attention.block_size), dtype=np.int32)
        attention.allocate(len(blocks))
        model.tower_cache.place = attention, 0
        self._patches = _Patches(device, ops, model.spec)
        attentions = {attention: Addressing(attention.block_size)}
        runnable = Runnable(model.tower, attentions, feeds=[self._patches], outputs=("hidden",))
        limits = Limits(count, 1, 1, count, whole_prompts=True)
        runnable, wrapper = wrap(runnable, limits)
        self._runner = Runner(device, ops, runnable, limits)
        tile = Bucket.largest(limits)  # Every step has this shape, so no other is worth capturing.
        if any(bucket.holds(tile) for bucket in wrapper.buckets(limits)):
            self._runner.capture(wrapper, [tile])
        ids, starts = np.zeros(count, np.int32), np.array([0, count], np.int32)
        self._plan = StepPlan(ids, starts, starts[1:], (blocks[None],), starts[:1])

    def encode(self, pixels: ndarray) -> Tensor:
        """[tokens, the decoder's hidden size]"""
        tower, self._patches.pixels = self._model.spec.tower, pixels
        states = as_tensor(self._runner.forward(self._plan)["hidden"][: tower.side**2])
        return self._model.connect(self._ops, states.reshape(tower.tokens, tower.merged**2, -1))


class ImageFeed:
    """A `Feed` of the rows of a plan's images. The latest tiles are not encoded again."""

    def __init__(
        self,
        device: Device,
        ops: Ops,
        spec: VisionSpec,
        encode: Callable[[ndarray], Tensor],
        tokens: int,
    ) -> None:
        self._encode = encode
        self._rows = torch.zeros(tokens, spec.hidden_size, dtype=ops.dtype, device=ops.device)
        self._is_text = self._rows.new_ones(tokens, 1)
        self.inputs: Mapping[str, Tensor] = {"image_rows": self._rows, "is_text": self._is_text}
        self._filled: list[slice] = []
        # All at once, so that the KV cache is sized from the memory that is left.
        tiles = max(_CACHE_BYTES // (spec.tower.tokens * self._rows[0].nbytes), 2)
        self._outputs = self._rows.new_empty(tiles, spec.tower.tokens, spec.hidden_size)
        self._places: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.

    def fill(self, plan: StepPlan) -> None:
        while self._filled:
            rows = self._filled.pop()
            self._rows[rows], self._is_text[rows] = 0, 1
        for image in plan.images:
            first, count = int(image.tokens[0]), len(image.tokens)  # They are neighbours.
            self._filled.append(rows := slice(first, first + count))
            self._rows[rows] = self._output(image)[image.first_row : image.first_row + count]
            self._is_text[rows] = 0

    def _output(self, image: Image) -> Tensor:
        places = self._places
        if image.digest not in places:
            output = self._encode(image.pixels)
            full = len(places) == len(self._outputs)
            places[image.digest] = places.popitem(last=False)[1] if full else len(places)
            self._outputs[places[image.digest]] = output
        places.move_to_end(image.digest)
        return self._outputs[places[image.digest]]


class _Patches:
    """The tower's `Feed`."""

    pixels: ndarray

    def __init__(self, device: Device, ops: Ops, spec: VisionSpec) -> None:
        self._device = device
        self._tower = tower = spec.tower
        self._scale = np.tile(np.array(spec.preparation.scale, np.float32), tower.patch_size**2)
        self._shift = np.tile(np.array(spec.preparation.shift, np.float32), tower.patch_size**2)
        self._wide = torch.zeros(tower.side**2, len(self._scale), device=ops.device)
        self.inputs: Mapping[str, Tensor] = {"patches": self._wide.to(ops.dtype)}

    def fill(self, plan: StepPlan) -> None:
        tower = self._tower
        axis = (tower.side // tower.merged, tower.merged, tower.patch_size)
        edge = tower.side * tower.patch_size  # Pixels past the last whole patch are not seen.
        grid = self.pixels[:edge, :edge].reshape(*axis, *axis, 3).transpose(0, 3, 1, 4, 2, 5, 6)
        self._device.upload(grid.reshape(self._wide.shape) * self._scale + self._shift, self._wide)
        if self.inputs["patches"] is not self._wide:
            self.inputs["patches"].copy_(self._wide)
