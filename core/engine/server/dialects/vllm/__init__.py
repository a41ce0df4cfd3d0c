"""vLLM's routes beyond OpenAI's: classifying and ranking, and pausing or profiling the engine."""

import asyncio
from functools import partial

from engine.server.dialects.vllm import control
from engine.server.dialects.vllm.body import RerankRequest, ScoreRequest
from engine.server.dialects.vllm.pooling import classify, rerank, score
from engine.server.endpoint import Dialect, Endpoint
from engine.server.protocol.pooling import InputsRequest

_DOCUMENTS = {"documents": ["Hi", "Bye"]}
_pooling = partial(Endpoint, "POST", in_batch=True, tasks=("classify", "embed"))
_sleep = partial(Endpoint, needs_setting="enable_sleep_mode")
_profile = partial(Endpoint, needs_setting="profile_dir", query={"model": {"type": "string"}})

DIALECT = Dialect(
    [
        _pooling("/classify", classify, InputsRequest, {"input": "Hello"}, tasks=("classify",)),
        *(
            _pooling(path, rerank, RerankRequest, {"query": "Hello", **_DOCUMENTS})
            for path in ("/v1/rerank", "/v2/rerank", "/rerank")
        ),
        *(
            _pooling(path, score, ScoreRequest, {"queries": "Hello", **_DOCUMENTS})
            for path in ("/v1/score", "/score")
        ),
        _sleep("POST", "/sleep", control.sleep, query={"level": {"enum": [1, 2], "default": 1}}),
        _sleep("POST", "/wake_up", control.wake_up),
        _sleep("GET", "/is_sleeping", control.is_sleeping),
        _profile("POST", "/start_profile", control.start_profile),
        _profile("POST", "/stop_profile", control.stop_profile),
    ],
    state=lambda settings: asyncio.Lock(),  # Held while a command runs.
)
