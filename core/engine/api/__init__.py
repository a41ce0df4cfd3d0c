"""Text and settings in, text and tokens out. It is private: users import from `engine`."""

from engine.api.async_llm import AsyncLLM, OutputStream
from engine.api.base_llm import Tokenizer
from engine.api.llm import LLM
from engine.api.loaded_model import LoadedModel
from engine.grammar.forms import Arguments, ComposedForm, LenientJson
from engine.inputs.errors import EngineStoppedError, PromptTooLongError, RequestError
from engine.inputs.params import (
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from engine.inputs.prompts import Prompt, TextPrompt, TokensPrompt
from engine.inputs.tokenizer import ModelTokenizer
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
    "Arguments",
    "AsyncLLM",
    "ClassificationOutput",
    "CompletionOutput",
    "ComposedForm",
    "EmbeddingOutput",
    "EngineStats",
    "EngineStoppedError",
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
