"""The bodies of /v1/embeddings, /classify, /v1/rerank and /v1/score."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults, and the class variables are only read)

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from engine.server.protocol.base import Items, Object, Refused, at_most, fault, missing
from engine.server.protocol.limits import MAX_INPUTS, MAX_QUERY_CHARACTERS
from engine.server.protocol.prompts import CachedRequest, Prompts, each_prompt

Count = Annotated[int, Field(ge=1, lt=2**31)]
Texts = str | Annotated[Items[str], Field(min_length=1), at_most(MAX_INPUTS)]


class PoolingRequest(CachedRequest):
    refused = {
        "messages": Refused("send the text itself"),
        "rank_fields": Refused("send each document as one text"),
        # vLLM's.
        "activation": Refused("use `use_activation`", True),
        "embed_dtype": Refused("vectors are float32", "float32"),
        "endianness": Refused("base64 is little-endian", "little", "native"),
        "instruction": Refused("put it in the text, or use `prompt_name`", ""),
        "normalize": Refused("use `use_activation`", True),
        "truncation_side": Refused("a text loses its end", "right"),
    }
    user: str | None = None  # A label: it does not change the reply.
    prompt_name: str | None = None  # sentence-transformers'.

    # vLLM's.
    truncate_prompt_tokens: Count | Literal[-1] | None = None
    use_activation: bool = True


class ClassifyRequest(PoolingRequest):
    input: Prompts
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _bound_inputs(self) -> Self:
        if (count := len(each_prompt(self.input))) > MAX_INPUTS:
            message = f"it has {count:,} items and the limit is {MAX_INPUTS:,}. Split the request."
            raise fault("input", message)
        return self


class EmbeddingRequest(ClassifyRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class Document(Object):
    has_users_keys = True
    text: str


class PairsRequest(PoolingRequest):
    """A request that compares queries with documents."""

    # 0: no limit of its own.
    max_tokens_per_query: Annotated[int, Field(ge=0, lt=2**31)] = 0
    max_tokens_per_doc: Annotated[int, Field(ge=0, lt=2**31)] = 0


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
