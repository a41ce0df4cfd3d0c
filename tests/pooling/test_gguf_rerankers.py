"""Rerankers' GGUF files, with the keys and tensors that llama.cpp's converter gives them."""

import gguf
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from engine import EngineError
from engine.models.checkpoint.gguf_files.vocabulary import build_tokenizer
from tests.support.families import load_eagerly, save_tiny, tiny_llm
from tests.support.gguf_families import convert
from tests.support.pooling import MODERN
from tests.support.pooling import save_tiny as save_encoder

pytestmark = pytest.mark.slow

TOKENS = list(range(5, 45))


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def classified(path):
    with tiny_llm(path) as llm:
        return llm.classify([{"prompt_token_ids": TOKENS}])[0].outputs.probs


@torch.no_grad()
def expected(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    return model(torch.tensor([TOKENS])).logits[0].sigmoid()


def test_qwen3_scores_by_its_two_rows(tmp_path):
    model = load_eagerly(save_tiny("qwen3", tmp_path, tie_word_embeddings=True))
    with torch.no_grad():
        share = model(torch.tensor([TOKENS])).logits[0, -1, [7, 9]].softmax(0)[:1]
    rewrite(tmp_path, lambda t: t | {"cls.output.weight": t["model.embed_tokens.weight"][[7, 9]]})
    path = convert(tmp_path, tmp_path / "model.gguf", pooling_type=gguf.PoolingType.RANK.value)
    assert_allclose(classified(path), share, atol=1e-4)


@pytest.mark.parametrize(
    ("pooling", "type"), [("mean", {}), ("cls", {"classifier.pooling_type": 2})]
)
def test_modernbert_pools_as_its_file_says(tmp_path, pooling, type):
    config = MODERN | {"num_labels": 1, "classifier_pooling": pooling}
    score = expected(save_encoder(tmp_path, "ModernBertForSequenceClassification", **config))

    def renamed(name):
        return name.removeprefix("model.").replace("classifier.", "classifier.out_proj.")

    rewrite(tmp_path, lambda tensors: {renamed(name): x for name, x in tensors.items()})
    keys = {"attention.sliding_window": MODERN["local_attention"], **type}
    assert_allclose(classified(convert(tmp_path, tmp_path / "m.gguf", **keys)), score, atol=1e-4)


def test_roberta_has_both_of_its_layers_and_bert_is_refused_for_lack_of_one(tmp_path):
    score = expected(save_encoder(tmp_path, "RobertaForSequenceClassification", num_labels=1))
    positions = "embeddings.position_embeddings.weight"
    rewrite(tmp_path, lambda t: {name.removeprefix("roberta."): x for name, x in t.items()})
    rewrite(tmp_path, lambda t: t | {positions: t[positions][2:]})
    assert_allclose(classified(convert(tmp_path, tmp_path / "both.gguf")), score, atol=1e-4)
    rewrite(tmp_path, lambda t: {k: x for k, x in t.items() if "classifier.dense" not in k})
    with pytest.raises(EngineError, match="first layer the converter left out"):
        classified(convert(tmp_path, tmp_path / "one.gguf"))


@pytest.mark.parametrize(
    ("architecture", "pair"), [("bert", [0, 2, 1, 1, 3, 1]), ("modern-bert", [0, 2, 1, 3, 1])]
)
def test_a_pair_is_joined_as_in_training(architecture, pair):
    own = {"model": "gpt2", "pre": "modern-bert", "tokens": ["<s>", "</s>", "a", "b"], "merges": []}
    own |= {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True, "add_eos_token": True}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    tokenizer = build_tokenizer(metadata | {"general.architecture": architecture})
    assert tokenizer.encode("a", "b").ids == pair
