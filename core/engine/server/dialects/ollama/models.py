"""The served models, as Ollama describes them, loads them and unloads them."""

import asyncio
import hashlib
import math
import time
from pathlib import Path

from starlette.requests import Request

from engine.plugin import EngineError
from engine.server.dialects.ollama.body import OllamaRequest, OllamaShowRequest
from engine.server.durations import EXAMPLES, keep_alive_seconds
from engine.server.endpoint import Reply
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.models.served import ServedModel
from engine.server.protocol.json_text import Json

# Programs compare it with the release of Ollama that brought a feature.
_API_VERSION = "0.14.0"
_NEVER = "2999-01-01T00:00:00Z"


async def version(job: Job, request: Request) -> Reply:
    """The release of Ollama whose API this follows."""
    return {"version": _API_VERSION}


async def tags(job: Job, request: Request) -> Reply:
    """List the served models and their adapters, in Ollama's shape."""
    return {"models": [_card(*each) for each in await job.models.listed()]}


async def running(job: Job, request: Request) -> Reply:
    """List the models that are loaded and awake, in Ollama's shape."""
    cards = []
    for model in (each for each in job.models.served if each.is_ready):
        left, expires = job.models.seconds_left(model), _NEVER
        if left < math.inf:
            expires = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + left))
        more: Json = {"expires_at": expires, "context_length": model.max_model_len}
        if memory := model.memory_bytes:
            more |= {"size": memory, "size_vram": 0 if job.models.on_host else memory}
        cards += [_card(model, name) | more for name in model.names]
    return {"models": cards}


async def show(job: Job, request: OllamaShowRequest) -> Reply:
    """Describe a served model, in Ollama's shape."""
    model, details = job.served, _details(job.served)
    template, format = await asyncio.to_thread(model.template_and_format)
    family, info = details["family"], {"context_length": model.max_model_len}
    if width := model.checkpoint.hf_config.get("hidden_size"):
        info["embedding_length"] = width
    generates = model.task == "generate"
    capabilities = {
        "completion": generates,
        "tools": generates and bool(template),
        "thinking": generates and format.reasoning is not None,
        "vision": model.images,
        "embedding": model.task == "embed",
    }
    return {
        "modified_at": model.created_at,
        "template": template,
        "details": details,
        "model_info": {"general.architecture": family}
        | {f"{family}.{key}": value for key, value in info.items()},
        "capabilities": [name for name, has in capabilities.items() if has],
    }


async def load(job: Job, request: OllamaRequest, has_input: bool) -> str:
    """Load the model, to stay for the request's `keep_alive`. With no input and a `keep_alive` of
    0, unload it instead. Returns "load" or "unload"."""
    seconds = None
    if request.keep_alive is not None and not job.models.sole:
        try:
            seconds = keep_alive_seconds(request.keep_alive)
        except ValueError:
            raise ApiError(f"keep_alive: give {EXAMPLES}.", "keep_alive") from None
    if loads := has_input or seconds != 0:
        await job.load(any_task=not has_input)
    if seconds is not None:
        job.models.keep(job.served, seconds)
    return "load" if loads else "unload"


def _card(model: ServedModel, name: str) -> Json:
    """Every name has a tag here."""
    tagged = name if ":" in name else f"{name}:latest"
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": model.created_at,
        "size": sum(file.stat().st_size for file in _weight_files(model)),
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": _details(model),
    }


def _details(model: ServedModel) -> Json:
    """Clients in typed languages need every key. What is not known is empty, as with Ollama."""
    family = str(model.checkpoint.hf_config.get("model_type", "unknown"))
    return {
        "parent_model": "",
        "format": "gguf"
        if any(file.suffix == ".gguf" for file in _weight_files(model))
        else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": model.config.quantization or "",
    }


def _weight_files(model: ServedModel) -> list[Path]:
    try:
        return [file for file in model.checkpoint.weight_files() if file.exists()]
    except EngineError:  # Its index has been damaged, which must not spoil the others' listing.
        return []
