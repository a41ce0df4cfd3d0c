"""The engine's settings. Flags, the config file and `LLM`'s arguments all come from here."""

from dataclasses import KW_ONLY, MISSING, dataclass, field
from typing import Any, Literal

from engine.plugin.family import ModelFamily

DType = Literal["float32", "bfloat16", "float16"]
Quantization = Literal["int8", "int4"]
WeightFormat = DType | Quantization | Literal["int5"]


def setting(
    default: Any = MISSING,
    *,
    help: str,
    affects_code: bool = True,
    gt: float | None = None,
    ge: float | None = None,
    lt: float | None = None,
    le: float | None = None,
) -> Any:
    """Declare a field of `Config` or of a platform's options, with the bounds of a number.

    A field is part of the compile cache's key, unless `affects_code` is false.
    """
    bounds = {"gt": gt, "ge": ge, "lt": lt, "le": le}
    given = {name: bound for name, bound in bounds.items() if bound is not None}
    return field(default=default, metadata={"help": help, "affects_code": affects_code, **given})


@dataclass(frozen=True)
class Config:
    """What the user asked for. None and "auto" leave the choice to the platform, then to core."""

    model: str = setting(help="A Hugging Face model name, a model's folder, or a GGUF file.")
    _: KW_ONLY
    revision: str | None = setting(None, help="The branch, tag or commit of a hub model.")
    platform: str | None = setting(
        None, help="The hardware to run on. Default: the best usable one (see `engine doctor`)."
    )
    runner: Literal["auto", "generate", "pooling"] = setting(
        "auto",
        help="Refuse a model that is not of this kind. pooling: one that embeds or classifies.",
        affects_code=False,
    )
    dtype: Literal["auto"] | DType = setting(
        "auto", help="The type of weights and KV cache. auto: the model's, if the device has it."
    )
    quantization: Quantization | None = setting(None, help="Quantise the weights while loading.")
    kv_cache_dtype: Literal["auto", "fp8"] = setting(
        "auto", help="The type of the KV cache. auto: the same as --dtype."
    )
    load_format: Literal["auto", "dummy"] = setting(
        "auto", help="dummy: random weights, for benchmarks. Only config.json is read."
    )
    max_model_len: int | None = setting(
        None,
        help="The most tokens in a prompt and its reply. Default: the model's context, up to "
        "1,048,576.",
        ge=2,
    )
    max_num_seqs: int | None = setting(None, help="The most requests that run at once.", ge=1)
    max_num_batched_tokens: int | None = setting(
        None, help="The most tokens in one step. Longer prompts are prefilled in chunks.", ge=1
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        help="The size of the KV cache. Default: what --max-num-seqs requests can use, within the "
        "memory that is free.",
        affects_code=False,
        ge=1,
    )
    gpu_memory_utilization: float = setting(
        0.9,
        help="The share of an accelerator's memory for weights, work and KV.",
        affects_code=False,
        gt=0,
        le=1,
    )
    block_size: int | None = setting(
        None, help="Tokens in a KV block. Default: the attention backend's choice.", ge=1
    )
    enable_prefix_caching: bool = setting(
        True, help="Reuse the KV of prompts that start alike.", affects_code=False
    )
    attention_backend: str | None = setting(
        None, help="Use this attention backend or fail (see `engine backends`)."
    )
    model_impl: Literal["auto", "native", "transformers"] = setting(
        "auto",
        help="Whose model code runs. auto: engine's own, or else transformers', traced if "
        "it can be. transformers: its code from Python, untraced.",
    )
    lora_modules: tuple[str, ...] = setting(
        (), help="A PEFT adapter to serve, as NAME=PATH. Requests choose one by their `model`."
    )
    allow_unverified_model: bool = setting(
        False, help="Run transformers' code even if it cannot be checked on a tiny model first."
    )
    speculative_config: dict[str, Any] | None = setting(
        None,
        help="How to guess tokens ahead (docs/tuning.md). By default: n-gram lookup, wherever "
        "it changes no token.",
    )
    mamba_cache_mode: Literal["none", "align", "all"] = setting(
        "align",
        help="Which recurrent states the prefix cache keeps: none; those where a step, a prompt or "
        "a reply ends; or those of all blocks too.",
    )
    swap_space: float = setting(
        0.0,
        help="GiB of host memory, for each worker, that keeps evicted KV blocks.",
        affects_code=False,
        ge=0,
    )
    disk_cache: bool | None = setting(
        None,
        help="Keep the prefix cache on disk too, under ENGINE_CACHE_DIR. Default: where restoring "
        "is faster than computing.",
        affects_code=False,
    )
    disk_cache_bytes: int = setting(
        16 << 30, help="The most that all models' prefixes take on disk.", affects_code=False, ge=1
    )
    disk_cache_hourly_bytes: int = setting(
        16 << 30, help="The most that is written there in any hour.", affects_code=False, ge=1
    )
    tensor_parallel_size: int = setting(1, help="Workers that share out each layer.", ge=1)
    enable_expert_parallel: bool = setting(
        False, help="Give each tensor-parallel worker whole experts, and not a slice of every one."
    )
    pipeline_parallel_size: int = setting(1, help="Workers that each hold a run of layers.", ge=1)
    decode_context_parallel_size: int = setting(
        1, help="Workers that share out each request's KV cache.", ge=1
    )
    data_parallel_size: int = setting(1, help="Copies of the model behind one endpoint.", ge=1)
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = setting(
        None, help="Where workers run: in this process, in processes of their own, or on Ray."
    )
    loop_mode: Literal["auto", "thread", "process"] = setting(
        "auto",
        help="Where the loop that schedules steps runs. auto: for `engine serve`, the platform's "
        "choice; otherwise a thread.",
        affects_code=False,
    )
    worker_timeout: float = setting(
        100.0,
        help="Seconds that a worker process may take over a step before it is replaced.",
        affects_code=False,
        gt=0,
    )
    compile: bool = setting(False, help="Compile the model, and keep the code in a cache.")
    compile_backend: Literal["auto", "inductor", "eager"] = setting(
        "auto", help="The compiler. auto: the platform's. eager: run its input, for debugging."
    )
    compile_sizes: tuple[int, ...] = setting(
        (), help="A number of tokens in a step that gets compiled code of its own.", ge=1
    )
    compile_ranges_endpoints: tuple[int, ...] = setting(
        (), help="A number of tokens at which one range of compiled code ends.", ge=1
    )
    graph_mode: Literal["auto", "none", "piecewise", "full", "full_and_piecewise"] = setting(
        "auto",
        help="What device graphs hold of a compiled step. auto: as much as attention allows.",
        affects_code=False,
    )
    enforce_eager: bool = setting(False, help="Run op by op, with no graph or replay. Slow.")
    profile_dir: str | None = setting(
        None,
        help="Where profiles go. With it, the server has /start_profile and /stop_profile.",
        affects_code=False,
    )
    seed: int | None = setting(
        None, help="Seeds the seeds given to requests that bring none.", affects_code=False
    )
    chat_template: str | None = setting(
        None, help="A Jinja file to use in place of the model's chat template.", affects_code=False
    )
    default_chat_template_kwargs: dict[str, Any] | None = setting(
        None,
        help='Variables for the chat template, such as {"enable_thinking": false}. A request\'s '
        "own win.",
        affects_code=False,
    )
    generation_config: str = setting(
        "auto",
        help="Where sampling defaults come from. auto: the model. vllm: nowhere. Or a folder with "
        "a generation_config.json.",
        affects_code=False,
    )
    override_generation_config: dict[str, Any] | None = setting(
        None,
        help='Sampling defaults over those, such as {"temperature": 0.6}. max_new_tokens limits '
        "every reply.",
        affects_code=False,
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (),
        help="A host from which image URLs may be fetched. Default: only data URLs work.",
        affects_code=False,
    )
    limit_mm_per_prompt: dict[str, Any] | None = setting(
        None,
        help='The most images in one prompt. Default: {"image": 8}. With 0, no image encoder is '
        "loaded.",
    )
    mmproj: str | None = setting(
        None,
        help="A GGUF model's image encoder: a file, or its name in the model's hub repository. "
        "Default: the one that lies beside the model.",
    )
    image_max_tokens: int | None = setting(
        None,
        help="The most tokens of one image, if the model's images differ in size. Larger ones are "
        "scaled down. Default: the model's, up to 4,096.",
        ge=1,
        le=16_384,
    )
    max_image_pixels: int = setting(
        64_000_000, help="The most pixels in one image.", affects_code=False, ge=1
    )
    skip_tokenizer_init: bool = setting(
        False, help="Load no tokenizer: token ids in and out.", affects_code=False
    )

    # An instance of the selected platform's `Platform.options`, if it declares any.
    platform_options: Any = None

    # Those that the installed plugins add.
    model_families: tuple[ModelFamily, ...] = ()

    @property
    def workers(self) -> int:
        """How many there are, over all copies of the model."""
        layer = self.tensor_parallel_size * self.decode_context_parallel_size
        return layer * self.pipeline_parallel_size * self.data_parallel_size
