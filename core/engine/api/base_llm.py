"""The part of the public API that `LLM` and `AsyncLLM` share."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from engine.api.loaded_model import LoadedModel
from engine.discovery import Plugins, build_config, load_plugins
from engine.inputs.messages import Message
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.decoder.pooling import PoolingSpec
from engine.plugin import Config, EngineError
from engine.runtime.loop_process import Sharing
from engine.runtime.stats import EngineStats


class BaseLLM:
    """Every member without an underscore is kept for ever. The rest of core may use `_model`."""

    def __init__(self, model: str | os.PathLike[str], **settings: object) -> None:
        """`settings` are the flags of `engine serve`, with underscores."""
        plugins = load_plugins()
        config = build_config(plugins, {"model": os.fspath(model), **settings})
        self._attach(LoadedModel(config, plugins))

    @classmethod
    def _from_config(
        cls,
        config: Config,
        plugins: Plugins | None = None,
        *,
        serving: bool = False,
        sharing: Sharing | None = None,
    ) -> Self:
        self = cls.__new__(cls)
        self._attach(LoadedModel(config, plugins, serving, sharing))
        return self

    def _attach(self, model: LoadedModel) -> None:
        self._model = model

    @property
    def task(self) -> str:
        """What the model is for: "generate", "embed" or "classify"."""
        return self._model.processor.spec.task

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a classifier's classes."""
        spec = self._model.processor.spec
        return spec.pooling.labels if isinstance(spec, PoolingSpec) else ()

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self._model.max_model_len

    @property
    def notes(self) -> dict[str, str]:
        """What was chosen at start-up, by topic. It is for people: topics and words may change."""
        return dict(self._model.notes)

    def get_tokenizer(self) -> "Tokenizer":
        if self._model.tokenizer is None:
            raise EngineError("No tokenizer was loaded. Leave out `skip_tokenizer_init`.")
        return Tokenizer(self._model.tokenizer)

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """A conversation as a prompt. The template alone supplies its control tokens."""
        return self._model.chat_prompts().prompt(
            messages,
            tools,
            chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )

    def stats(self) -> EngineStats:
        """The engine's counters and health, as they are now."""
        return self._model.client.stats()

    def close(self) -> None:
        """Free the device. Unfinished requests raise `EngineStoppedError`."""
        self._model.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Tokenizer:
    """The model's tokenizer, from `get_tokenizer`. Its members are named as in transformers."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer

    @property
    def eos_token_id(self) -> int | None:
        """None if the tokenizer names no EOS token."""
        return self._tokenizer.eos_id

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The text's tokens. If it begins with the BOS token, no second one is added."""
        return self._tokenizer.encode(text, add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], *, skip_special_tokens: bool = False) -> str:
        ids = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        return self._tokenizer.decode(ids, skip_special_tokens)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """The id of an entry of the vocabulary, such as "<|im_end|>", or a list for several.
        What is not an entry gives None."""
        find = self._tokenizer.token_id
        return find(tokens) if isinstance(tokens, str) else list(map(find, tokens))

    if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

        def __getattr__(self, name):
            raise AttributeError(
                f"engine's Tokenizer has no {name!r}. To apply the chat template, use `llm.chat` "
                "or `llm.chat_prompt`; for the rest, load transformers' PreTrainedTokenizerFast."
            )
