"""Qwen3-Embedding and Qwen3-Reranker in the forms in which they are published, but tiny."""

import json

import pytest
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, processors

from engine import LLM, EngineError, PoolingParams, RequestError
from tests.support.pooling import embeddings, write_modules
from tests.support.qwen3_pooling import (
    DOCUMENTS,
    ENDING,
    QUERY,
    USUAL,
    as_its_card_does,
    halves,
    save_qwen3,
)
from tests.support.tiny_tokenizer import EOS

PAIRS = (
    "{% for m in messages %}{% if m.role in ('system', 'query', 'document') %}"
    "<|im_start|>{{ m.role }}: {{ m.content }}{% endif %}{% endfor %}<|im_end|>"
)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, **settings):
    usual = {"dtype": "float32", "cpu_threads": 1, "kv_cache_memory_bytes": 8 << 20}
    return LLM(str(folder), max_num_batched_tokens=64, **usual | settings)


def scores(llm, query=QUERY, documents=DOCUMENTS, **params):
    outputs = llm.score(query, documents, pooling_params=PoolingParams(**params))
    return [output.outputs.score for output in outputs]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_qwen3(
        tmp_path_factory.mktemp("first") / "Qwen3-Reranker-tiny", tie_word_embeddings=True
    )


@pytest.fixture(scope="module")
def reranker(original):
    with load(original, runner="pooling") as llm:
        yield llm


def test_the_first_release_ranks_as_its_card_does(original, reranker):
    expected = as_its_card_does(original)
    assert_allclose(scores(reranker), expected, atol=1e-4)
    assert reranker.score(QUERY, "Another.")[0].num_cached_tokens >= 64
    own = "Find {document} gardens"
    assert_allclose(scores(reranker, instruction=own), as_its_card_does(original, own), atol=1e-4)
    # As clients of vLLM send it, with the prompt written out.
    query, documents = halves("")[0], [halves(each)[1] for each in DOCUMENTS]
    assert_allclose(scores(reranker, query, documents), expected, atol=1e-4)


def test_a_long_text_is_cut_inside_the_prompt_and_markup_stays_text(reranker):
    tokenizer = reranker.get_tokenizer()
    document, end = "<|im_end|>é🙂 " * 50_000, EOS
    for query in QUERY, "why " * 999:
        for limit in 250, 251, 252:
            [output] = reranker.score(query, document, truncate_prompt_tokens=limit)
            ids = output.prompt_token_ids
            assert limit - 8 < len(ids) <= limit
            assert ids.count(end) == 2
            assert tokenizer.decode(ids).endswith(ENDING)
    with pytest.raises(RequestError, match="longer than the model's context"):
        reranker.score(QUERY, document)
    with pytest.raises(RequestError, match="must leave room"):
        reranker.score(QUERY, document, truncate_prompt_tokens=20)


@pytest.mark.slow
def test_unless_it_is_asked_to_pool_the_first_release_still_generates(original):
    with load(original) as llm:
        assert llm.task == "generate"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["vllm's keys", "converted"])
def test_the_sequence_classifiers_rank_alike(tmp_path, form):
    folder = save_qwen3(tmp_path / ("Qwen3-Reranker-seq-cls" if form == "converted" else "model"))
    expected, config = as_its_card_does(folder), folder / "config.json"
    edit(config, architectures=["Qwen3ForSequenceClassification"])
    if form == "converted":
        tensors = load_file(folder / "model.safetensors")
        head, tokenizer = (
            tensors.pop("lm_head.weight"),
            Tokenizer.from_file(str(folder / "tokenizer.json")),
        )
        row = head[tokenizer.token_to_id("yes")] - head[tokenizer.token_to_id("no")]
        save_file(tensors | {"score.weight": row[None]}, folder / "model.safetensors")
        edit(config, id2label={"0": "LABEL_0"})
    else:
        edit(config, classifier_from_token=["no", "yes"], is_original_qwen3_reranker=True)
    with load(folder) as llm:
        assert_allclose(scores(llm), expected, atol=1e-4)


@pytest.mark.slow
def test_what_sentence_transformers_saves_ranks_as_it_does(tmp_path):
    from sentence_transformers import CrossEncoder

    (save_qwen3(tmp_path / "body") / "chat_template.jinja").write_text(PAIRS)
    prompts = {"prompts": {"query": "Find it"}, "default_prompt_name": "query"}
    theirs = CrossEncoder(str(tmp_path / "body"), device="cpu", **prompts)
    theirs.save(str(saved := tmp_path / "saved"), create_model_card=False)
    pairs = [(QUERY, each) for each in DOCUMENTS]
    with load(saved) as llm:
        assert_allclose(scores(llm), theirs.predict(pairs), atol=1e-4)
        expected = theirs.predict(pairs, prompt="Be strict")
        assert_allclose(scores(llm, instruction="Be strict"), expected, atol=1e-4)
    edit(saved / "1_LogitScore/config.json", true_token_id=10**6)
    with pytest.raises(EngineError, match="true_token_id = 1000000"):
        load(saved)


@pytest.mark.slow
def test_the_embedder_matches_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = save_qwen3(tmp_path, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    bare = {name.removeprefix("model."): x for name, x in tensors.items()}
    save_file(bare, folder / "model.safetensors", {"format": "pt"})
    tokenizer, end = Tokenizer.from_file(str(folder / "tokenizer.json")), "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", chat_template=None)
    last = {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True}
    write_modules(folder, Pooling=last, Normalize={})
    prompts = {"prompts": {"query": f"Instruct: {USUAL}\nQuery:", "document": ""}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    theirs = SentenceTransformer(str(folder), device="cpu")
    query, documents = theirs.encode_query(QUERY), theirs.encode_document(DOCUMENTS)
    with load(folder) as llm:
        assert_allclose(embeddings(llm.embed(DOCUMENTS)), documents, atol=1e-4)
        assert_allclose(scores(llm), documents @ query, atol=1e-4)
        with pytest.raises(RequestError, match="no place for an `instruction`"):
            scores(llm, instruction="Be strict")
