"""Models whose code is transformers'. Importing this package imports neither it nor torch."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from engine.models.builder.parts import Parts
from engine.models.builder.spec import ModelSpec
from engine.models.hf_config import HfConfig
from engine.models.transformers_tier.refusal import RefusalError
from engine.models.transformers_tier.verified import VERIFIED
from engine.plugin import EngineError

_INSTALL = "`pip install 'transformers>=5.27,<6'`"
_SURVEYED_CONTEXT = 1 << 20


def transformers_spec(
    name: str, values: Mapping[str, Any], allow_unverified: bool, ruled_out: bool
) -> ModelSpec:
    """Read a config.json. Code that comes with a model is never run. With `ruled_out`, the user
    asked for engine's own code, which there is none of."""
    unverified = name not in VERIFIED and not allow_unverified
    if not (unverified or ruled_out):
        return _read(name, values)
    refusal = f"The model's architecture, {name!r}, is not supported"
    others = "Use one that docs/models.md lists, such as LlamaForCausalLM"
    if find_spec("transformers") is None:
        raise EngineError(
            f"{refusal} by engine's own code. {others}, or see whether transformers' code can "
            f"serve it: run {_INSTALL}, and start again."
        )
    try:  # Flags are suggested only if they would work.
        spec = _read(name, values)
        spec.build(Parts("float32", min(spec.context, _SURVEYED_CONTEXT)))
    except EngineError as error:
        why = error.why if isinstance(error, RefusalError) else str(error).removesuffix(".")
        raise EngineError(f"{refusal}: {why}. {others}.") from error
    flags = ["--model-impl auto"] * ruled_out + ["--allow-unverified-model"] * unverified
    why = ": it has not passed engine's parity test" if unverified else " by engine's own code"
    raise EngineError(
        f"{refusal}{why}. {others}, or run transformers' code for it with {' and '.join(flags)}."
    )


def _read(name: str, values: Mapping[str, Any]) -> ModelSpec:
    if find_spec("transformers") is None:
        raise EngineError(
            f"{name} runs on transformers' model code, which is not installed. Run {_INSTALL}, or "
            "install engine's `more-models` extra."
        )
    config = HfConfig(values)
    for key in filter(config.has, ("num_hidden_layers", "num_layers", "n_layer")):
        config.layer_count(key)  # transformers would set about building any number.
    from engine.models.transformers_tier.model import read_spec

    return read_spec(name, values)
