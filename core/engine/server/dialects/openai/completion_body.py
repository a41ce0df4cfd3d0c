"""The body of /v1/completions."""

from typing import Self

from pydantic import model_validator

from engine.server.protocol.base import Refused, fault
from engine.server.protocol.limits import MAX_CHOICES
from engine.server.protocol.prompts import Prompts, each_prompt
from engine.server.protocol.sampling import Alternatives, ChoicesRequest, TokenLimit


class CompletionRequest(ChoicesRequest):
    refused = {
        "best_of": Refused("ask for `n` choices with `logprobs`, and pick one", 1),
        "prompt_logprobs": Refused("use `echo` with `logprobs`"),
    }
    prompt: Prompts
    suffix: str = ""  # With one, the reply is the text between `prompt` and it.
    max_tokens: TokenLimit = 16
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Alternatives | None = None

    @model_validator(mode="after")
    def _bound_choices(self) -> Self:
        if (choices := len(each_prompt(self.prompt)) * self.n) > MAX_CHOICES:
            raise fault(
                "prompt",
                f"prompts times `n` is {choices:,} and the limit is {MAX_CHOICES:,}. "
                "Split the request.",
            )
        return self

    @model_validator(mode="after")
    def _check_suffix(self) -> Self:
        first, *others = each_prompt(self.prompt)
        if self.suffix and (others or not isinstance(first, str)):
            raise fault("suffix", "it goes with one `prompt`, which must be text.")
        if self.suffix and self.echo:
            raise fault("suffix", "it does not go with `echo`. Remove one of them.")
        return self
