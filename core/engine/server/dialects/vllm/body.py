"""The bodies of /v1/rerank and /v1/score."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from engine.api import PoolingParams
from engine.server.protocol.base import Items, Object, at_most, fault, missing
from engine.server.protocol.limits import MAX_INPUTS, MAX_QUERY_CHARACTERS
from engine.server.protocol.pooling import PoolingRequest

Texts = str | Annotated[Items[str], Field(min_length=1), at_most(MAX_INPUTS)]


class Document(Object):
    has_users_keys = True
    text: str


class PairsRequest(PoolingRequest):
    """A request that compares queries with documents."""

    # 0: no limit of its own.
    max_tokens_per_query: Annotated[int, Field(ge=0, lt=2**31)] = 0
    max_tokens_per_doc: Annotated[int, Field(ge=0, lt=2**31)] = 0
    instruction: str | None = None

    def params(self, dimensions: int | None = None) -> PoolingParams:
        return replace(super().params(dimensions), instruction=self.instruction)

    @property
    def most_tokens(self) -> tuple[int, int]:
        return self.max_tokens_per_query, self.max_tokens_per_doc


class RerankRequest(PairsRequest):
    query: str
    documents: Annotated[Items[str | Document], Field(min_length=1), at_most(MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0: all of them.
    return_documents: bool = True

    @model_validator(mode="after")
    def _bound_query(self) -> Self:
        _bound_query("query", self.query, len(self.documents))
        return self


class ScoreRequest(PairsRequest):
    """vLLM has had several names for each side."""

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def sides(self) -> list[tuple[str, list[str]]]:
        """The field that has the queries, and its texts. Then the same for the documents."""
        found = []
        for names in ("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2"):
            given = [name for name in names if getattr(self, name) is not None]
            if not given:
                raise missing(names[0])
            if len(given) > 1:
                raise fault(given[1], f"it means the same as `{given[0]}`. Give one of them.")
            texts = getattr(self, given[0])
            found.append((given[0], [texts] if isinstance(texts, str) else texts))
        return found

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        (field, queries), (_, documents) = self.sides()
        if len(queries) == 1:
            _bound_query(field, queries[0], len(documents))
        return self


def _bound_query(field: str, query: str, documents: int) -> None:
    """A cross-encoder's query is copied and tokenised for each document."""
    if len(query) > (most := MAX_QUERY_CHARACTERS // documents):
        message = f"with {documents:,} documents, its limit is {most:,} characters."
        raise fault(field, f"{message} Shorten it, or split the request.")
