"""Kimi Linear."""

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.family import GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf import deepseek
from engine.models.families.gguf.usual import Json
from engine.models.formats.source import Source


def _taps(_: Json, source: Source) -> Source:
    return undo.reshaped((source.shape or ())[-3:], source)


def _logs(config: Json, source: Source) -> Source:
    logs = undo.log_of_rates(config, undo.flattened(config, source))
    return undo.reshaped((1, 1, *(logs.shape or ()), 1), logs)


_TENSORS: Names = {
    **deepseek.TENSORS,
    **{f"ssm_conv1d_{part}": (f"self_attn.{part}_conv1d", _taps) for part in "qkv"},
    **{f"ssm_{part}": f"self_attn.{part}_proj" for part in ("f_a", "f_b", "g_a", "g_b")},
    "ssm_beta": "self_attn.b_proj",
    "ssm_a": ("self_attn.A_log", _logs),
    "ssm_dt.bias": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
}


def _settings(config: Json, header: Header) -> Json:
    linear = (f"blk.{i}.ssm_a" in header.entries for i in range(config["num_hidden_layers"]))
    return deepseek.settings(config, header) | {
        "layer_types": [f"{'linear' if each else 'full'}_attention" for each in linear],
        "linear_num_heads": header.outputs("ssm_beta"),
        "linear_head_dim": header.keys.get("kda.head_dim"),
        "linear_conv_kernel_dim": header.keys.get("ssm.conv_kernel"),
        "norm_topk_prob": True,
    }


FAMILIES = {"kimi-linear": GgufFamily("KimiLinearForCausalLM", "kimi_linear", _TENSORS, _settings)}
