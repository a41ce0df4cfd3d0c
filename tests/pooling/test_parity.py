"""Embeddings, scores and classes against sentence-transformers and transformers, in float32."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from engine import LLM, PoolingParams
from tests.support.models import real_folder
from tests.support.pooling import (
    CLASSIFIER,
    EMBEDDER,
    MODERN,
    RERANKER,
    TEXTS,
    embeddings,
    save_tiny,
    write_modules,
)

LONG = "Many more words than the model has positions for. " * 70
QUERY = "Was the film any good?"
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
BIASED |= {"classifier_pooling": "mean", "classifier_activation": "silu"}


def load(model, **settings):
    return LLM(model, dtype="float32", **settings)


def reference(folder, **options):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True, **options)


def reference_logits(folder, texts):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    ids = (tokenizer(text, return_tensors="pt").input_ids for text in texts)
    with torch.no_grad():
        return torch.cat([model(each).logits for each in ids])


def test_minilm_matches_sentence_transformers():
    theirs = reference(real_folder(EMBEDDER))
    with load(EMBEDDER) as llm:
        assert (llm.task, llm.max_model_len) == ("embed", 256)
        ours = embeddings(llm.embed([*TEXTS, LONG], truncate_prompt_tokens=-1))
        assert_allclose(ours, theirs.encode([*TEXTS, LONG]), atol=1e-4, rtol=0)
        assert embeddings(llm.embed(TEXTS[1])) == [ours[1]]  # Whatever its neighbours.
        short = embeddings(llm.embed(TEXTS, pooling_params=PoolingParams(dimensions=64)))
        cut = theirs.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
        assert_allclose(short, cut, atol=1e-4, rtol=0)
        scores = [output.outputs.score for output in llm.score(TEXTS[0], TEXTS)]
        assert_allclose(scores, np.array(ours[:-1]) @ ours[0], atol=1e-5)


@pytest.mark.slow
def test_mpnet_matches_sentence_transformers():
    name, texts = "sentence-transformers/all-mpnet-base-v2", [*TEXTS[:2], LONG]
    with load(name) as llm:
        assert "each step replayed in one native call" in llm.notes["kernels"]
        ours = embeddings(llm.embed(texts, truncate_prompt_tokens=-1))
        assert embeddings(llm.embed(texts[1])) == [ours[1]]
    assert_allclose(ours, reference(real_folder(name)).encode(texts), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_modernbert_embeds_long_texts_with_the_keys_of_its_first_release(tmp_path):
    folder = save_tiny(tmp_path, "ModernBertForMaskedLM", **MODERN, max_position_embeddings=600)
    config = json.loads((folder / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 500.0,
        "local_rope_theta": 50.0,
    }
    (folder / "config.json").write_text(json.dumps(config | {"local_attention": 128}))
    write_modules(folder, Pooling={"word_embedding_dimension": 32, "pooling_mode": "mean"})
    with load(folder) as llm:
        assert "each step replayed in one native call" in llm.notes["kernels"]
        ours = embeddings(llm.embed([*TEXTS, LONG], truncate_prompt_tokens=-1))
    assert_allclose(ours, reference(folder).encode([*TEXTS, LONG]), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_reranker_matches_sentence_transformers():
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder(str(real_folder(RERANKER)), device="cpu", local_files_only=True)
    queries, documents = [QUERY] * 5 + [LONG], [*TEXTS[:2], *TEXTS[3:], LONG, TEXTS[0]]
    with load(RERANKER) as llm:
        outputs = llm.score(queries, documents, truncate_prompt_tokens=-1)
    expected = theirs.predict(list(zip(queries, documents, strict=True)))
    assert_allclose([output.outputs.score for output in outputs], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_sentiment_model_matches_transformers():
    logits = reference_logits(real_folder(CLASSIFIER), TEXTS)
    with load(CLASSIFIER) as llm:
        assert llm.labels == ("NEGATIVE", "POSITIVE")
        probs = [output.outputs.probs for output in llm.classify(TEXTS)]
        raw = llm.classify(TEXTS, pooling_params=PoolingParams(use_activation=False))
    assert_allclose(probs, logits.softmax(-1), atol=1e-4, rtol=0)
    assert_allclose([output.outputs.probs for output in raw], logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Bert", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("DistilBert", {}),
        ("Roberta", {"num_labels": 3, "type_vocab_size": 1}),
        ("XLMRoberta", {"num_labels": 1}),
        ("Camembert", {}),
        ("MPNet", {}),
        ("ModernBert", MODERN),
        pytest.param("ModernBert", MODERN | BIASED, marks=pytest.mark.slow),
        ("Llama", {"pad_token_id": 102}),  # Texts end in it, so the token before is pooled.
    ],
)
def test_each_family_classifies_as_transformers_does(tmp_path, family, config):
    folder = save_tiny(tmp_path, f"{family}ForSequenceClassification", **config)
    logits = reference_logits(folder, TEXTS)
    expected = logits.sigmoid() if family in ("Bert", "XLMRoberta") else logits.softmax(-1)
    with load(folder) as llm:
        assert_allclose([each.outputs.probs for each in llm.classify(TEXTS)], expected, atol=1e-5)


@pytest.mark.parametrize("architecture", ["BertModel", "LlamaModel"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_mode_with_a_dense_layer_and_prompts(tmp_path, architecture, include_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    body = Transformer(str(save_tiny(tmp_path / "body", architecture)))
    pooling = Pooling(32, Pooling.POOLING_MODES, include_prompt)
    theirs = SentenceTransformer(
        modules=[body, pooling, Dense(6 * 32, 20), Normalize()],
        prompts={"query": "find this: ", "document": "doc: "},
        default_prompt_name="document",
        device="cpu",
    )
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with load(tmp_path / "saved", max_num_batched_tokens=8) as llm:
        for name in (None, "query"):
            ours = embeddings(llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name=name)))
            assert_allclose(ours, theirs.encode(TEXTS, prompt_name=name, batch_size=1), atol=1e-5)


def test_a_last_token_embedder_is_chunked_and_cached(tmp_path):
    folder = save_tiny(tmp_path, "Qwen3ForCausalLM", num_key_value_heads=1, head_dim=16)
    modes = {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True}
    expected = reference(write_modules(folder, Pooling=modes)).encode(TEXTS, batch_size=1)
    with load(folder, max_num_batched_tokens=16) as llm:
        assert_allclose(embeddings(llm.embed(TEXTS)), expected, atol=1e-4)
        again = llm.embed(TEXTS)
    assert_allclose(embeddings(again), expected, atol=1e-4)
    assert again[3].num_cached_tokens >= 32


def test_lower_case_and_a_pretraining_checkpoint(tmp_path):
    folder = save_tiny(tmp_path, "BertForMaskedLM")
    write_modules(folder, Pooling={"word_embedding_dimension": 32, "pooling_mode_cls_token": True})
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["normalizer"]["lowercase"] = False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.dumps({"do_lower_case": True, "max_seq_length": 20})
    (folder / "sentence_bert_config.json").write_text(settings, encoding="utf-8-sig")
    with load(folder) as llm:
        ours = embeddings(llm.embed([TEXTS[0], TEXTS[3]], truncate_prompt_tokens=-1))
    (folder / "sentence_bert_config.json").write_text(settings)
    assert_allclose(ours, reference(folder).encode([TEXTS[0], TEXTS[3]]), atol=1e-5)
