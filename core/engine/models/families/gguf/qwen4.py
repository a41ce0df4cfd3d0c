"""Qwen4 with experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.families.gguf import qwen3_5
from engine.models.families.gguf.usual import Json
from engine.models.families.qwen4 import MOST_HEADS, MOST_ROWS
from engine.models.formats.source import Source
from engine.models.layers.ngrams import primes

if TYPE_CHECKING:
    from torch import Tensor


def _rows(source: Source) -> np.ndarray:
    return np.arange((source.shape or (0,))[0])


def _gates_part(config: Json, both: Source) -> Source:
    return undo.picked(_rows(both)[: config["hc_lowrank"]], both)


def _shares_part(config: Json, both: Source) -> Source:
    return undo.picked(_rows(both)[config["hc_lowrank"] :], both)


def _queries_and_key(_: Json, queries: Source, key: Source) -> Source:
    return undo.picked(np.arange(len(_rows(queries)) + len(_rows(key))), queries, key)


def _stream_norm(config: Json, source: Source) -> Source:
    return undo.less_one(config, undo.flattened(config, source))


def _connection(theirs: str, ours: str) -> Names:
    down, inject = f"{ours}.input_mix_weight_down", f"{ours}.block_inject_weight"
    return {
        f"{theirs}_norm": (f"{ours}.hc_norm", _stream_norm),
        f"{theirs}_down": down,
        f"{theirs}_up": f"{ours}.input_mix_weight_up",
        f"{theirs}_inject": inject,
        f"{theirs}_down_inject": [(down, _gates_part), (inject, _shares_part)],
    }


_TENSORS: Names = {
    **qwen3_5.TENSORS,
    **_connection("hc_attn", "attn_hyper_connection"),
    **_connection("hc_ffn", "mlp_hyper_connection"),
    "indexer.q_proj indexer.k_proj": ("self_attn.indexer.index_qk_proj", _queries_and_key),
    **{f"indexer.{n}_norm": (f"self_attn.indexer.{n}_layernorm", undo.less_one) for n in "qk"},
    **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
    **{f"ple_norm_{n}": (f"ple.norm_{n}", _stream_norm) for n in ("key", "query", "conv")},
    "ple_conv1d": ("ple.conv1d", undo.depthwise),
}
_ENDS: Names = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    **_connection("output_hc", "model.hyper_connection_mixer"),
}
_TABLE = "per_layer_token_embd"


def _settings(config: Json, header: Header) -> Json:
    keys = header.keys
    if len(ratios := set(keys.indices("attention.compress_ratios", [])) - {0}) != 1:
        raise unsupported("attention.compress_ratios that give no one size of group")
    return qwen3_5.settings(config, header) | {
        "output_gate_type": "sigmoid",
        "hc_count": keys.get("hyper_connection.count"),
        "hc_lowrank": keys.count("hyper_connection.low_rank"),
        "indexer_n_heads": keys.get("attention.indexer.head_count"),
        "indexer_head_dim": keys.get("attention.indexer.key_length"),
        "indexer_budget": keys.get("attention.indexer.top_k"),
        "indexer_compress_ratio": ratios.pop(),
        **(_ngrams(header) if keys.get("ple.layers") else {}),
    }


def _ngrams(header: Header) -> Json:
    keys, table = header.keys, header.find(f"{_TABLE}.weight")
    layers, sizes = keys.indices("ple.layers"), keys.indices("ple.head_vocab_sizes")
    if table is None or len(layers) > 1:
        raise unsupported("layers of n-grams that do not each have their table")
    usual = len(sizes) <= MOST_HEADS and sizes[0] <= MOST_ROWS
    usual = usual and sizes == list(islice(primes(sizes[0]), len(sizes)))
    if not (usual and keys.indices("ple.head_offsets") == [0, *accumulate(sizes[:-1])]):
        raise unsupported("ple.head_vocab_sizes that are not successive primes")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * table.shape[-1],
        "ple_conv_kernel_size": keys.get("ple.conv_kernel"),
        "ngram_size": keys.get("ple.ngram_size"),
        "heads_per_ngram": keys.get("ple.heads_per_ngram"),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": table.shape[0],
        "ngram_separator": keys.get("ple.eos_token_id"),
    }


def _whole_numbers(values: list[int]) -> "Tensor":
    import torch

    return torch.tensor(values, dtype=torch.int64)


class _Family(GgufFamily):
    def sources(self, header: Header, config: Mapping[str, Any]) -> dict[str, Source]:
        """A file has the table outside its layer, and the multipliers among its keys."""
        if "ple_layer_ids" not in config:
            return super().sources(header, config)
        name = f"{self.layers}.{config['ple_layer_ids'][0] - 1}.ple.ple_embedding"
        whole = replace(self, ends={**self.ends, _TABLE: f"{name}.ngram_embedding"})
        values = header.keys.indices("ple.layer_multipliers")
        multipliers = Source(partial(_whole_numbers, values), (len(values),))
        return GgufFamily.sources(whole, header, config) | {
            f"{name}.layer_multipliers": multipliers
        }


FAMILIES = {
    "qwen4exp": _Family("Qwen4ExpForCausalLM", "qwen4_exp_text", _TENSORS, _settings, _ENDS)
}
