"""Models whose code is transformers'. Importing this package imports neither it nor torch."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from engine.models.decoder_families import architecture
from engine.models.hf_config import HfConfig
from engine.models.spec import ModelSpec
from engine.models.transformers_tier.verified import VERIFIED
from engine.plugin import EngineError


def transformers_spec(values: Mapping[str, Any], allow_unverified: bool = False) -> ModelSpec:
    """Read a config.json. Code that comes with a model is never run."""
    name = architecture(values)
    if name not in VERIFIED and not allow_unverified:
        raise EngineError(
            f"The model's architecture, {name!r}, is not supported: it has not passed engine's "
            "parity test. Use one that docs/models.md lists, such as LlamaForCausalLM, or try "
            "transformers' code for it with --allow-unverified-model."
        )
    if find_spec("transformers") is None:
        raise EngineError(
            f"{name} runs on transformers' model code, which is not installed. Run "
            "`pip install 'transformers>=5.27,<6'`, or install engine's `more-models` extra."
        )
    config = HfConfig(values)
    for key in filter(config.has, ("num_hidden_layers", "num_layers", "n_layer")):
        config.layer_count(key)  # transformers would set about building any number.
    from engine.models.transformers_tier.model import read_spec

    return read_spec(name, values)
