"""The fields and the reply's frame that embedding, classifying and scoring share."""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.api import PoolingParams, PoolingRequestOutput
from engine.server.protocol.base import Refused, fault
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_INPUTS
from engine.server.protocol.prompts import CachedRequest, Prompts, each_prompt

Count = Annotated[int, Field(ge=1, lt=2**31)]


class PoolingRequest(CachedRequest):
    refused = {
        "messages": Refused("send the text itself"),
        "rank_fields": Refused("send each document as one text"),
        # vLLM's.
        "activation": Refused("use `use_activation`", True),
        "embed_dtype": Refused("vectors are float32", "float32"),
        "endianness": Refused("base64 is little-endian", "little", "native"),
        "normalize": Refused("use `use_activation`", True),
        "truncation_side": Refused("a text loses its end", "right"),
    }
    user: str | None = None  # A label: it does not change the reply.
    prompt_name: str | None = None  # sentence-transformers'.

    # vLLM's.
    truncate_prompt_tokens: Count | Literal[-1] | None = None
    use_activation: bool = True

    def params(self, dimensions: int | None = None) -> PoolingParams:
        return PoolingParams(
            dimensions=dimensions,
            use_activation=self.use_activation,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            prompt_name=self.prompt_name,
            cache_salt=self.cache_salt,
        )


class InputsRequest(PoolingRequest):
    refused = {"instruction": Refused("put it in the text, or use `prompt_name`", "")}
    input: Prompts
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _bound_inputs(self) -> Self:
        if (count := len(each_prompt(self.input))) > MAX_INPUTS:
            message = f"it has {count:,} items and the limit is {MAX_INPUTS:,}. Split the request."
            raise fault("input", message)
        return self


def pooled(model: str, kind: str, outputs: Sequence[PoolingRequestOutput[Any]]) -> Json:
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    return {
        "id": f"{kind}-{secrets.token_hex(12)}",
        "model": model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def listed(items: list[Json]) -> Json:
    return {"object": "list", "created": int(time.time()), "data": items}
