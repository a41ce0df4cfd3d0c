"""The served models, as each API describes them."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path

from engine.server.dialects.ollama.body import OllamaShowRequest
from engine.server.job import Job, Reply
from engine.server.protocol.base import Json
from engine.server.service import Service

# Programs compare it with the release of Ollama that brought a feature.
OLLAMA_API_VERSION = "0.14.0"
_NEVER = "2999-01-01T00:00:00Z"


def anthropic_card(service: Service, name: str) -> Json:
    return {
        "type": "model",
        "id": name,
        "display_name": name,
        "created_at": _started(service),
        "lifecycle": "active",
        "max_input_tokens": service.llm.max_model_len,
    }


def ollama_card(service: Service, name: str) -> Json:
    """For /api/tags. Every name has a tag there."""
    tagged = name if ":" in name else f"{name}:latest"
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": _started(service),
        "size": sum(file.stat().st_size for file in _weight_files(service)),
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": _details(service),
    }


def ollama_running(service: Service, name: str) -> Json:
    """For /api/ps."""
    return ollama_card(service, name) | {
        "expires_at": _NEVER,
        "context_length": service.llm.max_model_len,
    }


async def ollama_show(job: Job, request: OllamaShowRequest) -> Reply:
    """Describe the served model, in Ollama's shape."""
    job.choose_model(request.model or request.name)
    service, details = job.service, _details(job.service)
    family, info = details["family"], {"context_length": service.llm.max_model_len}
    if width := service.loaded.checkpoint.hf_config.get("hidden_size"):
        info["embedding_length"] = width
    generates = service.llm.task == "generate"
    capabilities = {
        "completion": generates,
        "tools": generates and bool(service.template),
        "thinking": generates and service.reasons,
        "vision": service.loaded.admission.images is not None,
        "embedding": service.llm.task == "embed",
    }
    return {
        "modified_at": _started(service),
        "template": service.template,
        "details": details,
        "model_info": {"general.architecture": family}
        | {f"{family}.{key}": value for key, value in info.items()},
        "capabilities": [name for name, has in capabilities.items() if has],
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


def _started(service: Service) -> str:
    return datetime.fromtimestamp(service.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
