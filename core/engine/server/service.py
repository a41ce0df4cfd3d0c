"""A loaded model as the API presents it, and the room in its queue."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from engine.api import AsyncLLM
from engine.grammar.reply_format import ReplyFormat
from engine.inputs.chat_template import ChatTemplate
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.outputs.formats.choose import Vocabulary, choose_format
from engine.plugin import EngineError
from engine.server.errors import ApiError
from engine.server.settings import ApiSettings

logger = logging.getLogger("engine.server")


def reply_format(
    template: ChatTemplate | None,
    checkpoint: Checkpoint,
    tokenizer: ModelTokenizer | None,
    settings: ApiSettings,
) -> ReplyFormat:
    vocabulary = Vocabulary.of(checkpoint, tokenizer) if tokenizer else Vocabulary()
    return choose_format(template, vocabulary, settings.tool_call_parser, settings.reasoning_parser)


class Service:
    def __init__(
        self, llm: AsyncLLM, name: str, settings: ApiSettings, max_queued: int | None = None
    ) -> None:
        self.llm = llm
        self.loaded = loaded = llm._model  # What `AsyncLLM` hides from its other users.
        self.own_names = own = tuple(dict.fromkeys(settings.served_model_name or [name]))
        if taken := set(own).intersection(loaded.adapters):
            raise EngineError(f"An adapter has the model's own name, {min(taken)!r}. Rename it.")
        self.name = own[0]
        self.names = [*own, *loaded.adapters]
        self._max_queued = max_queued
        self._room_taken = 0
        self.open_jobs: set[object] = set()
        self.template = loaded.chat_template.source if loaded.chat_template else ""
        self.format = reply_format(
            loaded.chat_template, loaded.checkpoint, loaded.tokenizer, settings
        )

    @property
    def tokenizer(self) -> ModelTokenizer:
        if self.loaded.tokenizer is None:
            raise ApiError(
                "This needs a tokenizer, and the server was started with --skip-tokenizer-init. "
                "Send token ids to /v1/completions."
            )
        return self.loaded.tokenizer

    @contextmanager
    def room_for(self, sequences: int) -> Iterator[None]:
        """Hold room in the queue from before prompts are tokenised, or refuse the request.

        One that asks for less than an equal share gets it, so a few large ones shut nobody out.
        """
        most = self._max_queued
        if most and sequences * len(self.open_jobs) >= most and self._queued() >= most:
            raise ApiError(
                f"The queue is full, at {self._max_queued:,} sequences. Try again shortly.",
                code="queue_full",
            )
        self._room_taken += sequences
        try:
            yield
        finally:
            self._room_taken -= sequences

    def _queued(self) -> int:
        # A prompt to continue gives its room up once the engine has it. One to pool keeps it.
        waiting = self.llm.stats().waiting if self.llm.task == "generate" else 0
        return waiting + self._room_taken
