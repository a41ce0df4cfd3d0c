"""What tells one model's answers from another's, wherever its files are and whatever its name."""

import hashlib
import os
from pathlib import Path

from engine.models.hub.finding import find_checkpoint
from engine.models.lora.peft_files import CONFIG, WEIGHTS, find_adapters
from engine.server.protocol.json_text import write_json
from engine.server.service import Service

# The settings that change an answer. The others change its speed, or whether there is room for it.
_SETTINGS = ("dtype", "quantization", "kv_cache_dtype", "load_format", "seed", "image_max_tokens")
_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *(
        "vocab.txt",
        "tiktoken.model",
        "tekken.json",
        "modules.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
    ),
    *("[0-9]*_*/config.json", "[0-9]*_Dense/model.safetensors"),
)
_SAMPLES = 1024
_SAMPLE_BYTES = 4096


def model_digest(service: Service) -> bytes:
    config = service.loaded.config
    checkpoint = find_checkpoint(config)
    files = [file for pattern in _FILES for file in sorted(checkpoint.folder.glob(pattern))]
    files += [file for file in checkpoint.weight_files() if file.exists()]  # Dummies have none.
    files += checkpoint.encoder_files()
    adapters = find_adapters(config)
    files += [adapter.folder / name for adapter in adapters for name in (CONFIG, WEIGHTS)]
    facts = [
        [getattr(config, name) for name in _SETTINGS],
        [service.template, service.format.calls.name, service.format.reasoning is not None],
        [adapter.name for adapter in adapters],
        list(map(_sampled, files)),
    ]
    defaults = service.loaded.sampling_defaults
    sampling = [not defaults.from_model, defaults.values, defaults.max_tokens]
    if any(sampling) or config.default_chat_template_kwargs:
        facts.append([sampling, config.default_chat_template_kwargs])
    return hashlib.sha256(write_json(facts)).digest()


def _sampled(path: Path) -> str:
    """The digest of a small file. Of a large one, that of samples spread evenly through it: to
    read all of it would take minutes, and training changes a matrix from end to end."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(b"%d " % size)
        for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
