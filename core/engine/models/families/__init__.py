"""The decoder families. Each is a function from config.json to a `DecoderSpec`. No torch.

To add one, write it beside `llama.py` with the help of `reading.py`, and list it in `DECODERS`.
"""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from engine.models.decoder.decoder import DecoderSpec
from engine.models.families import deepseek, gemma, gpt, hybrids, llama, llama4, qwen
from engine.models.families.multimodal import text_of
from engine.models.hf_config import HfConfig
from engine.plugin import Config, EngineError, ModelFamily

DECODERS: dict[str, Callable[[HfConfig], DecoderSpec]] = {
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": llama.mistral,
    "MixtralForCausalLM": llama.mixtral,
    "Phi3ForCausalLM": llama.phi3,
    "SmolLM3ForCausalLM": llama.smollm3,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "GPT2LMHeadModel": gpt.gpt2,
    "GptOssForCausalLM": gpt.gpt_oss,
    "Gemma2ForCausalLM": gemma.gemma2,
    "Gemma3ForCausalLM": gemma.gemma3,
    "Gemma3nForCausalLM": gemma.gemma3n,
    "Gemma3nForConditionalGeneration": text_of(gemma.gemma3n),
    "Llama4ForCausalLM": llama4.llama4,
    "Llama4ForConditionalGeneration": text_of(llama4.llama4),
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "DeepseekV32ForCausalLM": deepseek.deepseek_v32,
    "Mamba2ForCausalLM": hybrids.mamba2,
    "GraniteMoeHybridForCausalLM": hybrids.granite_hybrid,
    "Lfm2ForCausalLM": hybrids.lfm2,
}


def architecture(values: Mapping[str, Any]) -> str:
    """The one that a config.json names, or else the decoder of its model type."""
    named = values.get("architectures")
    if isinstance(named, list) and named:
        return str(named[0])
    kind = str(values.get("model_type"))
    stem = kind.removesuffix("_text").replace("_", "")
    usual = (f"{stem}forcausallm", f"{stem}lmheadmodel")
    return next((name for name in DECODERS if name.lower() in usual), kind)


def added_family(values: Mapping[str, Any], added: Iterable[ModelFamily]) -> ModelFamily | None:
    """The one of the plugins' families that a config.json belongs to."""
    return next((each for each in added if each.architecture == architecture(values)), None)


def is_native(values: Mapping[str, Any], added: Iterable[ModelFamily] = ()) -> bool:
    family = added_family(values, added)
    return bool(family and family.like) or architecture(values) in DECODERS


def decoder_spec(values: Mapping[str, Any], added: Iterable[ModelFamily] = ()) -> DecoderSpec:
    """Read a config.json, refusing any value that changes the architecture in an unknown way."""
    if (family := added_family(values, added)) and family.like:
        spec = DECODERS[family.like](HfConfig(_mapped(family, values)))
        return replace(spec, renames=(*family.tensors.items(), *spec.renames))
    if (name := architecture(values)) not in DECODERS:
        raise EngineError(
            f"The architecture in config.json, {name!r}, is not supported by engine's own model "
            f"code. Use --model-impl auto, or a model of one of these: {', '.join(DECODERS)}."
        )
    return DECODERS[name](HfConfig(values))


def inner_decoder(values: Mapping[str, Any], name: str, outer: str, config: Config) -> DecoderSpec:
    """The decoder `name`, around which the architecture `outer` pools or reads images."""
    if config.model_impl == "transformers":
        raise EngineError(
            f"{outer!r} is not supported on transformers' code, since it needs engine's own code "
            f"for {name}. Leave out --model-impl transformers."
        )
    return decoder_spec({**values, "architectures": [name]}, config.model_families)


def _mapped(family: ModelFamily, values: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return dict(family.config(deepcopy(dict(values)))) if family.config else values
    except EngineError:
        raise
    except Exception as error:
        raise EngineError(
            f"The plugin that adds {family.architecture} failed to read the model's config.json "
            f"({type(error).__name__}: {error}). Check the file, or tell the plugin's authors."
        ) from error
