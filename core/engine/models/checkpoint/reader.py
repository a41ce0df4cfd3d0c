"""Where weights come from: a checkpoint's files, or random numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.tensors import NamedTensors
from engine.models.formats.block_formats import BlockFormat
from engine.models.formats.pieces import Piece, Reordered, floats
from engine.models.formats.source import Source, Storage
from engine.plugin import EngineError, Minifloats

ReadTensor = Callable[[str, tuple[int, ...]], Tensor]
"""Returns the floating-point host tensor of this name, which must have this shape."""

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Activations are never rounded with a checkpoint's scales, and the KV cache only if it is fp8.
_UNUSED = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub"),
    *("activation_scale", "output_scale", "output_zero_point"),
    *(f".{of}_{what}" for of in ("q", "k", "v", "kv", "prob") for what in ("scale", "zero_point")),
    *(".k_proj.k_bias", ".v_proj.v_bias"),  # ModelOpt's, for an affine cache.
)
_FIX = "Check that config.json and the weights belong to the same model."
_NOISE = 1_000_003  # A prime, so that rows and experts differ.
_SPREAD = 0.02
_FP8_SPREAD = 64


class Reader:
    """A `ReadTensor` that can also give a matrix with the bits that its file has."""

    def __init__(self, sources: dict[str, Source], where: Path) -> None:
        self._sources = sources
        self._where = where

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.source(name).unpack(self.as_stored(name, shape))

    def source(self, name: str) -> Source:
        if name not in self._sources:
            packed = name.removesuffix("weight") + "qweight" in self._sources
            fix = (
                "They are quantised: config.json needs its quantization_config." if packed else _FIX
            )
            raise EngineError(f"The weights in {self._where} lack {name}. {fix}")
        return self._sources[name]

    def storage(self, name: str, in_layer: bool = True) -> Storage:
        return self.source(name).storage

    def as_stored(self, name: str, shape: tuple[int, ...]) -> Piece | Reordered:
        """What its source reads, once that has been checked."""
        values = self._read(name, shape)
        if isinstance(values, Tensor) and values.dtype not in _FLOATS:
            raise EngineError(
                f"{name} is stored as {values.dtype}, with no scale that config.json's "
                "quantization_config or a file such as hf_quant_config.json accounts for. Download "
                "the model again, with all of its files."
            )
        return values

    def indices(self, name: str, shape: tuple[int, ...], bound: int) -> Tensor:
        """A copy of a tensor of whole numbers below `bound`: int32, if that holds them all."""
        values = self._read(name, shape)
        whole = isinstance(values, Tensor) and values.dtype in (torch.int32, torch.int64)
        if whole and (table := floats(values)).min() >= 0 and table.max() <= bound - 1:
            return table.to(index_dtype(bound), copy=True)
        raise EngineError(
            f"{name} in {self._where} must hold whole numbers from 0 to {bound - 1}. {_FIX}"
        )

    def _read(self, name: str, shape: tuple[int, ...]) -> Piece | Reordered:
        source = self.source(name)
        try:
            values = source.read()
        except EngineError:
            raise
        except Exception as error:  # Pieces that are missing or do not fit fail in many ways.
            raise EngineError(
                f"{name} in {self._where} is damaged, or is not stored as config.json says "
                f"({error}). Download the model again."
            ) from error
        if (found := source.shape or tuple(getattr(values, "shape", ()))) != shape:
            raise EngineError(
                f"{name} in {self._where} has shape {list(found)}, but config.json implies "
                f"{list(shape)}. {_FIX}"
            )
        return values


def index_dtype(bound: int) -> torch.dtype:
    return torch.int32 if bound <= 1 << 31 else torch.int64


@contextmanager
def stored_tensors(tensors: NamedTensors, names: Set[str]) -> Iterator[Reader]:
    """Open every weight file. `names` are those that the model has a place for, on any worker."""
    checkpoint, where, sources = tensors.checkpoint, tensors.checkpoint.folder, tensors.sources()
    if tensors.tied:
        if tensors.head_differs:
            raise EngineError(
                f"The code for this architecture ties the head to the embedding, but in "
                f"{where} they differ. {_FIX}"
            )
        # It may be stored as the embedding, as the head or as both. Keep the first name.
        if head := sources.pop(tensors.tied[1], None):
            sources.setdefault(tensors.tied[0], head)
    yield Reader(sources, where)

    for name in sorted(sources.keys() - names):
        if any(fnmatchcase(name, pattern) for pattern in tensors.ignored):
            continue
        if not (checkpoint.scheme and _is_quantizers_extra(name, sources[name])):
            raise EngineError(
                f"The weights in {where} hold {name}, for which the model that config.json "
                f"describes has no place. {_FIX}"
            )


def _is_quantizers_extra(name: str, source: Source) -> bool:
    """GPTQ's tools write a bias of zeros for layers that have none."""
    return name.endswith(_UNUSED) or (name.endswith(".bias") and not source.tensor().any())


class RandomReader:
    """A `ReadTensor` for benchmarks. Drawing billions is slow, so one block of noise is repeated,
    and every matrix is a view of that."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.storage = checkpoint.expected_storage
        random = torch.Generator().manual_seed(0)
        normal = torch.randn(_NOISE, generator=random)
        self._noise = {
            "floats": normal.mul(_SPREAD).bfloat16(),
            "FP8": normal.mul(_FP8_SPREAD).to(torch.float8_e4m3fn).view(torch.uint8),
            "FP4": torch.randint(256, (_NOISE,), dtype=torch.uint8, generator=random),
        }

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.ones(shape) if len(shape) == 1 else self._view("floats", shape)

    def matrix(self, format: BlockFormat | None, shape: tuple[int, int]) -> Piece:
        """All have about the same spread. That of evenly drawn FP4 values is 3."""
        if format is None:
            return self._view("floats", shape)
        outputs, inputs = shape
        grid = outputs, -(-inputs // format.block) if format.block > 1 else 1
        if format.name == "FP8":
            scales = torch.full(grid, _SPREAD / _FP8_SPREAD)
            return Minifloats("FP8", shape, self._view("FP8", shape), scales)
        values = self._view("FP4", (outputs, inputs // 2))
        if format.name == "MXFP4":
            return Minifloats("MXFP4", shape, values, torch.full(grid, 127 - 7, dtype=torch.uint8))
        ones = torch.full(grid, 0x38, dtype=torch.uint8)
        return Minifloats("NVFP4", shape, values, ones, torch.full((outputs,), _SPREAD / 3))

    def _view(self, of: str, shape: tuple[int, ...]) -> Tensor:
        size = torch.Size(shape).numel()
        if len(self._noise[of]) < size:
            self._noise[of] = self._noise[of][:_NOISE].repeat(-(-size // _NOISE))
        return self._noise[of][:size].view(shape)


@contextmanager
def random_tensors(checkpoint: Checkpoint) -> Iterator[RandomReader]:
    """FP8 and FP4 where the checkpoint's config.json says that it has them."""
    yield RandomReader(checkpoint)
