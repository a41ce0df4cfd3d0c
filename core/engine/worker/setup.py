"""All that is decided for a model on a device before any weight is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from engine.models.builder.parts import Parts
from engine.models.builder.shard import Shard
from engine.models.builder.spec import Model, ModelSpec
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.tensors import NamedTensors
from engine.models.decoder.vision import VisionModel
from engine.models.lora.attaching import Lora
from engine.models.lora.peft_files import find_adapters
from engine.models.registry import model_dtype, model_spec, untie_if_stored_apart
from engine.models.weights.estimate import estimate
from engine.models.weights.formats import Formats
from engine.plugin import (
    AttentionBackend,
    Config,
    Device,
    DType,
    EngineError,
    Limits,
    Ops,
)
from engine.worker.attention.choice import AttentionChoice, choose_attention
from engine.worker.kv.cache import KvCache
from engine.worker.prediction import choose_predictor

_MAX_TOKENS = 2048
_MAX_SEQS = 256
_MAX_CONTEXT = 1 << 20  # Tables of positions and of blocks grow with it, used or not.
_MIN_LOGIT_ROWS = 128  # Prompt logprobs are computed this many rows a step.


@dataclass(frozen=True)
class BuiltModel:
    """A model that lacks only its weights."""

    spec: ModelSpec
    tensors: NamedTensors
    parts: Parts
    model: Model
    lora: Lora | None = None

    @property
    def recordable(self) -> bool:
        """Whether it is written in ops alone."""
        return self.parts.tier != "python"

    @property
    def weights(self) -> list[Parts]:
        return [self.parts, self.lora.parts] if self.lora else [self.parts]


@dataclass(frozen=True)
class Setup:
    dtype: DType
    format: str
    """Of most weights."""
    ops: Ops
    models: Sequence[BuiltModel]
    """The model that is served, and then its draft model, if it has one."""
    cache: KvCache
    limits: Limits
    weight_bytes: int
    """An estimate."""
    tower: AttentionChoice | None
    """The image encoder's attention, if the model has one."""

    @property
    def predicts(self) -> bool:
        """Whether its draft model is the checkpoint's own predictor."""
        return self.models[-1].parts.lender is not None

    @property
    def weights(self) -> list[Parts]:
        return [parts for built in self.models for parts in built.weights]

    def loaded_bytes(self) -> int:
        packed = sum(matrix.value.nbytes for parts in self.weights for matrix in parts.matrices)
        return packed + _unpacked_bytes(self.models, self.ops)

    def offload_weights(self) -> Callable[[], None] | None:
        """Move them to the host, and return what brings them back. None: the device cannot, and
        this setup is of no more use."""
        constants = [constant for parts in self.weights for constant in parts.constants]
        offloaded = {}
        for matrix in (matrix for parts in self.weights for matrix in parts.matrices):
            if (restore := self.ops.offload(matrix.value)) is None:
                return None
            offloaded[matrix] = restore
            del matrix.value
        for constant in constants:
            constant.value = constant.value.cpu()

        def restore_all() -> None:
            for matrix in list(offloaded):  # If one fails, the next call goes on from there.
                matrix.value = offloaded[matrix]()
                del offloaded[matrix]
            for constant in constants:
                constant.value = constant.value.to(self.ops.device)

        return restore_all


def choose_dtype(config: Config, declared: str | None, device: Device) -> DType:
    if config.dtype == "auto":
        return next((dtype for dtype in device.dtypes if dtype == declared), device.dtypes[0])
    if config.dtype not in device.dtypes:
        flags = " or ".join(f"--dtype {dtype}" for dtype in device.dtypes)
        raise EngineError(f"This device cannot compute in {config.dtype}. Use {flags}.")
    return config.dtype


