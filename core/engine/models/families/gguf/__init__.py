"""What the families are called in GGUF files, and what those call their keys and tensors.

A setting that a file leaves out has the value that llama.cpp assumes for it.
"""

from engine.models.families.gguf import (
    bert,
    deepseek,
    deepseek_v4,
    gemma,
    gpt,
    hybrids,
    kimi_linear,
    llama,
    multimodal,
    qwen3_5,
    qwen4,
    routed,
)

GGUF_FAMILIES = {
    name: family
    for module in (
        *(llama, multimodal, qwen3_5, qwen4, gpt, gemma),
        *(deepseek, kimi_linear, deepseek_v4, routed, hybrids, bert),
    )
    for name, family in module.FAMILIES.items()
}
"""By `general.architecture`."""
