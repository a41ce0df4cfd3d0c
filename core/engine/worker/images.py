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
from engine.worker.buffers import Addressing, uploaded
from engine.worker.runner import Runnable, Runner

_CACHE_BYTES = 64 << 20
_SIZES = 5  # Buckets for tiles that differ in size, each half as large as the one before.


class ImageEncoder:
    """Encodes one tile at a time, on a runner and an attention of its own."""

    def __init__(
        self,
        device: Device,
        ops: Ops,
        model: VisionModel,
        attention: Attention,
        wrap: Callable[[Runnable, Limits], tuple[Runnable, GraphWrapper]],
        context: int,
    ) -> None:
        how, self._tower = model.spec.preparation, model.spec.tower
        self.most_tokens = how.most_tokens if how.tile_size else min(how.most_tokens, context)
        each = self._tower.merged**2
        count = self.most_tokens * each
        self._blocks = np.arange(-(-count // attention.block_size), dtype=np.int32)
        attention.allocate(len(self._blocks))
        model.tower_cache.place = attention, 0
        self._patches = _Patches(device, model.spec, count)
        attentions = {attention: Addressing(attention.block_size)}
        feeds = [self._patches]
        runnable = Runnable(model.tower, attentions, feeds=feeds, outputs=("last_hidden",))
        limits = Limits(count, 1, self.most_tokens, count, whole_prompts=True)
        runnable, wrapper = wrap(runnable, limits)
        self._runner = Runner(device, ops, runnable, limits)
        offered = wrapper.buckets(limits)
        # A wrapper that has one bucket for all steps spends nothing on padding.
        halvings = range(1 if how.tile_size or len(offered) == 1 else _SIZES)
        sizes = {max(self.most_tokens >> times, 1) for times in halvings}
        tiles = (Bucket(n * each, 1, n, n * each, n * each) for n in sizes)
        if held := [tile for tile in tiles if any(bucket.holds(tile) for bucket in offered)]:
            self._runner.capture(wrapper, held)
        self.description = f"up to {self.most_tokens:,} tokens a tile; {wrapper.describe()}"

    def encode(self, pixels: ndarray) -> Tensor:
        """[tokens, `VisionSpec.image_width`], which is valid until the next call."""
        (height, width), each = self._tower.grid(pixels), self._tower.merged**2
        self._patches.pixels, count = pixels, height * width * each
        ids, starts = np.zeros(count, np.int32), np.array([0, count], np.int32)
        firsts = np.arange(0, count, each, dtype=np.int32)
        plan = StepPlan(ids, starts, starts[1:], (self._blocks[None],), firsts)
        return as_tensor(self._runner.forward(plan)["last_hidden"][: len(firsts)])


class ImageFeed:
    """A `Feed` of the rows of a plan's images. The latest tiles are not encoded again."""

    def __init__(
        self, device: Device, ops: Ops, spec: VisionSpec, encoder: ImageEncoder, tokens: int
    ) -> None:
        self._device = device
        self._spec = spec
        self._encoder = encoder
        self._rows = torch.zeros(tokens, spec.image_width, dtype=ops.dtype, device=ops.device)
        self._is_text = self._rows.new_ones(tokens, 1)
        self.inputs: Mapping[str, Tensor] = {"image_rows": self._rows, "is_text": self._is_text}
        self._filled: list[slice] = []
        # All at once, so that the KV cache is sized from the memory that is left.
        count = max(_CACHE_BYTES // self._rows[0].nbytes, 2 * encoder.most_tokens)
        self._outputs = self._rows.new_empty(1 + count, spec.image_width)
        self._outputs[0] = 0  # For the tokens of text within a tile.
        self._free = np.arange(1, 1 + count, dtype=np.int32)
        self._places: OrderedDict[bytes, ndarray] = OrderedDict()  # Least recently used first.

    def fill(self, plan: StepPlan) -> None:
        while self._filled:
            rows = self._filled.pop()
            self._rows[rows], self._is_text[rows] = 0, 1
        for image in plan.images:
            first, count = int(image.tokens[0]), len(image.tokens)  # They are neighbours.
            self._filled.append(rows := slice(first, first + count))
            wanted = self._kept(image)[image.first_row : image.first_row + count]
            places = uploaded(self._device, wanted)
            self._rows[rows] = self._outputs.index_select(0, places)
            self._is_text[rows] = (places == 0)[:, None]

    def _kept(self, image: Image) -> ndarray:
        """The row of `_outputs` for each token from a tile's first to its last."""
        places = self._places
        if image.digest not in places:
            output = self._encoder.encode(image.pixels)
            while len(self._free) < len(output):
                _, oldest = places.popitem(last=False)
                self._free = np.concatenate([self._free, oldest[oldest > 0]])
            own, self._free = np.split(self._free, [len(output)])
            self._outputs.index_copy_(0, uploaded(self._device, own).long(), output)
            if self._spec.preparation.row_breaks:
                grid = own.reshape(self._spec.tower.grid(image.pixels))
                own = np.pad(grid, ((0, 0), (0, 1))).ravel()[:-1]
            places[image.digest] = own.copy()
        places.move_to_end(image.digest)
        return places[image.digest]


class _Patches:
    """The tower's `Feed`."""

    pixels: ndarray

    def __init__(self, device: Device, spec: VisionSpec, count: int) -> None:
        self._upload = device.upload
        self._tower = tower = spec.tower
        self._scale = np.tile(np.array(spec.preparation.scale, np.float32), tower.patch_size**2)
        self._shift = np.tile(np.array(spec.preparation.shift, np.float32), tower.patch_size**2)
        sample = self._arrays(np.zeros((tower.token_size, tower.token_size, 3), np.uint8))
        self.inputs: Mapping[str, Tensor] = {
            name: uploaded(device, array[:1]).new_zeros(count, *array.shape[1:])
            for name, array in sample.items()
        }

    def fill(self, plan: StepPlan) -> None:
        for name, array in self._arrays(self.pixels).items():
            self._upload(array, self.inputs[name][: len(array)])

    def _arrays(self, pixels: ndarray) -> dict[str, ndarray]:
        patches = self._tower.patches(pixels) * self._scale + self._shift
        return {"patches": patches, **self._tower.inputs(self._tower.grid(pixels))}
