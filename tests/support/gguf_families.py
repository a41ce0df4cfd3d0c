"""GGUF files of every family, with the keys and tensors that llama.cpp's converter writes.

Tensors get their names from the gguf package's own table.
"""

import json
import re
from statistics import NormalDist

import gguf
import torch
from safetensors.torch import load_file

from tests.support.gguf_delta import delta_keys, delta_tensors, kimi_linear_file, qwen4_file
from tests.support.routed_gguf import ROUTED_ARCHITECTURES, routed_keys, routed_tensors

ARCHITECTURES = {
    **{name: name for name in ("smollm3", "phi3", "gpt2", "gemma2", "mamba2", "lfm2", "bert")},
    **ROUTED_ARCHITECTURES,
    "mixtral": "llama",
    "qwen3": "qwen3",
    "roberta": "bert",
    "modernbert": "modern-bert",
    "kimi_linear": "kimi-linear",
    "qwen4_exp_text": "qwen4exp",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "llama": "llama",
    "ministral3": "mistral3",
    "qwen3_vl_text": "qwen3vl",
    "gemma3_text": "gemma3",
    "gemma3n_text": "gemma3n",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "llama4_text": "llama4",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "granitemoehybrid": "granitehybrid",
}
"""By transformers' model type."""

# Each key, and those of config.json of which the first that is there gives its value.
_KEYS = {
    "block_count": "num_hidden_layers n_layer",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "feed_forward_length": "intermediate_size_mlp intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "altup.num_inputs": "altup_num_inputs",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel mamba_d_conv",
    "ssm.state_size": "state_size mamba_d_state",
    "ssm.group_count": "n_groups mamba_n_groups",
    "ssm.time_step_rank": "num_heads mamba_n_heads",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.scaling.factor": "factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_GEMMA4 = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def convert(folder, path, kind="F32", merged=False, more=None, **more_keys):
    """The layers' matrices whose rows are whole blocks get the type `kind`. `more` is called with
    the writer."""
    config = json.loads((folder / "config.json").read_text())
    name = ARCHITECTURES[config["model_type"]]
    like = {"deepseek32": "glm-dsa", "qwen4exp": "qwen35moe"}.get(
        name, name
    )  # gguf 0.19 has these.
    [architecture] = (key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == like)
    writer, names = gguf.GGUFWriter(path, name), gguf.get_tensor_name_map(architecture, 8)
    tensors, stacks = load_file(folder / "model.safetensors"), {}
    keys = _keys(name, config, tensors) | more_keys
    if "linear_num_key_heads" in config:
        keys, tensors = delta_keys(config) | keys, delta_tensors(config, tensors, merged)
    if name in ("qwen4exp", "kimi-linear"):
        own, tensors = (qwen4_file if name == "qwen4exp" else kimi_linear_file)(config, tensors)
        keys = keys | own | more_keys
    if config["model_type"] in ROUTED_ARCHITECTURES:
        keys, tensors = keys | routed_keys(config), routed_tensors(config, tensors)
    for key, value in keys.items():
        wide = gguf.GGUFValueType.UINT64 if key == "ple.layer_multipliers" else None
        writer.add_key_value(f"{name}.{key}", value, gguf.GGUFValueType.get_type(value), wide)
    for stored in sorted(tensors, key=lambda each: [part.zfill(4) for part in each.split(".")]):
        for own, tensor in _converted(name, config, stored, tensors[stored]):
            stacks.setdefault(names.get_name(own, (".weight", ".bias")) or own, []).append(tensor)
    rope = config.get("rope_parameters") or {}
    for length in ("short", "long") if "long_factor" in rope else ():
        stacks[f"rope_factors_{length}.weight"] = [torch.tensor(rope[f"{length}_factor"])]
    if name == "gemma4":
        pairs = keys["attention.key_length"] // 2
        stacks["rope_freqs.weight"] = [torch.where(torch.arange(pairs) < pairs // 4, 1, 1e30)]
    for own, stack in stacks.items():
        values = (torch.stack(stack) if stack[1:] else stack[0]).contiguous().numpy()
        fits = values.ndim > 1 and values.shape[-1] % 32 == 0 and own.startswith("blk.")
        type = gguf.GGMLQuantizationType[kind if fits and "_inp" not in own else "F32"]
        writer.add_tensor(own, gguf.quantize(values, type), raw_dtype=type)
    if more:
        more(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _keys(name, config, tensors):
    ropes = config.get("rope_parameters") or {}
    rope, kinds = ropes.get("full_attention", ropes), config.get("layer_types")
    given = {key: value for key, value in (config | rope).items() if value is not None}
    keys = {}
    for key, sources in _KEYS.items():
        if found := [given[each] for each in sources.split() if each in given]:
            keys[key] = found[0]
    if rope.get("rope_type") in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
    if "no_rope_layers" in given:
        keys["attention.rope_pattern"] = list(map(bool, given["no_rope_layers"]))
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    if name in ("mamba2", "granitehybrid"):
        keys["ssm.inner_size"] = 2 * config["hidden_size"]
    if name in ("lfm2", "lfm2moe", "granitehybrid"):
        heads = config["num_key_value_heads"]
        keys["attention.head_count_kv"] = [heads * (kind == "full_attention") for kind in kinds]
    match name:
        case "mamba2":
            keys["attention.head_count"] = 0
        case "granitehybrid":
            keys["rope.scaling.finetuned"] = config["position_embedding_type"] == "rope"
        case "lfm2":
            keys["feed_forward_length"] = len(tensors["model.layers.0.feed_forward.w1.weight"])
        case "phi3":
            keys["rope.dimension_count"] = 2 * len(rope["long_factor"])
            logs = torch.tensor([keys["context_length"], given["original_max_position_embeddings"]])
            keys["rope.scaling.attn_factor"] = float(logs.log()[0] / logs.log()[1]) ** 0.5
        case "gemma3n":
            shares = config["activation_sparsity_pattern"]
            cuts = [NormalDist().inv_cdf(share) if share else -torch.inf for share in shares]
            keys["activation_sparsity_scale"] = cuts
        case "gemma4":
            layers, table = range(len(kinds)), config["per_layer_config"]
            own = [config | table.get(str(i), {}) for i in layers]
            gates = (tensors[f"model.layers.{i}.mlp.gate_proj.weight"] for i in layers)
            keys["feed_forward_length"] = list(map(len, gates))
            keys["attention.head_count_kv"] = [each["num_key_value_heads"] for each in own]
            for end, layer in ("", own[-1]), ("_swa", own[0]):
                for key in "attention.key_length", "rope.dimension_count":
                    keys[key + end] = layer["head_dim"]
        case "deepseek2" | "deepseek32" | "glm-dsa":
            turned = config["qk_rope_head_dim"]
            keys["attention.key_length"] = config["kv_lora_rank"] + turned
            keys["attention.key_length_mla"] = config["qk_nope_head_dim"] + turned
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.get("mscale_all_dim", 0)
    return keys


def _converted(architecture, config, name, tensor):
    """Names and tensors. Several of one name are the matrices of a stack."""
    paired = "llama", "mistral3", "smollm3", "granitehybrid"
    layer = re.search(r"layers\.(\d+)\.|$", name)[1]
    if re.search(r"[qk]_proj", name) and architecture in paired:
        size = config["hidden_size"] // config["num_attention_heads"]
        tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
    if name.endswith("norm.weight") and architecture in ("gemma2", "gemma3"):
        tensor = tensor + 1
    if re.search(r"\.c_\w+\.weight", name):
        tensor = tensor.T
    if re.search(r"conv(1d)?\.weight", name) and tensor.dim() == 3:
        tensor = tensor[:, 0]
    if re.search(r"(mixer|mamba)\.norm", name):
        tensor = tensor.view(config.get("n_groups") or config["mamba_n_groups"], -1)
    if name.endswith((".A_log", ".D")):
        tensor = (-tensor.exp() if name.endswith("log") else tensor)[:, None]
    if architecture == "gemma4" and (own := _GEMMA4.get(name.split(".", 3)[-1])):
        return [(f"blk.{layer}.{own}", tensor)]
    if name.endswith("_proj"):  # Llama 4's experts.
        name, tensor = f"{name}.weight", tensor.mT
    if re.search(r"experts\.gate_up_proj|input_linear", name):
        end = "_exps" if tensor.dim() == 3 else "_shexp" if config["num_local_experts"] else ""
        halves = zip(("gate", "up"), tensor.chunk(2, dim=-2), strict=True)
        return [(f"blk.{layer}.ffn_{part}{end}.weight", half) for part, half in halves]
    if "shared_mlp.output" in name and not config["num_local_experts"]:
        name = f"blk.{layer}.ffn_down.weight"
    if "kv_b_proj" in name:
        sizes = config["qk_nope_head_dim"], config["v_head_dim"]
        keys, values = tensor.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
        return [(name.replace("kv_b", "k_b"), keys.mT), (name.replace("kv_b", "v_b"), values)]
    for old, new in [
        (r"^model\.(.*)block_sparse_moe\.experts\.\d+", r"\1feed_forward.experts"),
        (r"(experts|projections)\.\d+", r"\1"),
        (r"dt_bias$", "dt_proj.bias"),
        (r"correction_bias$", "correction.bias"),
        (r"output_scale$", "output_scale.weight"),
    ]:
        name = re.sub(old, new, name)
    return [] if name.startswith("pooler.") else [(name, tensor)]
