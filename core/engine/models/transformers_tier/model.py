"""A transformers causal LM as a `ModelSpec`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.spec import Model, ModelSpec
from engine.models.builder.state import LayerCache
from engine.models.checkpoint.stored import Stored
from engine.models.hf_config import HfConfig
from engine.models.layers.kv_scales import add_scales
from engine.models.layers.rope import ROPE_ROWS
from engine.models.transformers_tier.adoption import adopt, stored_pieces
from engine.models.transformers_tier.layers import Serving, forward
from engine.models.transformers_tier.longrope import switch_by_sequence
from engine.models.transformers_tier.refusal import RefusalError
from engine.models.transformers_tier.survey import UnservableError, survey
from engine.plugin import EngineError, Ops

_OUR_BUSINESS = (
    *("quantization_config", "dtype", "torch_dtype", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
)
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
    """Those of config.json."""
    pieces: Mapping[str, list[Stored]]

    def build(self, parts: Parts) -> Model:
        for name, share in (("tensor", parts.shard.tensor), ("pipeline", parts.shard.pipeline)):
            if share.size > 1:
                raise EngineError(
                    f"{self.architecture} runs on transformers' code, which engine cannot divide "
                    f"among workers. Leave out --{name}-parallel-size; --data-parallel-size works."
                )
        with _refusals(self.architecture), torch.no_grad():
            module = _skeleton(self.architecture, self.values)
            _compute_buffers(module)
            adopt(module, parts, self.pieces)
            switch_by_sequence(module, parts)
            calls = survey(module, self.vocab_size, parts.context)
        caches, paths = [], {part: path for path, part in module.named_modules()}
        for part, call in calls:
            caches.append(parts.kv_cache(**call))
            add_scales(parts, caches[-1], paths[part], range(call["kv_heads"]), call["kv_heads"])
        return TransformersModel(module, caches)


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
        module = _skeleton(name, values)
        pieces, tied = stored_pieces(module), None
        paths = {part: f"{path}.weight" for path, part in module.named_modules()}
        table, head = paths[module.get_input_embeddings()], paths[module.get_output_embeddings()]
        for copy, original in module.all_tied_weights_keys.items():
            if {copy, original} == {table, head}:
                tied = pieces[table][0].name, pieces[head][0].name
                copy, original = head, table
            pieces[copy] = pieces[original]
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
            ignored=(*_OLD_BUFFERS, *map(_glob, unexpected)),
            renames=_base_renames(module),
            recordable=False,
            architecture=name,
            values=values,
            pieces=pieces,
        )


def _skeleton(name: str, values: Mapping[str, Any]) -> Any:
    """The module in float32, on the meta device."""
    kind = str(values.get("model_type"))
    if kind not in CONFIG_MAPPING:
        raise UnservableError(
            f"transformers has no model_type {kind!r}, and engine never runs a model's own code"
        )
    kept = deepcopy({key: value for key, value in values.items() if key not in _OUR_BUSINESS})
    config_class = CONFIG_MAPPING[kind]
    config = config_class.from_dict(config_class._decode_special_floats(kept))
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None or name not in (model_class.__name__, kind):
        raise UnservableError(f"it is not transformers' causal LM for the model_type {kind!r}")
    with torch.device("meta"):
        return model_class._from_config(
            config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        ).eval()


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
        why = " ".join(str(error).split())[:300]
        if not isinstance(error, UnservableError):
            why = f"transformers' code for it failed ({type(error).__name__}: {why})"
        raise RefusalError(name, why) from error
