"""LoRA adapters as PEFT saves them. Imports no torch."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.models.hf_config import read_json
from engine.models.hub.downloading import download
from engine.models.hub.finding import hub_errors
from engine.plugin import Config, EngineError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE = "Merge it into the model with PEFT's merge_and_unload, and serve that."

# Each of these makes an adapter more than two matrices beside a frozen one.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication"),
    *("alora_invocation_tokens", "trainable_token_indices", "target_parameters", "arrow_config"),
    "kasa_config",
)
# Other initialisations, of which PEFT keeps adding more, take the adapter out of the base weights.
_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    settings: Mapping[str, Any]

    def scale(self, module: str, rank: int) -> float:
        """What the product of a module's two matrices is multiplied by."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(alphas, self.settings.get("lora_alpha", 8)))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def refuse(self, why: str) -> EngineError:
        return EngineError(f"The adapter {self.name!r} ({self.folder}) {why}")


def adapter_paths(config: Config) -> dict[str, str]:
    """By name, in order. A step calls the first 1, and the base model 0."""
    paths: dict[str, str] = {}
    for item in config.lora_modules:
        name, _, path = (part.strip() for part in item.partition("="))
        if not (name and path):
            raise EngineError(f"--lora-modules takes NAME=PATH, not {item!r}.")
        if name in paths:
            raise EngineError(f"--lora-modules has the name {name!r} twice. Rename one of them.")
        paths[name] = path
    return paths


def find_adapters(config: Config) -> list[Adapter]:
    return [_read(name, _folder(name, path)) for name, path in adapter_paths(config).items()]


def _folder(name: str, given: str) -> Path:
    path = Path(given).expanduser()
    if path.is_dir():
        return path
    repo, _, revision = given.partition("@")
    if given.startswith(("/", ".", "~")) or repo.count("/") != 1:
        raise EngineError(
            f"The adapter {name!r} is not at {given}. Give a folder, or a name on the hub."
        )
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    with hub_errors(f"The adapter {name!r}, {given},"):
        file = try_to_load_from_cache(repo, CONFIG, revision=revision or None)
        if not (isinstance(file, str) and Path(file).with_name(WEIGHTS).exists()):
            file = hf_hub_download(repo, CONFIG, revision=revision or None)
            with suppress(errors.RemoteEntryNotFoundError):  # Reading it will say what it needs.
                download(repo, [WEIGHTS], Path(file).parent.name)
    return Path(file).parent


def _read(name: str, folder: Path) -> Adapter:
    adapter = Adapter(name, folder, settings := read_json(folder / CONFIG))
    if not settings or not (folder / WEIGHTS).exists():
        raise adapter.refuse(f"needs {CONFIG} and {WEIGHTS}, which PEFT's save_pretrained writes.")
    if str(settings.get("peft_type")).upper() != "LORA":
        raise adapter.refuse(f"is of type {settings.get('peft_type')!r}, not LoRA. {MERGE}")
    unsupported = [key for key in _UNSUPPORTED if settings.get(key)]
    if settings.get("bias", "none") != "none":
        unsupported.append("bias")
    if str(settings.get("init_lora_weights")).lower() not in _KEEP_THE_BASE:
        unsupported.append("init_lora_weights")
    if unsupported:
        key = unsupported[0]
        raise adapter.refuse(f"has {key} = {settings[key]!r:.80}, which is not supported. {MERGE}")
    if not isinstance(flag := settings.get("use_rslora"), bool | None):
        raise adapter.refuse(f"has use_rslora = {flag!r:.80}. Make it true or false.")
    try:
        alphas = (settings.get("alpha_pattern") or {}).values()
        if not all(math.isfinite(float(alpha)) for alpha in (adapter.scale("", 1), *alphas)):
            raise ValueError("it must be finite")
    except (TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
        raise adapter.refuse(
            f"has a bad lora_alpha or alpha_pattern ({error}). Mend it."
        ) from error
    return adapter
