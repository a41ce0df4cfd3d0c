"""Text and settings in, text and tokens out. It is private: users import from `engine`."""

from engine.api.async_llm import AsyncLLM, OutputStream
from engine.api.base_llm import Tokenizer
from engine.api.llm import LLM
from engine.inputs.errors import EngineStoppedError, RequestError
from engine.inputs.params import (
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from engine.inputs.prompts import Prompt, TextPrompt, TokensPrompt
from engine.outputs.results import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
)
from engine.runtime.stats import EngineStats

__all__ = [
    "LLM",
    "AsyncLLM",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EngineStats",
    "EngineStoppedError",
    "Logprob",
    "OutputStream",
    "PoolingParams",
    "PoolingRequestOutput",
    "Prompt",
    "RequestError",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "Tokenizer",
    "TokensPrompt",
]
