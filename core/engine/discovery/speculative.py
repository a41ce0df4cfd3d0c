"""The keys of `--speculative-config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

from engine.discovery.settings import settings_of, suggestion
from engine.plugin import Config, EngineError, setting

_LOOKUP_SIZES = 3, 6


@dataclass(frozen=True)
class SpeculativeConfig:
    method: Literal["ngram", "mtp", "draft_model", "none"] | None = setting(
        None, help="How to guess."
    )
    model: str | None = setting(None, help="The draft model.")
    revision: str | None = setting(None, help="The draft model's branch, tag or commit.")
    num_speculative_tokens: int = setting(8, help="The most guesses in a step.", ge=1, le=127)
    prompt_lookup_min: int | None = setting(None, help="The shortest n-gram.", ge=1, le=64)
    prompt_lookup_max: int | None = setting(None, help="The longest n-gram.", ge=1, le=64)
    disable_by_batch_size: int | None = setting(None, help="No guesses in larger batches.", ge=1)

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        known, values = {each.name: each for each in settings_of(cls)}, {}
        for key, value in given.items():
            if key not in known:
                advice = suggestion(str(key), known) or f"The keys are {', '.join(known)}."
                raise _refusal(f"there is no key {key!r}. {advice}")
            try:
                values[key] = known[key].parse(value)
            except EngineError as error:
                raise _refusal(str(error).replace(f" ({known[key].flag})", "")) from None
        return cls(**values)

    @classmethod
    def requested(cls, config: Config) -> Self | None:
        """None if the flag is left out, or turns speculation off."""
        given = config.speculative_config
        parsed = None if given is None else cls.parse(given)
        return parsed if parsed and parsed.method != "none" else None

    def __post_init__(self) -> None:
        if self.method in ("none", "mtp") and self.model:
            raise _refusal(f"the method {self.method} does not go with the model {self.model!r}.")
        if self.method == "none":
            return
        if self.draft_model is None and not {"ngram", "mtp"} & {self.method, self.model}:
            raise _refusal('give "method": "ngram", "mtp" or "none", or a draft model as "model".')
        if self.method and (self.method == "draft_model") != bool(self.draft_model):
            raise _refusal(f"the method {self.method} does not go with the model {self.model!r}.")
        others = ("prompt_lookup_min", "prompt_lookup_max") if self.draft_model else ("revision",)
        if key := next((key for key in others if getattr(self, key)), None):
            raise _refusal(f"{key} does not apply to this method. Leave it out.")
        if self.lookup_sizes[0] > self.lookup_sizes[1]:
            raise _refusal("prompt_lookup_min is more than prompt_lookup_max. Lower it.")

    @property
    def draft_model(self) -> str | None:
        return None if self.model == "ngram" else self.model

    @property
    def lookup_sizes(self) -> tuple[int, int]:
        """The shortest n-gram and the longest."""
        longest = self.prompt_lookup_max or max(_LOOKUP_SIZES[1], self.prompt_lookup_min or 0)
        return self.prompt_lookup_min or min(_LOOKUP_SIZES[0], longest), longest


def _refusal(reason: str) -> EngineError:
    return EngineError(f"In speculative_config (--speculative-config), {reason}")
