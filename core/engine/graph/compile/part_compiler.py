"""What a worker asks for under `--compile`: each model part, from the cache or newly built."""

import errno
import logging
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from engine.graph.compile.eager import Eager
from engine.graph.compile.graphs import CompiledGraphs
from engine.graph.compile.key import factors_of
from engine.graph.compile.model_part import ModelPart
from engine.graph.compile.program import CompiledModel, Program
from engine.graph.compile.store import CacheEntry, DamagedError, cache_folder, why_missed
from engine.plugin import Compiler, Config, Device, EngineError, GraphWrapper, Inductor, Limits

logger = logging.getLogger("engine")

_COUNTERS = ("graphs traced", "pieces compiled", "cache hits", "cache misses")
_DISK_FULL = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT)), "No usable temporary directory")


@dataclass(frozen=True)
class Compiled:
    model: Callable[..., Tensor]
    wrapper: GraphWrapper


class PartCompiler:
    """It keeps the code that it has loaded, so a worker that wakes from sleep compiles nothing."""

    def __init__(self, config: Config, device: Device, limits: Limits) -> None:
        for name in ("compile_sizes", "compile_ranges_endpoints"):
            if (size := max(getattr(config, name), default=1)) > limits.max_tokens:
                raise EngineError(
                    f"--{name.replace('_', '-')} has {size:,}, but a step has at most "
                    f"{limits.max_tokens:,} tokens. Lower it, or raise --max-num-batched-tokens."
                )
        self._config = config
        self._device = device
        self._compiler = _choose_compiler(config, device)
        self._models: dict[str, CompiledModel | None] = {}
        self._digests: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def compile(self, part: ModelPart) -> Compiled | None:
        """None, after a warning, if the disk has no room for the compiler's work."""
        # Waking may read the files again, and an adapter among them may have been replaced.
        if self._digests.get(part.name) != part.contents.digest:
            self._models[part.name] = self._obtain(part)
            self._digests[part.name] = part.contents.digest
        if (unbound := self._models[part.name]) is None:
            return None
        model = unbound.bind(part.contents.operands, part.ops.device)
        return Compiled(model, CompiledGraphs(self._config, self._device, part, model))

    def describe(self) -> str:
        parts = [
            f"{name}: {model.program.summary if model else 'not compiled: the disk is full'}"
            for name, model in self._models.items()
        ]
        counts = ", ".join(f"{name} {self._counts[name]}" for name in _COUNTERS)
        return "; ".join([self._compiler.name, *parts, counts])

    def _obtain(self, part: ModelPart) -> CompiledModel | None:
        factors = factors_of(self._config, part, self._compiler, self._device.describe())
        entry = CacheEntry.of(cache_folder(), factors)
        with suppress(DamagedError):
            return self._load(entry)
        with entry.lock():
            try:
                return self._load(entry)  # Another process may have built it by now.
            except DamagedError as error:
                if entry.exists():
                    logger.warning(
                        "Rebuilding the damaged cache entry %s: %s.", entry.folder, error
                    )
            self._counts["cache misses"] += 1
            reason = why_missed(entry.folder.parent, factors)
            logger.info("compile: the %s is not in the cache: %s", part.name, reason)
            if (built := self._build(part)) is None:
                return None
            model, dump = built
            try:
                entry.publish(factors, model.program.to_bytes(), dump)
            except OSError as error:
                logger.warning(
                    "The compiled code cannot be stored in %s (%s), so the next start will compile "
                    "again. Set ENGINE_CACHE_DIR to a writable folder with room.",
                    entry.folder.parent,
                    error.strerror,
                )
            return model

    def _load(self, entry: CacheEntry) -> CompiledModel:
        code = entry.read()
        try:
            model = CompiledModel(Program.from_bytes(code), self._compiler)
        except Exception as error:  # A plugin's loader may raise anything.
            raise DamagedError(f"its code does not load ({error})") from error
        self._counts["cache hits"] += 1
        return model

    def _build(self, part: ModelPart) -> tuple[CompiledModel, str] | None:
        try:
            from engine.graph.compile.building import build

            program, dump = build(self._config, part, self._compiler)
            model = CompiledModel(program, self._compiler)
        except EngineError:
            raise
        except Exception as error:
            why = f"{type(error).__name__}: {str(error).strip()}"
            if any(text in why for text in _DISK_FULL):
                logger.warning(
                    "The disk has no room for the compiler's work, so the %s runs uncompiled. Free "
                    "some space, or set TMPDIR to a folder on another disk.",
                    part.name,
                )
                return None
            raise EngineError(
                f"Compiling the {part.name} with {self._compiler.name} failed: {why[:2000]}\n"
                "Run without --compile, or see docs/tuning.md for what compiling needs."
            ) from error
        self._counts.update({"graphs traced": 1, "pieces compiled": len(program.code)})
        return model, dump


def _choose_compiler(config: Config, device: Device) -> Compiler:
    own = device.compiler()
    if config.compile_backend == "eager":
        return Eager(own)
    if config.compile_backend == "inductor" and not isinstance(own, Inductor):
        return Inductor(device.torch_device)
    return own
