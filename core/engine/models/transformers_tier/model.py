"""A transformers causal LM as a `ModelSpec`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, activations

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model, ModelSpec
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.checkpoint.tensors import TEXT_RENAMES
from engine.models.hf_config import HfConfig
from engine.models.layers.kv_scales import add_scales
from engine.models.layers.rope import ROPE_ROWS
from engine.models.transformers_tier.adoption import adopt, stored_pieces
from engine.models.transformers_tier.layers import Serving, forward
from engine.models.transformers_tier.longrope import switch_by_sequence
from engine.models.transformers_tier.refusal import RefusalError, summary
from engine.models.transformers_tier.survey import UnservableError, survey
from engine.models.transformers_tier.tiny import build_module, generating_class, read_config
from engine.models.transformers_tier.trace.capture import capture
from engine.models.transformers_tier.trace.graph import UntraceableError
from engine.models.transformers_tier.trace.lowering import lower
from engine.plugin import EngineError, Ops

_UNUSED = "other towers."
_TEXT_RENAMES = (
    (r"^(?!(model\.)?language_model\.|lm_head\.|model\.(layers|embed_tokens|norm)\.)", _UNUSED),
    *TEXT_RENAMES,
)
_LISTS = (list, set, dict)
_TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation, activations.GELUTanh)
# Buffers that older versions of transformers saved.
_OLD_BUFFERS = (
    "*inv_freq",
    "*.masked_bias",
    "*.attention.bias",
    "*.attn.bias",
    "*.causal_mask",
    "*.position_ids",
)


@dataclass(frozen=True, kw_only=True)
class TransformersSpec(ModelSpec):
    architecture: str
    values: Mapping[str, Any]
    """Those of config.json, or of the text model within it."""
    pieces: Mapping[str, list[Stored]]
    untraced: str | None = None
    """Why it is not to be traced."""

    def build(self, parts: Parts) -> Model:
        for name, share in (("tensor", parts.shard.tensor), ("pipeline", parts.shard.pipeline)):
            if share.size > 1:
                raise EngineError(
                    f"{self.architecture} runs on transformers' code, which engine cannot divide "
                    f"among workers. Leave out --{name}-parallel-size; --data-parallel-size works."
                )
        adopted, traced = _fork(parts), _fork(parts)
        with _refusals(self.architecture), torch.no_grad():
            module = _skeleton(self.values["model_type"], self.values)
            _compute_buffers(module)
            _spell_plainly(module)
            adopt(module, adopted, self.pieces)
            switch_by_sequence(module, adopted)
            calls = survey(module, self.vocab_size, parts.context)
        paths = {part: path for path, part in module.named_modules()}

        def caches(parts: Parts) -> list[LayerCache]:
            for part, call in calls:
                heads = call["kv_heads"]
                add_scales(parts, parts.kv_cache(**call), paths[part], range(heads), heads)
            return parts.caches[-len(calls) :]

        if not (why := self.untraced):
            try:
                program = lower(*capture(module, adopted), traced, caches(traced))
                vars(parts).update(vars(traced), tier="traced", names=adopted.names)
                return program
            except EngineError:
                raise
            except Exception as error:  # Model code may raise anything.
                known = isinstance(error, UntraceableError)
                why = str(error) if known else f"tracing it failed ({summary(error)})"
        vars(parts).update(vars(adopted), tier="python", untraced=why)
        return TransformersModel(module, caches(parts))


@dataclass(frozen=True, eq=False)
class TransformersModel:
    module: Any
    caches: list[LayerCache]
    """One for each attention call of a forward pass, in order."""

    def __call__(self, ops: Ops, **inputs: Tensor) -> Tensor:
        work = Serving(Rows(ops, inputs), self.caches)
        positions = inputs["positions"]
        short = inputs[ROPE_ROWS] != positions if ROPE_ROWS in inputs else None
        return forward(self.module, work, inputs["token_ids"], positions, short)


def read_spec(name: str, values: Mapping[str, Any]) -> TransformersSpec:
    with _refusals(name):
        text = _text_model(name, values)
        values = text or values
        module = _skeleton(name if text is None else text["model_type"], values)
        pieces, tied = stored_pieces(module), None
        paths = {part: f"{path}.weight" for path, part in module.named_modules()}
        table, head = paths[module.get_input_embeddings()], paths[module.get_output_embeddings()]
        for twin, original in module.all_tied_weights_keys.items():
            if {twin, original} == {table, head}:
                tied = pieces[table][0].name, pieces[head][0].name
                twin, original = head, table
            pieces[twin] = pieces[original]
        config = module.config.get_text_config()
        keys = ("hidden_size", "num_hidden_layers", "max_position_embeddings")
        sizes = HfConfig({key: getattr(config, key, None) for key in keys})
        unexpected = module._keys_to_ignore_on_load_unexpected or ()
        return TransformersSpec(
            vocab_size=module.get_output_embeddings().out_features,
            hidden_size=sizes.count("hidden_size"),
            num_layers=sizes.count("num_hidden_layers"),
            context=sizes.count("max_position_embeddings"),
            dtype=HfConfig(values).dtype(),
            tied=tied,
            ignored=(f"{_UNUSED}*", *_OLD_BUFFERS, *map(_glob, unexpected)),
            renames=_TEXT_RENAMES if text else _base_renames(module),
            architecture=name,
            values=values,
            pieces=pieces,
        )


def _text_model(name: str, values: Mapping[str, Any]) -> dict[str, Any] | None:
    """The config of the causal LM inside a model that also reads images or sound."""
    if not isinstance(text := values.get("text_config"), dict):
        return None
    if values.get("model_type") not in CONFIG_MAPPING:
        return None
    if name not in ((outer := generating_class(values)).__name__, values["model_type"]):
        return None
    config = read_config(CONFIG_MAPPING[values["model_type"]], values)
    if not outer.can_generate() or type(config.text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    tied = getattr(config, "tie_word_embeddings", None)
    inherited = {"tie_word_embeddings": tied, "dtype": HfConfig(values).dtype()}
    inherited["model_type"] = config.text_config.model_type
    return text | {key: value for key, value in inherited.items() if value is not None}


def _skeleton(name: str, values: Mapping[str, Any]) -> Any:
    """The module in float32, on the meta device."""
    kind = str(values.get("model_type"))
    if kind not in CONFIG_MAPPING:
        raise UnservableError(
            f"transformers has no model_type {kind!r}, and engine never runs a model's own code"
        )
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(CONFIG_MAPPING[kind], None)
    own = model_class is not None and model_class.config_class is CONFIG_MAPPING[kind]
    if not (own and name in (model_class.__name__, kind)):
        raise UnservableError(f"it is not transformers' causal LM for the model_type {kind!r}")
    with torch.device("meta"):
        return build_module(model_class, values)


def _spell_plainly(module: Any) -> None:
    """Changes that leave the results as they are."""
    for part in module.modules():
        if isinstance(part, _TANH_GELUS):
            vars(part)["forward"] = partial(torch.nn.functional.gelu, approximate="tanh")
        if getattr(part, "rope_type", None) == "dynamic":  # It changes only past the context.
            part.rope_type = "default"


def _fork(parts: Parts) -> Parts:
    """One to try a way of building on, whose lists are its own."""
    own = {name: copy(value) for name, value in vars(parts).items() if type(value) in _LISTS}
    return replace(parts, **own)


def _compute_buffers(module: Any) -> None:
    """Fill the buffers that no checkpoint holds, such as RoPE's frequencies."""
    for part in module.modules():
        for name, buffer in list(part.named_buffers(recurse=False)):
            if name in part._non_persistent_buffers_set:
                setattr(part, name, torch.zeros_like(buffer, device="cpu"))
    for parameter in module.parameters():
        parameter._is_hf_initialized = True
    module.initialize_weights()


def _base_renames(module: Any) -> tuple[tuple[str, str], ...]:
    """A model whose head is tied may have been saved without it, and so without the prefix."""
    inner = dict(module.base_model.named_children()).keys() - dict(module.named_children()).keys()
    return tuple((rf"^(?={name}\.)", f"{module.base_model_prefix}.") for name in sorted(inner))


def _glob(pattern: str) -> str:
    """The simple regular expressions with which models name the tensors that they ignore."""
    return "*" + re.sub(r"\.[*+]|\\d\+", "*", pattern.strip("^$")).replace("\\.", ".") + "*"


@contextmanager
def _refusals(name: str) -> Iterator[None]:
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # Model code may raise anything.
        known = isinstance(error, UnservableError)
        why = str(error) if known else f"transformers' code for it failed ({summary(error)})"
        raise RefusalError(name, why) from error
