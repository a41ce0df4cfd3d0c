"""A tiny random model like a given one, as transformers itself builds and runs it."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers

from engine.models.transformers_tier.shrinking import shrink
from engine.models.transformers_tier.survey import UnservableError

_OUR_BUSINESS = (
    *("quantization_config", "dtype", "torch_dtype", "return_dict", "model_type"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
)


def read_config(config_class: Any, values: Mapping[str, Any]) -> Any:
    kept = deepcopy({key: value for key, value in values.items() if key not in _OUR_BUSINESS})
    return config_class.from_dict(config_class._decode_special_floats(kept))


def build_module(model_class: Any, values: Mapping[str, Any]) -> Any:
    """In float32, with transformers' plainest code: its faster attentions leave out soft caps."""
    config = read_config(model_class.config_class, values)
    return model_class._from_config(
        config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    ).eval()


def generating_class(values: Mapping[str, Any]) -> Any:
    """The class that a config.json names, or else the one that writes text for its model type."""
    for name in values.get("architectures") or ():
        if hasattr(found := getattr(transformers, name, None), "config_class"):
            return found
    if (kind := str(values.get("model_type"))) in transformers.CONFIG_MAPPING:
        for mapping in (
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        ):
            if found := mapping.get(transformers.CONFIG_MAPPING[kind], None):
                return found
    raise UnservableError(f"transformers has no model that writes text for the type {kind!r}")


def tiny_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return shrink(values, read_config(generating_class(values).config_class, values).to_dict())


def save_tiny(values: Mapping[str, Any], folder: Path) -> Any:
    """Write a checkpoint for a config.json that `tiny_values` made, and return its module."""
    with torch.random.fork_rng(devices=()), torch.no_grad():
        torch.manual_seed(0)
        module = build_module(generating_class(values), values)
        for name, tensor in module.state_dict().items():
            _shake(name, tensor)
    with ExitStack() as after:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
            after.callback(transformers.logging.enable_progress_bar)
        module.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(values))  # In its maker's own spelling.
    return module


def _shake(name: str, tensor: torch.Tensor) -> None:
    """Make every weight matter: norms start at 1, biases at 0 and matrices too small to show."""
    if name.endswith("tid2eid"):  # Each token's experts, all different.
        tensor.copy_(torch.rand(len(tensor), 2 * tensor.shape[1]).argsort()[:, : tensor.shape[1]])
    elif not tensor.is_floating_point() or "inv_freq" in name:
        return
    elif name.endswith("A_log"):
        tensor.uniform_(-4, 0)  # Slow decay, so that a state lost long ago still shows.
    elif tensor.dim() < 2:
        tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("q_norm.weight"):  # Unscaled scores would magnify rounding errors.
            tensor *= 0.3
    else:
        tensor.normal_(std=max(tensor.shape[1:]) ** -0.5)
