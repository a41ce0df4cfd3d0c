"""Weights in safetensors files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from engine.models.formats.quantization_config import Scheme
from engine.models.formats.quantized_tensors import decoded
from engine.models.formats.source import Source, damaged
from engine.plugin import EngineError


@contextmanager
def open_sources(
    paths: Sequence[Path], rename: Callable[[str], str] = str, scheme: Scheme | None = None
) -> Iterator[dict[str, Source]]:
    """Tensors are read, not mapped, so only the one in hand is resident."""
    with ExitStack() as stack:
        sources: dict[str, Source] = {}
        for path in paths:
            if not path.exists():
                raise EngineError(
                    f"{path} is missing. Download the model again; engine reads only safetensors "
                    "weights, which transformers' save_pretrained writes, and GGUF files."
                )
            try:
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            except (SafetensorError, OSError) as error:
                raise damaged(path, error) from error
            for stored in file.keys():  # noqa: SIM118
                if (name := rename(stored)) in sources:
                    raise EngineError(
                        f"The weights in {path.parent} hold {name} twice. Download the model again."
                    )
                part = file.get_slice(stored)
                read, shape = partial(file.get_tensor, stored), tuple(part.get_shape())
                sources[name] = Source(read, None, shape, part.__getitem__, part.get_dtype())
        yield decoded(sources, scheme) if scheme else sources
