"""Models whose code is transformers'. Importing this package imports neither it nor torch."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from engine.models.builder.parts import Parts
from engine.models.builder.spec import ModelSpec
from engine.models.hf_config import HfConfig
from engine.models.transformers_tier.refusal import RefusalError
from engine.plugin import EngineError

_INSTALL = "`pip install 'transformers>=5.27,<6'`"
_SURVEYED_CONTEXT = 1 << 20
_OTHERS = "Use one that docs/models.md lists, such as LlamaForCausalLM"


def transformers_spec(
    name: str, values: Mapping[str, Any], allow_unverified: bool, model_impl: str
) -> ModelSpec:
    """Read a config.json, and check a tiny model like it against transformers. Code that comes
    with a model is never run."""
    refusal = f"The model's architecture, {name!r}, is not supported"
    if find_spec("transformers") is None:
        raise EngineError(
            f"{refusal} by engine's own code, and transformers, whose code may serve it, is not "
            f"installed. Run {_INSTALL}, or install engine's `more-models` extra."
        )
    config = HfConfig(values)
    for key in filter(config.has, ("num_hidden_layers", "num_layers", "n_layer")):
        config.layer_count(key)  # transformers would set about building any number.
    from engine.models.transformers_tier.check import check
    from engine.models.transformers_tier.model import read_spec

    try:
        spec = read_spec(name, values)
        verdict = check(name, values, may_trace=model_impl != "transformers")
        flags = ["--model-impl auto"] * (model_impl == "native")
        flags += ["--allow-unverified-model"] * bool(verdict.unchecked and not allow_unverified)
        if not (flags or verdict.differs):
            return replace(spec, untraced=verdict.untraced)
        # A flag is suggested only if it would work, and this may find a better reason.
        replace(spec, untraced=refusal).build(
            Parts("float32", min(spec.context, _SURVEYED_CONTEXT))
        )
        if verdict.differs:
            raise RefusalError(name, verdict.differs)
    except RefusalError as error:
        raise EngineError(f"{refusal}: {error.why}. {_OTHERS}.") from error
    why = " by engine's own code"
    if "--allow-unverified-model" in flags:
        why = f": it could not be checked, since {verdict.unchecked}"
    raise EngineError(
        f"{refusal}{why}. {_OTHERS}, or run transformers' code for it with {' and '.join(flags)}."
    )
