"""The models that requests may name, and what is known of each while it is not loaded."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

from engine.grammar.reply_format import ReplyFormat
from engine.inputs.chat_template import load_chat_template
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.decoder.vision import VisionSpec
from engine.models.lora.peft_files import adapter_paths
from engine.models.registry import model_spec
from engine.plugin import Config
from engine.server.errors import ApiError
from engine.server.service import Service, reply_format
from engine.server.settings import ModelSettings

_NAMES_IN_ADVICE = 20


class ServedModel:
    def __init__(
        self, name: str, config: Config, checkpoint: Checkpoint, settings: ModelSettings
    ) -> None:
        """`name` is as the operator typed it, and `settings` may give it others."""
        self.config = config
        self.checkpoint = checkpoint
        self.settings = settings
        self.adapters = list(adapter_paths(config))
        self.names = [*dict.fromkeys(settings.served_model_name or [name]), *self.adapters]
        self.name = self.names[0]
        spec = model_spec(checkpoint)
        self.task: str = spec.task
        self.images = isinstance(spec, VisionSpec) and not config.skip_tokenizer_init
        self.max_model_len = config.max_model_len or spec.context  # The cache may yet cut it.
        self.created = int(time.time())
        self.created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.created))
        self.service: Service | None = None  # While it takes requests.
        self.memory_bytes = 0  # What it has of a budget, from before it loads until it has gone.
        self.waiting = 0  # Requests, for it to load.
        self.loads = 0

    def attach(self, service: Service) -> None:
        self.service, self.loads, self.task = service, self.loads + 1, service.llm.task
        self.max_model_len = service.llm.max_model_len
        self.images = service.loaded.processor.images is not None

    @property
    def is_ready(self) -> bool:
        return self.service is not None and not self.service.loaded.client.asleep

    def template_and_format(self) -> tuple[str, ReplyFormat]:
        """It may read the tokenizer, so call it off the event loop."""
        service = self.service
        return (service.template, service.format) if service else self._from_files

    @cached_property
    def _from_files(self) -> tuple[str, ReplyFormat]:
        checkpoint, config = self.checkpoint, self.config
        tokenizer = template = None
        if not config.skip_tokenizer_init:
            tokenizer = ModelTokenizer(checkpoint)
            template = load_chat_template(checkpoint, tokenizer.named_tokens, config.chat_template)
        format = reply_format(template, checkpoint, tokenizer, self.settings)
        return template.source if template else "", format


class Models(ABC):
    """Its methods are for the server's event loop."""

    served: Sequence[ServedModel]
    platform: str
    notes: dict[str, str]
    """What was chosen at start-up, by topic."""
    sole: ServedModel | None = None
    """The one that is always loaded, if the server has no other."""
    budget_bytes = 0
    on_host = True
    """Whether the budget is of the machine's own memory."""
    more_advice = ""
    """For a request whose model is not here."""

    @property
    def names(self) -> list[str]:
        return [name for model in self.served for name in model.names]

    @property
    def template(self) -> str:
        """Those of the models that are loaded."""
        return "\n".join(model.service.template for model in self.served if model.service)

    async def listed(self) -> list[tuple[ServedModel, str]]:
        """Every name that a request may give, with its model."""
        await self.refresh()
        return [(model, name) for model in self.served for name in model.names]

    async def find(self, name: str | None, tasks: Sequence[str]) -> tuple[ServedModel, str]:
        """A name is only ever looked up here: it is never a path, nor something to download.
        Without one, it is the only model for the first of `tasks` that any model has."""
        if self.sole and name is None:
            return self.sole, self.sole.name
        if not ((found := self._named(name)) and found[0].service):
            await self.refresh()
        if found := self._named(name):
            return found
        if name is not None:
            message = f"The model {name[:200]!r} is not served here. {self._choice_of(self.names)}"
            raise ApiError(message, "model", code="model_not_found")
        for task in tasks:
            if len(suited := [model for model in self.served if model.task == task]) == 1:
                return suited[0], suited[0].name
            if suited:
                advice = self._choice_of([model.name for model in suited])
                message = f"`model` is needed, since several could answer. {advice}"
                raise ApiError(message, "model", code="missing_required_parameter")
        message = f"No model here can {tasks[0]}. {self.more_advice}"
        raise ApiError(message.rstrip(), "model", code="model_not_found")

    def _named(self, name: str | None) -> tuple[ServedModel, str] | None:
        # Ollama's programs give every name a tag.
        spellings = () if name is None else (name, name.removesuffix(":latest"))
        return next(((m, x) for x in spellings for m in self.served if x in m.names), None)

    def _choice_of(self, names: list[str]) -> str:
        choice = " or ".join(map(repr, names))
        if len(names) > _NAMES_IN_ADVICE:
            choice = "one that /v1/models lists"
        return f"Use {choice}. {self.more_advice}".rstrip() if names else self.more_advice

    async def refresh(self) -> None:  # noqa: B027 - optional
        """Bring `served` up to date."""

    @abstractmethod
    async def acquire(self, model: ServedModel) -> Service:
        """Wait until it is loaded. It stays so until `release`."""

    def release(self, model: ServedModel) -> None:  # noqa: B027 - optional
        """Once for each `acquire` that has returned."""

    def keep(self, model: ServedModel, seconds: float) -> None:  # noqa: B027 - optional
        """Until it is next unloaded, that happens after it has been idle for so long."""

    def seconds_left(self, model: ServedModel) -> float:
        """Until a loaded model is unloaded, if no more requests come."""
        return math.inf

    @abstractmethod
    async def stop(self) -> None:
        """End every request with an error, and free the memory."""


class OneModel(Models):
    """A model that was loaded before the server started, and stays."""

    def __init__(self, service: Service) -> None:
        loaded, settings = service.loaded, ModelSettings(service.own_names)
        self.sole = ServedModel(service.name, loaded.config, loaded.checkpoint, settings)
        self.sole.attach(service)
        self.served = [self.sole]
        self.platform, self.notes = loaded.selection.platform.name, service.llm.notes
        self._service = service

    async def acquire(self, model: ServedModel) -> Service:
        return self._service

    async def stop(self) -> None:
        await asyncio.to_thread(self._service.llm.close)
