"""The backends for multi-head latent attention. Their kernels load in `create`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from engine.plugin import Attention, AttentionBackend, AttentionSpec
from engine_attention.backends import TritonBackend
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

_FLASH_MLA = "build it from github.com/deepseek-ai/FlashMLA"
_FLASHINFER = "pip install 'flashinfer-python>=0.7.8'"


class TritonMlaBackend(TritonBackend):
    name = "triton_mla"
    features = frozenset(
        {"mla", "sparse", "fp8_kv", "partial", "shared_pages", "block_copies"}
        | {"window", "sinks", "compression"}
    )

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        if spec.kind != "mla":
            return "it serves only MLA"
        latent = spec.value_size or spec.head_size
        if latent > 512 or spec.head_size - latent > 128:
            return "it takes a latent of up to 512 elements, and 128 more in a key"
        return super().refusal(spec, device)


class _LibraryMlaBackend(AttentionBackend):
    """The vendors' kernels are built for DeepSeek's latent of 512, with 64 more in a key."""

    features = frozenset({"mla", "shared_pages", "block_copies"})
    dtypes = ("bfloat16", "float16")
    head_sizes = (576,)

    adapter: tuple[str, str]
    """Our module, and the class in it."""
    library: tuple[str, str, str]
    """Their module, a name that it must have, and how to get it."""
    majors: tuple[int, ...]
    """Of NVIDIA's compute capability."""
    block_sizes: tuple[int, ...] | None = None
    head_counts: range | tuple[int, ...] = range(1, 129)

    def refusal(self, spec: AttentionSpec, device: Device) -> str | None:
        if reason := unless_invariant(device):
            return reason
        gpu, (module, name, remedy) = gpu_of(device), self.library
        if spec.value_size != 512:
            return "it serves only MLA with a latent of 512"
        if "sparse" in self.features and not spec.top_k:
            return "it serves only sparse MLA"
        if gpu.vendor != "nvidia" or gpu.capability[0] not in self.majors:
            majors = " or ".join(f"{major}.x" for major in self.majors)
            return f"it needs an NVIDIA GPU of compute capability {majors}"
        if self.block_sizes and spec.block_size not in (None, *self.block_sizes):
            sizes = " or ".join(map(str, self.block_sizes))
            return f"it needs a block size of {sizes}, not {spec.block_size}"
        if spec.num_heads not in self.head_counts:
            return f"it does not take {spec.num_heads} heads"
        found = find_library([module], name, remedy)
        return found if isinstance(found, str) else without_triton()

    def timing_key(self, spec: AttentionSpec, device: Device) -> str | None:
        return version_of(import_module(self.library[0]))

    def compiles_slowly(self) -> bool:
        return self.library[0].startswith("flashinfer") and flashinfer_must_compile()

    def create(self, spec: AttentionSpec, device: Device) -> Attention:
        module, name = self.adapter
        adapter = getattr(import_module(f"engine_attention.{module}"), name)
        attention: Attention = adapter(spec, device, import_module(self.library[0]))
        return attention


class FlashAttnMlaBackend(_LibraryMlaBackend):
    name = "flash_attn_mla"
    adapter = "flash_attention", "FlashAttention3"
    library = "flash_attn_interface", "flash_attn_with_kvcache", "build FlashAttention 3"
    majors = (9,)


class FlashMlaBackend(_LibraryMlaBackend):
    name = "flashmla"
    adapter = "mla_attention", "FlashMla"
    library = "flash_mla", "flash_mla_with_kvcache", _FLASH_MLA
    majors, block_sizes = (9,), (64,)


class FlashMlaSparseBackend(_LibraryMlaBackend):
    name = "flashmla_sparse"
    features = frozenset({"mla", "sparse", "block_copies"})  # It needs one run of slots.
    dtypes = ("bfloat16",)  # type: ignore[assignment]
    adapter = "mla_attention", "FlashMlaSparse"
    library = "flash_mla", "flash_mla_sparse_fwd", _FLASH_MLA
    majors = (9, 10)


class FlashInferMlaBackend(_LibraryMlaBackend):
    name = "flashinfer_mla"
    adapter = "mla_attention", "FlashInferMla"
    library = "flashinfer.mla", "trtllm_batch_decode_with_kv_cache_mla", _FLASHINFER
    majors, block_sizes, head_counts = (10,), (32, 64), (*range(1, 65), 128)


class CutlassMlaBackend(_LibraryMlaBackend):
    name = "cutlass_mla"
    features = frozenset({"mla", "block_copies"})  # It needs contiguous blocks.
    adapter = "mla_attention", "CutlassMla"
    library = "flashinfer.mla", "MLAPlanMetadata", _FLASHINFER
    majors, block_sizes = (10, 11), (128,)
