"""The bodies of /v1/embeddings, /classify and /v1/rerank."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults, and the class variables are only read)

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from engine.server.protocol.base import Items, Object, Refused, at_most, fault
from engine.server.protocol.limits import MAX_INPUTS, MAX_QUERY_CHARACTERS
from engine.server.protocol.prompts import CachedRequest, Prompts, each_prompt

Count = Annotated[int, Field(ge=1, lt=2**31)]


class PoolingRequest(CachedRequest):
    refused = {
        "messages": Refused("send the text itself"),
        "max_tokens_per_doc": Refused("use `truncate_prompt_tokens`"),
        "rank_fields": Refused("send each document as one text"),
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
    text: str


class RerankRequest(PoolingRequest):
    query: str
    documents: Annotated[Items[str | Document], Field(min_length=1), at_most(MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0: all of them.
    return_documents: bool = True

    @model_validator(mode="after")
    def _bound_query(self) -> Self:
        """A cross-encoder's query is copied and tokenised for each document."""
        if len(self.query) > (most := MAX_QUERY_CHARACTERS // len(self.documents)):
            message = f"with {len(self.documents):,} documents, its limit is {most:,} characters."
            raise fault("query", f"{message} Shorten it, or split the request.")
        return self
