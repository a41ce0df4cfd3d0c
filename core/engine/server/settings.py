"""The settings that `engine serve` and `engine run-batch` add to the engine's."""

from dataclasses import dataclass
from typing import Literal

from engine.plugin import EngineError, setting
from engine.server.durations import EXAMPLES, keep_alive_seconds

# The first line of each is ours. The rest are vLLM's, so that its scripts start.
# fmt: off
ToolCallParser = Literal[
    "auto", "hermes", "llama3_json", "mistral", "generic", "granite", "kimi_k2", "lfm2", "pythonic",
    "apertus", "cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v31", "deepseek_v32",
    "deepseek_v4", "ernie45", "functiongemma", "gemma4", "gigachat3", "glm45", "glm47",
    "granite-20b-fc", "granite4", "hunyuan_a13b", "hy_v3", "inkling", "internlm", "jamba",
    "kimi_k3", "llama4_json", "llama4_pythonic", "longcat", "mimo", "minicpm5",
    "minimax_m2", "minimax_m3", "olmo3", "openai", "phi4_mini_json", "poolside_v1", "qwen3_coder",
    "qwen3_xml", "seed_oss", "solar_open2", "step3", "step3p5", "xlam",
]
ReasoningParser = Literal[
    "auto", "think", "deepseek_r1", "qwen3", "none",
    "cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v4", "ernie45", "gemma4",
    "glm45", "glm47", "granite", "holo2", "hunyuan_a13b", "hy_v3", "inkling", "kimi_k2", "kimi_k3",
    "mimo", "minimax_m2", "minimax_m2_append_think", "minimax_m3", "mistral", "nemotron_v3",
    "olmo3", "openai_gptoss", "poolside_v1", "seed_oss", "solar_open2", "step3", "step3p5",
]
# fmt: on


@dataclass(frozen=True)
class ApiSettings:
    """How requests are understood, whether they come over HTTP or from a batch file."""

    served_model_name: tuple[str, ...] | None = setting(
        None,
        help="A name that requests may give as `model`. Replies have the first. Default: MODEL as "
        "typed.",
    )
    tool_call_parser: ToolCallParser = setting(
        "auto",
        help="The format of tool calls. auto: the chat template's, or generic if it has no tools. "
        "hermes, llama3_json, mistral and generic overrule the template; other names do not.",
    )
    reasoning_parser: ReasoningParser = setting(
        "auto",
        help="auto: split reasoning from the answer if the template marks it. none: never. Any "
        "other name: as auto, or at <think> if the template has no markers.",
    )

    def __post_init__(self) -> None:
        if isinstance(self.served_model_name, str):
            object.__setattr__(self, "served_model_name", (self.served_model_name,))


@dataclass(frozen=True)
class ModelSettings(ApiSettings):
    """Those in which a server's models may differ."""

    keep_alive: str | None = setting(
        None,
        help=f"How long an idle model stays loaded: {EXAMPLES}. Default: 5m, but for ever if one "
        "MODEL is given.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            _ = self.keep_alive_seconds
        except ValueError:
            message = f"keep_alive (--keep-alive) is {self.keep_alive!r:.80}, but must be"
            raise EngineError(f"{message} {EXAMPLES}.") from None

    @property
    def keep_alive_seconds(self) -> float:
        return keep_alive_seconds(self.keep_alive or "5m")


@dataclass(frozen=True)
class ServerSettings(ModelSettings):
    host: str = setting("127.0.0.1", help="The address to listen on. 0.0.0.0: every network.")
    port: int = setting(8000, help="The port to listen on. 0: any free one.", ge=0, le=65535)
    api_key: tuple[str, ...] | None = setting(
        None,
        help="Require one of these keys on every route but /health. Keys share no cached prefix. "
        "Default: $ENGINE_API_KEY.",
    )
    generate_api_key: bool = setting(False, help="If no key is given, make one and print it.")
    allowed_hosts: tuple[str, ...] = setting(
        (),
        help="A name besides localhost that the Host and Origin headers may have, such as a "
        "proxy's, or * for any. With none, they are checked only if --host is a loopback address.",
    )
    allowed_origins: tuple[str, ...] = setting(
        (),
        help="An origin besides this machine's whose web pages may call the server (CORS), such as "
        "https://chat.example.com, or * for any.",
    )
    max_queued_requests: int = setting(
        4096,
        help="How many sequences may wait to run. Past that, a request gets 429 unless it asks for "
        "less than an equal share.",
        ge=1,
    )
    memory_budget_bytes: int | None = setting(
        None,
        help="The memory for models that load on demand, with their KV caches. Default: 80% of "
        "what is free, or on an accelerator --gpu-memory-utilization of it.",
        ge=1,
    )
    load_timeout: float = setting(
        900.0, help="Seconds that a model may take to load on demand.", gt=0, le=1e6
    )
    max_body_bytes: int = setting(8 << 20, help="The largest request body.", ge=1)
    response_store_bytes: int = setting(
        256 << 20, help="Memory for the responses that /v1/responses stores. 0: store none.", ge=0
    )
    client_timeout: float = setting(
        60.0, help="Seconds that a client may take to upload, or go without reading.", gt=0, le=1e6
    )
    stall_timeout: float = setting(
        120.0, help="Seconds that one step may take before /health fails.", gt=0
    )
    shutdown_timeout: float = setting(
        30.0, help="Seconds that running requests get to finish after SIGTERM.", ge=0, le=1e6
    )
    enable_sleep_mode: bool = setting(False, help="Offer /sleep, /wake_up and /is_sleeping.")
    enable_log_requests: bool = setting(True, help="Log one line a request, never its text.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.api_key, str):  # Or each of its characters would pass for a key.
            object.__setattr__(self, "api_key", (self.api_key,))
