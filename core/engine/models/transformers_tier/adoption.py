"""Giving a module's weights over to `Parts`: matrices are packed, and the rest are constants."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.core_model_loading import revert_weight_conversion

from engine.models.builder.parts import Constant, Linear, Parts
from engine.models.checkpoint.reader import ReadTensor
from engine.models.checkpoint.stored import Stored, flatten, read_floats
from engine.models.transformers_tier.layers import (
    Link,
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
)
from engine.models.transformers_tier.survey import UnservableError, stand_in

_ROLES = {"down_proj": "down", "o_proj": "out"}
_EXPERTS = ("gate_up_proj", "down_proj")
_ROUTERS = {"gate", "router"}  # They are small, and rounding them changes which experts run.


def stored_pieces(module: Any) -> dict[str, list[Stored]]:
    """Where a checkpoint has each of the module's tensors.

    Numbered markers go through the renaming and splitting that transformers does when it saves.
    """
    tensors, markers, count = module.state_dict(), {}, 0
    for name, tensor in tensors.items():
        sizes = [1]
        if _is_stack(module.get_submodule(name.rpartition(".")[0])):
            sizes = [len(tensor), 2 if name.endswith("gate_up_proj") else 1, 1]
        markers[name] = torch.arange(count, count := count + torch.Size(sizes).numel()).view(sizes)
    owners = [name for name, marker in markers.items() for _ in range(marker.numel())]
    pieces: dict[str, list[Stored]] = {name: [] for name in tensors}
    saved = revert_weight_conversion(module, dict(markers))
    for name, marker in sorted(saved.items(), key=lambda item: int(item[1].min())):
        owner = owners[int(marker.min())]
        shape, whole = tuple(tensors[owner].shape), markers[owner]
        if marker.equal(whole) and whole.dim() == 1:
            piece = Stored(name, shape)
        elif marker.equal(whole):
            flat = shape[0] * shape[1], shape[2]
            piece = Stored(name, shape, view=flatten, viewed_shape=flat)
        elif marker.dim() == 2 and whole.dim() == 3 and marker.shape[1] == 1:
            piece = Stored(name, (shape[1] // whole.shape[1] * len(marker), shape[2]))
        else:
            raise UnservableError(f"its checkpoints store {owner} in a way that engine cannot read")
        pieces[owner].append(piece)
    return pieces


def adopt(module: Any, parts: Parts, pieces: Mapping[str, list[Stored]]) -> None:
    """List the weights in `parts`. Until they are loaded, the module holds stand-ins."""
    link, table, head = Link(), module.get_input_embeddings(), module.get_output_embeddings()
    if not (_is_linear(head) and issubclass(type(table), nn.Embedding)):
        raise UnservableError("it has no plain embedding and head")
    float32 = tuple(module._keep_in_fp32_modules_strict or ())  # Routers, mostly.
    for path, part in module.named_modules():
        part.engine_link = link
        number = re.search(r"\.(\d+)\.", path)
        parts.layer = int(number[1]) if number else None
        own = {name: pieces.get(f"{path}.{name}".lstrip("."), []) for name, _ in _tensors(part)}
        if part is table or part is head:
            _pack_vocabulary(part, parts, own, part is head)
        elif _is_linear(part) and not _ROUTERS & set(path.split(".")):
            role = path.rpartition(".")[2]
            part.packed = parts.linear(_ROLES.get(role, role), *own["weight"], bias="bias" in own)
            part.__class__, part.is_head = PackedLinear, False
        elif _is_stack(part) and _fits_segments(part):
            used = (getattr(module.config, "num_experts_per_tok", 0) or 1) / len(part.down_proj)
            part.packed = tuple(parts.matrix("experts", *own[name], used=used) for name in _EXPERTS)
            part.__class__ = _experts_class(part.__class__)

        for name, tensor in _tensors(part):
            size = 0
            if hasattr(part, "packed") and name in ("weight", "bias", *_EXPERTS):
                # Models ask such a tensor for its dtype and device.
                tensor, make = torch.empty(0), _giving(torch.empty(0))
            elif own[name]:
                parts.names.update(piece.name for piece in own[name])
                tensor, make = stand_in(tensor), partial(_read, own[name], tensor.shape)
                size = tensor.numel()
            else:
                make = _giving(tensor.clone())
            wide = name in part._buffers or f"{path}.{name}".endswith(float32)
            constant = Attribute(part, name, parts.layer, make, wide)
            constant.size, constant.pieces = size, own[name]
            parts.constants.append(constant)
            delattr(part, name)
            part.register_buffer(name, tensor)
    parts.layer = None


def _pack_vocabulary(part: Any, parts: Parts, own: Mapping[str, list[Stored]], head: bool) -> None:
    [stored] = own["weight"]
    matrix = parts.shared(stored.name, lambda: parts.matrix("embedding", stored, used=0))
    if head:
        matrix.role, matrix.used = "head", 1
        bias = parts.vector("head", *own["bias"]) if "bias" in own else None
        part.__class__, part.packed, part.is_head = PackedLinear, Linear(matrix, bias), True
    else:
        part.__class__, part.packed = _embedding_class(part.__class__), matrix


class Attribute(Constant):
    """A constant that lives in a module."""

    pieces: list[Stored]
    """None of them, if no checkpoint holds it."""

    def __init__(
        self,
        owner: nn.Module,
        name: str,
        layer: int | None,
        make: Callable[[ReadTensor], Tensor],
        wide: bool,
    ) -> None:
        super().__init__(name, layer, make, wide)
        self._owner = owner

    @property
    def value(self) -> Tensor:
        return self._owner.get_buffer(self.role)

    @value.setter
    def value(self, tensor: Tensor) -> None:
        setattr(self._owner, self.role, tensor)


def _tensors(part: nn.Module) -> list[tuple[str, Tensor]]:
    return [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]


def _is_linear(part: Any) -> bool:
    """Some subclasses only spell the product differently."""
    if type(part) is nn.Linear or not isinstance(part, nn.Linear):
        return type(part) is nn.Linear
    x, own = torch.rand(1, 2, 4), {"weight": torch.rand(3, 4), "bias": torch.rand(3)}
    own = {name: own[name] for name in own if getattr(part, name) is not None}
    with suppress(Exception):
        return torch.allclose(functional_call(part, own, x), nn.functional.linear(x, **own))
    return False


def _is_stack(part: Any) -> bool:
    """Whether it is a stack of gated MLPs, which a checkpoint may store one by one."""
    plain = getattr(part, "is_concatenated", False) and not part.is_transposed
    return plain and {name for name, _ in _tensors(part)} == set(_EXPERTS)


def _fits_segments(part: Any) -> bool:
    """Whether `Ops.segment_linear` can stand for the stack."""
    _, hidden, size = part.down_proj.shape
    return not (hidden % 32 or size % 16 or list(part.children())[1:] or part.has_post_expert_norm)


@cache
def _embedding_class(own: type) -> type:
    """A subclass's `forward` still runs, and reaches ours through `super`."""
    if own is nn.Embedding:
        return PackedEmbedding
    return type(own.__name__, (own, PackedEmbedding), {})


@cache
def _experts_class(own: type) -> type:
    """It keeps its own gate."""
    return type(own.__name__, (PackedExperts, own), {})


def _giving(tensor: Tensor) -> Callable[[ReadTensor], Tensor]:
    return lambda read: tensor


def _read(pieces: list[Stored], shape: torch.Size, read: ReadTensor) -> Tensor:
    return read_floats(pieces, read).reshape(shape)
