"""Text and settings in, text and tokens out. It is private: users import from `engine`."""

from engine.frontend.async_llm import AsyncLLM, OutputStream
from engine.frontend.base_llm import Tokenizer
from engine.frontend.errors import EngineStoppedError, PromptTooLongError, RequestError
from engine.frontend.grammar.forms import Arguments, ComposedForm, LenientJson
from engine.frontend.llm import LLM
from engine.frontend.loaded_model import LoadedModel
from engine.frontend.outputs import (
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
)
from engine.frontend.params import (
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from engine.frontend.prompts import Prompt, TextPrompt, TokensPrompt
from engine.frontend.stats import EngineStats, Histogram, Latencies
from engine.frontend.tokenizer import ModelTokenizer

__all__ = [
    "LLM",
    "Arguments",
    "AsyncLLM",
    "ClassificationOutput",
    "CompletionOutput",
    "ComposedForm",
    "EmbeddingOutput",
    "EngineStats",
    "EngineStoppedError",
    "Histogram",
    "Latencies",
    "LenientJson",
    "LoadedModel",
    "Logprob",
    "ModelTokenizer",
    "OutputStream",
    "PoolingParams",
    "PoolingRequestOutput",
    "Prompt",
    "PromptTooLongError",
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
