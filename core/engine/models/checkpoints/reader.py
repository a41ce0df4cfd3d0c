"""Where weights come from: a checkpoint's files, or random numbers."""

from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor

from engine.models.checkpoints.checkpoint import Checkpoint
from engine.models.checkpoints.source import Source, floats
from engine.plugin import Blocks, EngineError, Quantized

ReadTensor = Callable[[str, tuple[int, ...]], Tensor]
"""Returns the floating-point host tensor of this name, which must have this shape."""

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Activations are never rounded with a checkpoint's scales, and the KV cache only if it is fp8.
_UNUSED = (
    *("input_scale", "input_zero_point", "input_scale_ub", "activation_scale"),
    *("output_scale", "output_zero_point"),
    *(f".{of}_{what}" for of in ("q", "k", "v", "kv", "prob") for what in ("scale", "zero_point")),
    *(".k_proj.k_bias", ".v_proj.v_bias"),  # ModelOpt's, for an affine cache.
)
_FIX = "Check that config.json and the weights belong to the same model."


class Reader:
    """A `ReadTensor` that can also give integers as they are stored, and parts of tensors."""

    def __init__(self, sources: dict[str, Source], where: Path) -> None:
        self._sources = sources
        self._where = where

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return floats(self.as_stored(name, shape))

    def source(self, name: str) -> Source:
        if name not in self._sources:
            packed = name.removesuffix("weight") + "qweight" in self._sources
            fix = (
                "They are quantised: config.json needs its quantization_config." if packed else _FIX
            )
            raise EngineError(f"The weights in {self._where} lack {name}. {fix}")
        return self._sources[name]

    def as_stored(
        self, name: str, shape: tuple[int, ...], part: tuple[slice, ...] | None = None
    ) -> Tensor | Quantized:
        """`part` is for a source that has `read_part`."""
        source = self.source(name)
        try:
            values = source.read_part(part) if part and source.read_part else source.read()
        except EngineError:
            raise
        except Exception as error:  # Pieces that are missing or do not fit fail in many ways.
            raise EngineError(
                f"{name} in {self._where} is damaged, or is not stored as config.json says "
                f"({error}). Download the model again."
            ) from error
        found = source.shape or (values.values if isinstance(values, Quantized) else values).shape
        self._check_shape(name, tuple(found), shape)
        if isinstance(values, Tensor) and values.dtype not in _FLOATS:
            raise EngineError(
                f"{name} is stored as {values.dtype}, with no scale that config.json's "
                "quantization_config or a file such as hf_quant_config.json accounts for. Download "
                "the model again, with all of its files."
            )
        return values

    def blocks(self, name: str, shape: tuple[int, ...]) -> Blocks:
        read = self.source(name).read_blocks
        if read is None:
            raise EngineError(f"{name} in {self._where} is not a matrix. {_FIX}")
        self._check_shape(name, (blocks := read()).shape, shape)
        return blocks

    def _check_shape(self, name: str, found: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if found != shape:
            raise EngineError(
                f"{name} in {self._where} has shape {list(found)}, but config.json implies "
                f"{list(shape)}. {_FIX}"
            )


@contextmanager
def stored_tensors(checkpoint: Checkpoint, names: Set[str]) -> Iterator[Reader]:
    """Open every weight file. `names` are those that the model has a place for, on any worker."""
    spec, where = checkpoint.spec, checkpoint.folder
    with checkpoint.sources() as sources:
        if spec.tied:
            if checkpoint.head_differs:
                raise EngineError(
                    f"The code for this architecture ties the head to the embedding, but in "
                    f"{where} they differ. {_FIX}"
                )
            # It may be stored as the embedding, as the head or as both. Keep the first name.
            if head := sources.pop(spec.tied[1], None):
                sources.setdefault(spec.tied[0], head)
        yield Reader(sources, where)

        for name in sorted(sources.keys() - names):
            if any(fnmatchcase(name, pattern) for pattern in spec.ignored):
                continue
            if not (checkpoint.scheme and _is_quantizers_extra(name, sources[name])):
                raise EngineError(
                    f"The weights in {where} hold {name}, for which the model that config.json "
                    f"describes has no place. {_FIX}"
                )


def _is_quantizers_extra(name: str, source: Source) -> bool:
    """GPTQ's tools write a bias of zeros for layers that have none."""
    return name.endswith(_UNUSED) or (name.endswith(".bias") and not floats(source.read()).any())


@contextmanager
def random_tensors() -> Iterator[ReadTensor]:
    """Weights for benchmarks. One block of noise is repeated, since drawing billions is slow."""
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).mul(0.02).bfloat16()

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        size = torch.Size(shape).numel()
        return noise.repeat(-(-size // len(noise)))[:size].view(shape)

    yield read
