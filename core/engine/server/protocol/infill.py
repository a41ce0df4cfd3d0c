"""The body of llama-server's /infill."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults, and the class variables are only read)

from typing import Annotated, Literal

from engine.server.protocol.base import Items, Object, Refused, at_most
from engine.server.protocol.limits import MAX_INPUTS
from engine.server.protocol.sampling import ChoicesRequest


class ExtraFile(Object):
    text: str
    filename: str = "untitled"


class InfillRequest(ChoicesRequest):
    refused = {
        "n_cmpl": Refused("use `n` and `suffix` on /v1/completions", 1),
        "n_probs": Refused("use `logprobs` and `suffix` on /v1/completions", 0),
    }
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[ExtraFile], at_most(MAX_INPUTS)] = []
    prompt: str = ""  # The rest of the prefix.
    n: Literal[1] = 1
    return_tokens: bool = False
