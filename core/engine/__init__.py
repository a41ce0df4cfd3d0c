"""Serve language models on any hardware.

The names in `__all__` are the Python API. Plugins use `engine.plugin`; all else is private.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from engine.api import (
        LLM,
        AsyncLLM,
        ClassificationOutput,
        CompletionOutput,
        EmbeddingOutput,
        EngineStats,
        EngineStoppedError,
        Logprob,
        OutputStream,
        PoolingParams,
        PoolingRequestOutput,
        Prompt,
        RequestError,
        RequestMetrics,
        RequestOutput,
        RequestOutputKind,
        SamplingParams,
        ScoringOutput,
        StructuredOutputsParams,
        TextPrompt,
        Tokenizer,
        TokensPrompt,
    )
    from engine.plugin import EngineError

    __version__: str

__all__ = [
    "LLM",
    "AsyncLLM",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EngineError",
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
    "__version__",
]


def __getattr__(name: str) -> _typing.Any:
    # On demand, so that importing `engine.plugin` does not import the rest of core.
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version("engine")
    if name not in __all__:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    home = "engine.plugin" if name == "EngineError" else "engine.api"
    return getattr(_importlib.import_module(home), name)


def __dir__() -> list[str]:
    return __all__
