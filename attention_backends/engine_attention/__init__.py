"""Attention backends that are not tied to one platform. Only the backends' names are public."""

from engine.plugin import AttentionBackend, hookimpl
from engine_attention.backends import (
    AiterBackend,
    FlashAttnBackend,
    FlashInferBackend,
    FlexBackend,
    SdpaBackend,
    TritonBackend,
)
from engine_attention.mla_backends import (
    CutlassMlaBackend,
    FlashAttnMlaBackend,
    FlashInferMlaBackend,
    FlashMlaBackend,
    FlashMlaSparseBackend,
    TritonMlaBackend,
)
from engine_attention.reference import ReferenceBackend

__all__: list[str] = []


@hookimpl
def engine_attention_backends() -> list[AttentionBackend]:
    return [
        ReferenceBackend(),
        TritonBackend(),
        FlexBackend(),
        FlashAttnBackend(),
        FlashInferBackend(),
        AiterBackend(),
        SdpaBackend(),
        TritonMlaBackend(),
        FlashAttnMlaBackend(),
        FlashMlaBackend(),
        FlashMlaSparseBackend(),
        FlashInferMlaBackend(),
        CutlassMlaBackend(),
    ]