def build_setup(
    config: Config,
    checkpoints: Sequence[Checkpoint],
    device: Device,
    backends: Mapping[str, AttentionBackend],
    shard: Shard,
    choose_backend: Callable[..., AttentionChoice] = choose_attention,
    may_predict: bool = True,
) -> Setup:
    checkpoints = [untie_if_stored_apart(checkpoint) for checkpoint in checkpoints]
    spec = model_spec(checkpoints[0])
    dtype = choose_dtype(config, model_dtype(checkpoints[0]), device)
    ops = device.ops(dtype)
    if config.quantization and config.quantization not in ops.quantizations:
        fix = f"Use {' or '.join(ops.quantizations)}" if ops.quantizations else "Leave the flag out"
        raise EngineError(
            f"This device has no kernels for --quantization {config.quantization}. {fix}."
        )
    context = config.max_model_len or min(spec.context, _MAX_CONTEXT)
    if context > spec.context:
        raise EngineError(
            f"--max-model-len is {context:,}, but the model's context is {spec.context:,} tokens. "
            "Lower it, or leave it out."
        )
    tokens = config.max_num_batched_tokens or _MAX_TOKENS
    seqs = config.max_num_seqs or _MAX_SEQS
    limits = Limits(tokens, seqs, min(tokens, max(seqs, _MIN_LOGIT_ROWS)), context)

    limits = spec.constrain(limits)

    def build(checkpoint: Checkpoint, shard: Shard) -> list[BuiltModel]:
        """The model, and then its own predictor if that is to be used."""
        spec = model_spec(checkpoint)
        tensors = spec.tensors(checkpoint)
        scales = tensors.kv_scales() if config.kv_cache_dtype == "fp8" else {}
        parts = Parts(dtype, context, shard, ops.dtype == torch.float32, scales, tensors.shapes())
        each = [(spec, parts)]
        if may_predict and (predictor := choose_predictor(config, device, spec, tensors, parts)):
            each.append((predictor, own := parts.borrower(lender=parts)))
            parts.outputs, own.outputs = ("logits", "hidden"), ("logits", "last_hidden")
        models = []
        for spec, parts in each:
            models.append(BuiltModel(spec, tensors, parts, spec.build(parts)))
            _keep_stored_values(config, models[-1], device, ops)
        return models

    models = [built for each in checkpoints for built in build(each, shard)]
    whole = (
        models if shard == Shard() else [m for each in checkpoints for m in build(each, Shard())]
    )
    if config.enable_expert_parallel and all(m.role != "router" for m in whole[0].parts.matrices):
        raise EngineError(
            "--enable-expert-parallel is for a mixture of experts that runs on engine's own code, "
            "and this model is not one. Leave the flag out."
        )
    if adapters := find_adapters(config):
        lora = Lora(adapters, models[0].tensors, models[0].parts, whole[0].parts)
        models[0] = replace(models[0], lora=lora)
    choose = partial(choose_backend, backends, device=device, forced=config.attention_backend)
    cache = KvCache(config, device, [m.parts for m in models], [m.parts for m in whole], choose)
    estimates = [
        estimate(each.matrices, formats_of(config, m, ops), m.tensors, ops)
        for m in models
        for each in m.weights
    ]
    weight_bytes = _unpacked_bytes(models, ops) + sum(each.bytes for each in estimates)
    served, format = models[0], estimates[0].format
    tower = None
    if isinstance(served.model, VisionModel) and shard.first:
        tower = choose(served.model.tower_cache.spec, forced=None)
    return Setup(dtype, format, ops, models, cache, limits, weight_bytes, tower)


def _keep_stored_values(config: Config, built: BuiltModel, device: Device, ops: Ops) -> None:
    """Narrower activations would round a float32 head again, in every step."""
    as_stored = built.parts.wide_activations and config.dtype == "auto" and not config.quantization
    for matrix in built.parts.matrices:
        if as_stored and matrix.layer is None:
            matrix.wide |= built.tensors.left_in_float32(matrix.pieces[0].name)
        matrix.wide &= "float32" in device.dtypes


def _unpacked_bytes(models: Sequence[BuiltModel], ops: Ops) -> int:
    return ops.dtype.itemsize * sum(each.size for m in models for each in m.parts.constants)


def formats_of(config: Config, built: BuiltModel, ops: Ops) -> Formats:
    return Formats(built.spec.num_layers, built.parts.dtype, config.quantization, ops.int5_block)
