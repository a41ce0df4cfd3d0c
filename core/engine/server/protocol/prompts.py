"""The fields that give prompts to continue or to pool."""

from typing import Annotated, Literal, cast

from pydantic import Field

from engine.server.protocol.base import Body, Items

Detail = Literal["auto", "low", "high", "original"]  # Of an image.
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
# One prompt, or a list of them.
Prompts = Annotated[
    str | Items[TokenId] | Items[str] | Items[Items[TokenId]], Field(union_mode="left_to_right")
]


class CachedRequest(Body):
    """A request that runs the model, and so may use the prefix cache."""

    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None


def each_prompt(prompts: Prompts) -> list[str | list[int]]:
    if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
        return [cast(str | list[int], prompts)]
    return cast(list[str | list[int]], prompts)
