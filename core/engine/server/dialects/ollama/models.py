"""The served models, as Ollama describes them."""

import hashlib
from pathlib import Path

from starlette.requests import Request

from engine.server.dialects.ollama.body import OllamaShowRequest
from engine.server.endpoint import Reply
from engine.server.job import Job
from engine.server.protocol.json_text import Json
from engine.server.service import Service

# Programs compare it with the release of Ollama that brought a feature.
_API_VERSION = "0.14.0"
_NEVER = "2999-01-01T00:00:00Z"


async def version(job: Job, request: Request) -> Reply:
    """The release of Ollama whose API this follows."""
    return {"version": _API_VERSION}


async def tags(job: Job, request: Request) -> Reply:
    """List the served model and its adapters, in Ollama's shape."""
    return {"models": [_card(job.service, name) for name in job.service.names]}


async def running(job: Job, request: Request) -> Reply:
    """List the models that are awake, in Ollama's shape."""
    service = job.service
    names = [] if await service.llm.is_sleeping() else service.names
    more = {"expires_at": _NEVER, "context_length": service.llm.max_model_len}
    return {"models": [_card(service, name) | more for name in names]}


async def show(job: Job, request: OllamaShowRequest) -> Reply:
    """Describe the served model, in Ollama's shape."""
    service, details = job.service, _details(job.service)
    family, info = details["family"], {"context_length": service.llm.max_model_len}
    if width := service.loaded.checkpoint.hf_config.get("hidden_size"):
        info["embedding_length"] = width
    generates = service.llm.task == "generate"
    capabilities = {
        "completion": generates,
        "tools": generates and bool(service.template),
        "thinking": generates and service.format.reasoning is not None,
        "vision": service.loaded.processor.images is not None,
        "embedding": service.llm.task == "embed",
    }
    return {
        "modified_at": service.created_at,
        "template": service.template,
        "details": details,
        "model_info": {"general.architecture": family}
        | {f"{family}.{key}": value for key, value in info.items()},
        "capabilities": [name for name, has in capabilities.items() if has],
    }


def _card(service: Service, name: str) -> Json:
    """Every name has a tag here."""
    tagged = name if ":" in name else f"{name}:latest"
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": service.created_at,
        "size": sum(file.stat().st_size for file in _weight_files(service)),
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": _details(service),
    }


def _details(service: Service) -> Json:
    """Clients in typed languages need every key. What is not known is empty, as with Ollama."""
    loaded = service.loaded
    family = str(loaded.checkpoint.hf_config.get("model_type", "unknown"))
    return {
        "parent_model": "",
        "format": "gguf"
        if any(file.suffix == ".gguf" for file in _weight_files(service))
        else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": loaded.config.quantization or "",
    }


def _weight_files(service: Service) -> list[Path]:
    return [file for file in service.loaded.checkpoint.weight_files() if file.exists()]
