"""From a checkpoint to the code that runs it: a family, a plugin's, or transformers'. No torch."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from engine.models.builder.spec import ModelSpec
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.decoder.decoder import DecoderSpec
from engine.models.families import DECODERS, bert
from engine.models.families.pooling import pooling_spec
from engine.models.families.vision import vision_spec
from engine.models.hf_config import HfConfig
from engine.models.transformers_tier import transformers_spec
from engine.plugin import Config, EngineError, ModelFamily

_specs: WeakKeyDictionary[Checkpoint, ModelSpec] = WeakKeyDictionary()


def model_spec(checkpoint: Checkpoint) -> ModelSpec:
    """The model that its config describes. It is read once for each `Checkpoint` object."""
    if checkpoint not in _specs:
        _specs[checkpoint] = _read_spec(checkpoint)
    return _specs[checkpoint]


def model_dtype(checkpoint: Checkpoint) -> str | None:
    """The one that it declares, or else that of most of the weights that are on disk."""
    return model_spec(checkpoint).dtype or checkpoint.stored_dtype()


def untie_if_stored_apart(checkpoint: Checkpoint) -> Checkpoint:
    """As in transformers, a stored head that differs from the embedding is not tied to it."""
    differs = model_spec(checkpoint).tensors(checkpoint).head_differs
    return replace(checkpoint, untied=True) if differs else checkpoint


def _read_spec(checkpoint: Checkpoint) -> ModelSpec:
    _ = checkpoint.scheme  # Weights that cannot be read are refused before they are fetched.
    values, config = checkpoint.hf_config, checkpoint.config
    name, added = architecture(values), config.model_families
    family = _added_family(values, added)
    if not family:  # The name of a plugin's says nothing of its task.
        inner = partial(_inner_decoder, config, name)
        if spec := vision_spec(checkpoint, name, inner) or pooling_spec(checkpoint, inner):
            return spec
    if config.model_impl != "transformers" and is_native(values, added):
        return decoder_spec(values, added)
    allowed = config.allow_unverified_model or (family is not None and family.like is None)
    return transformers_spec(name, values, allowed, config.model_impl)


def architecture(values: Mapping[str, Any]) -> str:
    """The one that a config.json names, or else the decoder of its model type."""
    named = values.get("architectures")
    if isinstance(named, list) and named:
        return str(named[0])
    kind = str(values.get("model_type"))
    stem = kind.removesuffix("_text").replace("_", "")
    usual = (f"{stem}forcausallm", f"{stem}lmheadmodel")
    return next((name for name in DECODERS if name.lower().replace("_", "") in usual), kind)


def _added_family(values: Mapping[str, Any], added: Iterable[ModelFamily]) -> ModelFamily | None:
    """The one of the plugins' families that a config.json belongs to."""
    return next((each for each in added if each.architecture == architecture(values)), None)


def is_native(values: Mapping[str, Any], added: Iterable[ModelFamily] = ()) -> bool:
    family = _added_family(values, added)
    return bool(family and family.like) or architecture(values) in DECODERS


def decoder_spec(values: Mapping[str, Any], added: Iterable[ModelFamily] = ()) -> DecoderSpec:
    """Read a config.json, refusing any value that changes the architecture in an unknown way."""
    if (family := _added_family(values, added)) and family.like:
        spec = DECODERS[family.like](HfConfig(_mapped(family, values)))
        return replace(spec, renames=(*family.tensors.items(), *spec.renames))
    if (name := architecture(values)) not in DECODERS:
        raise EngineError(
            f"The architecture in config.json, {name!r}, is not supported by engine's own model "
            f"code. Use --model-impl auto, or a model of one of these: {', '.join(DECODERS)}."
        )
    return DECODERS[name](HfConfig(values))


def _inner_decoder(config: Config, outer: str, values: Mapping[str, Any], name: str) -> DecoderSpec:
    """The decoder `name`, around which the architecture `outer` pools or reads images."""
    values = {**values, "architectures": [name]}
    if not is_native(values, config.model_families):
        raise EngineError(
            f"The model's architecture, {outer!r}, is not supported. To embed or classify, use an "
            f"encoder of type {', '.join(bert.MODEL_TYPES)}, or a native decoder of docs/models.md."
        )
    if config.model_impl == "transformers":
        raise EngineError(
            f"{outer!r} is not supported on transformers' code, since it needs engine's own code "
            f"for {name}. Leave out --model-impl transformers."
        )
    return decoder_spec(values, config.model_families)


def _mapped(family: ModelFamily, values: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return dict(family.config(deepcopy(dict(values)))) if family.config else values
    except EngineError:
        raise
    except Exception as error:
        raise EngineError(
            f"The plugin that adds {family.architecture} failed to read the model's config.json "
            f"({type(error).__name__}: {error}). Check the file, or tell the plugin's authors."
        ) from error
