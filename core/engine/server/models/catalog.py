"""What a server with several models offers: those that it was given, or all that are downloaded.

Each one's config names its files by their paths, so that loading it can start no download.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engine.discovery.speculative import SpeculativeConfig
from engine.executor.checkpoints import find_checkpoints
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.downloaded import cached_models, servable
from engine.models.hub.finding import find_checkpoint
from engine.models.lora.peft_files import find_adapters
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError
from engine.server.models.served import ServedModel
from engine.server.settings import ModelSettings


def named_models(
    given: Sequence[tuple[Config, ModelSettings]], shared: Config
) -> list[ServedModel]:
    """Download what they lack. `shared` has the settings that were given for all of them."""
    models: list[ServedModel] = []
    for config, settings in given:
        try:
            checkpoint = find_checkpoint(config)
            local = on_disk(config, checkpoint, shared)
        except EngineError as error:
            raise EngineError(f"{config.model} cannot be served. {error}") from error
        models.append(ServedModel(config.model, local, checkpoint, settings))
    names = [name for model in models for name in model.names]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise EngineError(f"Two models or adapters are called {twice!r}. Rename or drop one.")
    return models


def on_disk(config: Config, checkpoint: Checkpoint, shared: Config) -> Config:
    """Download its draft model and adapters, and give them all by their paths. What was set for
    all models is fitted to this one."""
    spec = model_spec(checkpoint)
    length, speculation = config.max_model_len, config.speculative_config
    if length and length == shared.max_model_len:
        length = min(length, spec.context)
    if spec.task != "generate" and speculation == shared.speculative_config:
        speculation = None
    folder = str(checkpoint.folder.absolute())
    config = replace(config, model=folder, max_model_len=length, speculative_config=speculation)
    if speculation and SpeculativeConfig.parse(speculation).draft_model:
        speculation = speculation | {"model": str(find_checkpoints(config)[1].folder.absolute())}
    adapters = tuple(f"{each.name}={each.folder.absolute()}" for each in find_adapters(config))
    return replace(config, speculative_config=speculation, lora_modules=adapters)


class DownloadedModels:
    """Those in the hub's cache, which `engine pull` may add to at any time."""

    def __init__(self, config: Config, settings: ModelSettings) -> None:
        self._config = config
        self._settings = settings
        self._read: dict[tuple[str, Path, int], ServedModel | None] = {}

    def scan(self) -> list[ServedModel]:
        """Those that write text come first. One whose files are as before is the same object."""
        found = {}
        for name, path in cached_models().items():
            with suppress(OSError):
                key = name, path, (path if path.is_dir() else path.parent).stat().st_mtime_ns
                found[key] = self._read[key] if key in self._read else self._model(name, path)
        self._read = found
        return sorted(filter(None, found.values()), key=lambda model: model.task != "generate")

    def _model(self, name: str, path: Path) -> ServedModel | None:
        if (checkpoint := servable(name, path, self._config)) is None:
            return None
        config = on_disk(self._config, checkpoint, self._config)
        return ServedModel(name, config, checkpoint, self._settings)
