"""Whether a worker has a prefix cache on disk, and under which key."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.plugin import Config, Device, Placement
from engine.plugin.sizes import size
from engine.worker.kv.disk import DiskPages
from engine.worker.kv.disk_files import PageFiles
from engine.worker.kv.disk_key import factors_of, stamp_files
from engine.worker.peers import Rendezvous
from engine.worker.setup import Setup


class DiskSetup:
    def __init__(
        self,
        config: Config,
        checkpoints: Sequence[Checkpoint],
        placement: Placement,
        rendezvous: Rendezvous,
    ) -> None:
        self._config, self._checkpoints = config, checkpoints
        self._placement, self._rendezvous = placement, rendezvous
        self._wanted = config.disk_cache is not False and config.enable_prefix_caching
        self._stamp: str | None = None
        self.notes: dict[str, str] = {}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Read the weights within this, so that it knows which they are."""
        before = stamp_files(self._config, self._checkpoints) if self._wanted else None
        yield
        same = before and before == stamp_files(self._config, self._checkpoints)
        self._stamp = before if same else None

    def open(self, setup: Setup, device: Device) -> DiskPages | None:
        config, cache = self._config, setup.cache
        if not self._wanted or setup.models[0].spec.task != "generate":
            return None
        factors = factors_of(config, setup, device, self._placement, self._rendezvous)
        if reason := self._refusal(setup):
            self.notes["disk cache"] = f"off ({reason})"
            return None
        files = PageFiles(config, factors | {"files": str(self._stamp)}, cache.page_tokens)
        when = "" if config.disk_cache else ", where restoring is faster than computing"
        self.notes["disk cache"] = f"up to {size(config.disk_cache_bytes)} in {files.root}{when}"
        return DiskPages(cache, files)

    def _refusal(self, setup: Setup) -> str | None:
        config, cache = self._config, setup.cache
        for backend in (group.choice.backend for group in cache.groups):
            if "block_copies" not in backend.features:
                return f"the attention backend {backend.name} lacks block_copies"
        if config.mamba_cache_mode == "none" and any(kind.recurrent for kind in cache.tables):
            return "--mamba-cache-mode is none"
        if config.load_format == "dummy":
            return "the weights are random"
        return None if self._stamp else "the model's files changed while they were read"
