"""The text models of Qwen3-VL and Mistral 3."""

from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import GgufFamily
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf.llama import qwen3_moe
from engine.models.families.gguf.usual import LLAMA_TENSORS, MIXTURE_TENSORS, PAIRED_TENSORS, Json
from engine.models.families.rope import yarn_gain


def _qwen3_vl(config: Json, header: Header) -> Json:
    if config["pooling_mode"]:
        raise unsupported("a Qwen3-VL model that embeds")
    sections = header.keys.indices("rope.dimension_sections")[:3]  # The fourth axis is unused.
    return {"rope_parameters": config["rope_parameters"] | {"mrope_section": sections}}


def _qwen3_vl_moe(config: Json, header: Header) -> Json:
    return _qwen3_vl(config, header) | qwen3_moe(config, header)


def _mistral3(config: Json, header: Header) -> Json:
    keys, rope = header.keys, dict(config["rope_parameters"])
    if keys.get("expert_count"):
        raise unsupported("a mistral3 model with experts")
    if rope["rope_type"] == "yarn":
        rope["mscale_all_dim"] = strength = keys.amount("rope.scaling.yarn_log_multiplier", 0)
        rope["attention_factor"] /= yarn_gain(rope["factor"], strength)
        for end, usual in (("fast", 32), ("slow", 1)):
            rope[f"beta_{end}"] = keys.number(f"rope.scaling.yarn_beta_{end}", usual)
    rope["llama_4_scaling_beta"] = keys.amount("attention.temperature_scale", 0)
    return {"rope_parameters": rope}


FAMILIES = {
    "qwen3vl": GgufFamily("Qwen3VLForConditionalGeneration", "qwen3_vl", LLAMA_TENSORS, _qwen3_vl),
    "qwen3vlmoe": GgufFamily(
        "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", MIXTURE_TENSORS, _qwen3_vl_moe
    ),
    "mistral3": GgufFamily("Ministral3ForCausalLM", "ministral3", PAIRED_TENSORS, _mistral3),
}
