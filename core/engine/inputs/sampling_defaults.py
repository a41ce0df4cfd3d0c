"""The sampling that a request gets where it asks for none."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.inputs.errors import RequestError
from engine.inputs.params import SamplingParams
from engine.plugin import Config, EngineError

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_LIMIT = "max_new_tokens"
_OVERRIDE = "--override-generation-config"


@dataclass(frozen=True)
class SamplingDefaults:
    """What --generation-config and --override-generation-config ask for."""

    from_model: bool
    """Whether the model's own file lies under `values`."""
    values: Mapping[str, Any]
    max_tokens: int | None
    """No reply is longer, whatever its request says."""

    @classmethod
    def read(cls, config: Config) -> "SamplingDefaults":
        """It needs no model, so a mistake is found before one loads."""
        source, override = config.generation_config, config.override_generation_config or {}
        layers = [(override, _OVERRIDE)]
        if source not in ("auto", "vllm"):
            path = Path(source).expanduser() / "generation_config.json"
            layers.insert(0, (_read_file(path), str(path)))
        for name in sorted(map(str, override.keys() - {*NEUTRAL, "do_sample", _LIMIT})):
            logging.getLogger("engine").warning(
                "%s in %s changes nothing. It sets %s, do_sample and %s.",
                *(ascii(name), _OVERRIDE, ", ".join(NEUTRAL), _LIMIT),
            )
        values, limit = dict[str, Any](), None
        for layer, where in layers:
            values |= _sampling(layer, where)
            if (given := layer.get(_LIMIT)) is not None:
                if type(given) is not int or given < 1:
                    raise EngineError(f"In {where}, `{_LIMIT}` must be a whole number above 0.")
                limit = given
        return cls(source == "auto", values, limit)

    def over(self, generation: Mapping[str, Any]) -> dict[str, Any]:
        """Every default, given the model's generation_config.json."""
        own = _sampling(generation if self.from_model else {}, "the model's generation_config.json")
        return NEUTRAL | own | dict(self.values)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise EngineError(
            f"Cannot read {path}: {error.strerror}. --generation-config takes auto, vllm, or a "
            "folder that has this file."
        ) from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise EngineError(f"{path} does not hold a JSON object. Mend it.")
    return content


def _sampling(generation: Mapping[str, Any], where: str) -> dict[str, Any]:
    given = {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        given["temperature"] = 0.0
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise EngineError(f"In {where}, {error} Mend it.") from error
    return given
