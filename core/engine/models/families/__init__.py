"""The decoder families. Each is a function from config.json to a `DecoderSpec`. No torch.

To add one, write it beside `llama.py` with the help of `reading.py`, and list it in `DECODERS`.
"""

from collections.abc import Callable

from engine.models.decoder.decoder import DecoderSpec
from engine.models.families import (
    deepseek,
    deepseek_v4,
    gemma,
    gemma4,
    glm,
    gpt,
    hybrids,
    llama,
    llama4,
    mimo,
    minimax,
    mistral3,
    nemotron,
    qwen,
    qwen3_5,
    step,
)
from engine.models.families.multimodal import text_of
from engine.models.hf_config import HfConfig

DECODERS: dict[str, Callable[[HfConfig], DecoderSpec]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": llama.mistral,
    "Ministral3ForCausalLM": mistral3.ministral3,
    "Mistral3ForConditionalGeneration": mistral3.mistral3,
    "MixtralForCausalLM": llama.mixtral,
    "Phi3ForCausalLM": llama.phi3,
    "SmolLM3ForCausalLM": llama.smollm3,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "Qwen2VLForConditionalGeneration": text_of(qwen.qwen2_vl),
    "Qwen2_5_VLForConditionalGeneration": text_of(qwen.qwen2_vl),
    "Qwen3VLForConditionalGeneration": text_of(qwen.qwen3_vl),
    "Qwen3VLMoeForConditionalGeneration": text_of(qwen.qwen3_vl_moe),
    "Qwen3NextForCausalLM": qwen3_5.qwen3_next,
    "Qwen3_5ForCausalLM": qwen3_5.qwen3_5,
    "Qwen3_5ForConditionalGeneration": text_of(qwen3_5.with_axes(qwen3_5.qwen3_5)),
    "Qwen3_5MoeForCausalLM": qwen3_5.qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": text_of(qwen3_5.with_axes(qwen3_5.qwen3_5_moe)),
    "GPT2LMHeadModel": gpt.gpt2,
    "GptOssForCausalLM": gpt.gpt_oss,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3nForCausalLM": gemma.gemma3n,
    "Gemma3nForConditionalGeneration": text_of(gemma.gemma3n),
    "Gemma4ForCausalLM": gemma4.gemma4,
    "Gemma4ForConditionalGeneration": text_of(gemma4.gemma4),
    "Gemma4UnifiedForCausalLM": gemma4.gemma4_unified,
    "Gemma4UnifiedForConditionalGeneration": text_of(gemma4.gemma4_unified),
    "Llama4ForCausalLM": llama4.llama4,
    "Llama4ForConditionalGeneration": text_of(llama4.llama4),
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "DeepseekV32ForCausalLM": deepseek.deepseek_v32,
    "DeepseekV4ForCausalLM": deepseek_v4.deepseek_v4,
    "Mamba2ForCausalLM": hybrids.mamba2,
    "GraniteMoeHybridForCausalLM": hybrids.granite_hybrid,
    "Lfm2ForCausalLM": hybrids.lfm2,
    "Lfm2MoeForCausalLM": hybrids.lfm2_moe,
    "NemotronHForCausalLM": nemotron.nemotron_h,
    "Glm4MoeForCausalLM": glm.glm4_moe,
    "Glm4MoeLiteForCausalLM": glm.glm4_moe_lite,
    "GlmMoeDsaForCausalLM": glm.glm5,
    "KimiK25ForConditionalGeneration": text_of(deepseek.kimi_k25),
    "Kimi_K25ForConditionalGeneration": text_of(deepseek.kimi_k25),  # transformers' name
    "MiniMaxM2ForCausalLM": minimax.minimax_m2,
    "MiMoForCausalLM": mimo.mimo,
    "MiMoV2FlashForCausalLM": mimo.mimo_v2_flash,
    "Step3p5ForCausalLM": step.step3p5,
    "Step3p7FlashForCausalLM": text_of(step.step3p5),
    "Step3p7ForConditionalGeneration": text_of(step.step3p5),
}
