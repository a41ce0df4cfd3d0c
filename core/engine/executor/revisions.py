"""Holding a server to the model that it started with, whatever happens to its names and files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.finding import hub_commit
from engine.models.lora.peft_files import CONFIG, WEIGHTS, Adapter, adapter_paths
from engine.plugin import Config, EngineError


def pinned(
    config: Config, checkpoints: Sequence[Checkpoint], adapters: Sequence[Adapter]
) -> Config:
    """The config, with every name on the hub tied to the commit that was found for it."""
    model, *drafts = (hub_commit(checkpoint.folder) for checkpoint in checkpoints)
    speculation, given, modules = config.speculative_config, adapter_paths(config), []
    if speculation and any(drafts):
        speculation = speculation | {"revision": drafts[0]}
    for adapter in adapters:
        path, commit = given[adapter.name], hub_commit(adapter.folder)
        if commit and not Path(path).expanduser().is_dir():
            path = f"{path.partition('@')[0]}@{commit}"
        modules.append(f"{adapter.name}={path}")
    revision = model or config.revision
    return replace(
        config, revision=revision, speculative_config=speculation, lora_modules=tuple(modules)
    )


class LocalFiles:
    """The files that a worker loads and that no commit names. They can only be watched."""

    def __init__(self, checkpoints: Sequence[Checkpoint], adapters: Sequence[Adapter]) -> None:
        paths = [adapter.folder / name for adapter in adapters for name in (CONFIG, WEIGHTS)]
        for checkpoint in checkpoints:
            paths += [checkpoint.folder / "config.json", *checkpoint.folder.glob("*/*.safetensors")]
            if checkpoint.config.load_format != "dummy":
                paths += [*checkpoint.weight_files(), *checkpoint.encoder_files()]
        self._paths = [path.absolute() for path in paths if not hub_commit(path)]
        self._stamps = self._read()
        self._dropped = False

    def before_call(self, method: str, arguments: tuple[object, ...]) -> None:
        """Workers that wake from a level 2 sleep load the files on purpose, as they are by then."""
        if method == "sleep":
            self._dropped = arguments == (2,)
        elif method == "wake" and self._dropped:
            self._stamps = self._read()

    def check(self) -> None:
        """A file that is gone is left to the worker that needs it."""
        for path, stamp in self._read().items():
            if stamp != self._stamps.get(path):
                raise EngineError(
                    f"{path} has changed since start-up, so new workers would serve another "
                    "model. Start the engine again."
                )

    def _read(self) -> dict[Path, tuple[int, int]]:
        stamps = {}
        for path in self._paths:
            with suppress(OSError):
                status = path.stat()
                stamps[path] = status.st_size, status.st_mtime_ns
        return stamps
