"""The GPU backends: what each can serve, and why not. Their kernels load in `create`."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from engine.plugin import Attention, AttentionBackend, AttentionSpec
from engine_attention.requirements import (
    find_library,
    flashinfer_must_compile,
    gpu_of,
    unless_invariant,
    version_of,
    without_triton,
)

if TYPE_CHECKING:
    from engine.plugin import Device
    from engine_attention.hardware import Gpu


_PAGES = frozenset({"shared_pages", "block_copies"})
_MASKS = frozenset({"gqa", "window", "chunk", "soft_cap"})


class TritonBackend(AttentionBackend):
    name = "triton"
    batch_invariant = True
    features = (
        _PAGES | _MASKS | {"fp8_kv", "sinks", "lookahead", "partial", "sparse_groups"}
        | {"encoder", "indexer", "conv", "ssm", "delta"}
        | {"encoder_window", "distance_bias", "compression", "compressor"}
    )  # fmt: skip

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        if spec.head_size > 512 and not (spec.recurrent or spec.value_size):
            return f"it takes head sizes up to 512, not {spec.head_size}"
        if reason := without_triton():
            return reason
        gpu = gpu_of(device)
        if gpu.vendor is None and not import_module("triton").knobs.runtime.interpret:
            return "it needs a GPU"
        if gpu.vendor == "nvidia" and gpu.capability < (7, 0):
            return "it needs compute capability 7.0"
        return _without_fp8(spec, gpu)

    def timing_key(self, spec: AttentionSpec, device: Device) -> str | None:
        ours = import_module("engine_attention.attention_kernel")
        return f"{version_of(import_module('triton'))}, {version_of(ours)}"

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_attention.sparse_attention import TritonIndexer
        from engine_attention.triton_attention import TritonAttention
        from engine_attention.triton_compressor import TritonCompressor
        from engine_attention.triton_delta import TritonDeltaRule
        from engine_attention.triton_recurrence import TritonRecurrence

        if spec.recurrent:
            return (TritonDeltaRule if spec.kind == "delta" else TritonRecurrence)(spec, device)
        if spec.kind == "compressor":
            return TritonCompressor(spec, device)
        return (TritonIndexer if spec.kind == "indexer" else TritonAttention)(spec, device)


class SdpaBackend(AttentionBackend):
    name = "sdpa"
    features = frozenset({"encoder", "gqa"})

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        return unless_invariant(device) if spec.kind == "encoder" else "it serves only encoders"

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_attention.sdpa_attention import SdpaAttention

        return SdpaAttention(spec, device)


class FlexBackend(AttentionBackend):
    name = "flex"
    features = _MASKS | {"encoder", "lookahead", "block_copies"}
    head_sizes = range(16, 257, 8)

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        if reason := unless_invariant(device) or _unless_block_is_power_of_two(spec):
            return reason
        return None if device.torch_device.type == "cpu" else without_triton()

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_attention.flex_attention import FlexAttention

        return FlexAttention(spec, device)


class FlashAttnBackend(AttentionBackend):
    """FlashAttention 2, 3 or 4: the best that is installed for the GPU."""

    name = "flash_attn"
    features = _PAGES | _MASKS | {"encoder", "sinks"}
    dtypes = ("bfloat16", "float16")
    head_sizes = range(8, 257, 8)

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        if reason := unless_invariant(device):
            return reason
        gpu = gpu_of(device)
        if gpu.vendor != "nvidia" or gpu.capability < (8, 0):
            return "it needs an NVIDIA GPU of compute capability 8.0"
        found = _find_flash_attn(spec, gpu)
        if isinstance(found, str):
            return found
        second = found.__name__ == "flash_attn"
        if second and (spec.block_size or 0) % 256:
            return f"FlashAttention 2 needs a multiple of 256 as block size, not {spec.block_size}"
        if spec.sinks and found.__name__ != "flash_attn.cute":
            return "only FlashAttention 4 has sinks"
        return _unless_chunks_are_blocks(spec, 256 if second else 16) or without_triton()

    def timing_key(self, spec: AttentionSpec, device: Device) -> str | None:
        return version_of(_find_flash_attn(spec, gpu_of(device)))

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_attention.flash_attention import BY_MODULE

        library = _find_flash_attn(spec, gpu_of(device))
        assert not isinstance(library, str), library
        return BY_MODULE[library.__name__](spec, device, library)


class FlashInferBackend(AttentionBackend):
    name = "flashinfer"
    features = _PAGES | _MASKS | {"encoder", "fp8_kv"}
    dtypes = ("bfloat16", "float16")
    head_sizes = (64, 128, 256)

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        if reason := unless_invariant(device):
            return reason
        gpu = gpu_of(device)
        if gpu.vendor != "nvidia" or gpu.capability < (7, 5):
            return "it needs an NVIDIA GPU of compute capability 7.5"
        found = _find_flashinfer()
        if isinstance(found, str):
            return found
        return _without_fp8(spec, gpu) or _unless_chunks_are_blocks(spec, 16) or without_triton()

    def timing_key(self, spec: AttentionSpec, device: Device) -> str | None:
        return version_of(_find_flashinfer())

    def compiles_slowly(self) -> bool:
        return flashinfer_must_compile()

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_attention.flashinfer_attention import FlashInferAttention

        return FlashInferAttention(spec, device, import_module("flashinfer"))


class AiterBackend(AttentionBackend):
    name = "aiter"
    features = _PAGES | _MASKS | {"sinks", "fp8_kv"}
    dtypes = ("bfloat16", "float16")
    head_sizes = range(16, 257, 8)

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        if reason := unless_invariant(device):
            return reason
        if gpu_of(device).gfx not in ("gfx942", "gfx950"):
            return "it needs an AMD gfx942 or gfx950"
        found = _find_aiter()
        if isinstance(found, str):
            return found
        return _unless_block_is_power_of_two(spec) or _unless_chunks_are_blocks(spec, 16)

    def timing_key(self, spec: AttentionSpec, device: Device) -> str | None:
        return version_of(_find_aiter())

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        from engine_attention.aiter_attention import AiterAttention

        library = _find_aiter()
        assert not isinstance(library, str), library
        return AiterAttention(spec, device, library)


def _without_fp8(spec: AttentionSpec, gpu: Gpu) -> str | None:
    return "this GPU has no fp8" if spec.kv_dtype == "fp8" and gpu.fp8 is None else None


def _unless_block_is_power_of_two(spec: AttentionSpec) -> str | None:
    size = spec.block_size
    if size is not None and (size < 16 or size.bit_count() != 1):
        return f"it needs a power of two from 16 up as block size, not {size}"
    return None


def _unless_chunks_are_blocks(spec: AttentionSpec, default_block_size: int) -> str | None:
    size = spec.block_size or default_block_size
    if spec.chunk and spec.chunk % size:
        return f"chunks of {spec.chunk} tokens are not whole blocks of {size}"
    return None


def _find_flash_attn(spec: AttentionSpec, gpu: Gpu) -> ModuleType | str:
    modules, package = ["flash_attn"], "flash-attn"
    major = gpu.capability[0]
    if major == 9 or (major in (10, 11) and (spec.head_size <= 128 or spec.head_size == 256)):
        modules, package = ["flash_attn.cute", *modules], "flash-attn-4"
    if major == 9 and not spec.sinks:
        modules = ["flash_attn_interface", *modules]
    return find_library(modules, "flash_attn_varlen_func", f"pip install {package}")


def _find_flashinfer() -> ModuleType | str:
    wrapper = "BatchPrefillWithPagedKVCacheWrapper"
    return find_library(["flashinfer"], wrapper, "pip install flashinfer-python")


def _find_aiter() -> ModuleType | str:
    modules = ["aiter.ops.triton.attention.unified_attention", "aiter.ops.triton.unified_attention"]
    remedy = "build it from github.com/ROCm/aiter; the package named aiter is another project"
    return find_library(modules, "unified_attention", remedy)
