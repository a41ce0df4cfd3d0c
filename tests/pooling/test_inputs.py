"""What a pooling model takes and refuses, in its files and in requests."""

import asyncio
import json
import shutil

import pytest
import tokenizers

from engine import LLM, AsyncLLM, EngineError, PoolingParams
from engine.api import RequestError
from engine.inputs.pooling_tokens import tokenize_texts
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import model_spec
from tests.support.pooling import TEXTS, embeddings, save_tiny, write_modules

MEAN = {"pooling_mode": "mean"}
ELECTRA = {"model_type": "electra", "architectures": ["ElectraForMaskedLM"]}
OWN_CODE = {
    "model_type": "qwen2",
    "architectures": ["Qwen2Model"],
    "auto_map": {"AutoModel": "a.B"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("bert"), "BertModel")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as llm:
        yield llm


def test_truncation_is_the_tokenizers_librarys(folder):
    ours = ModelTokenizer(Checkpoint(folder))
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.no_padding()
    words = [" ".join(map(str, range(count))) for count in (1, 3, 6, 7, 30)]
    texts = [*words, *((first, second) for first in words for second in words)]
    for limit in (5, 12, 13):
        theirs.enable_truncation(limit)
        for text, tokens in zip(texts, tokenize_texts(ours, texts, True, limit, True), strict=True):
            expected = theirs.encode(text) if isinstance(text, str) else theirs.encode(*text)
            assert tokens.ids == expected.ids
            assert tokens.types == (None if isinstance(text, str) else expected.type_ids)


def test_an_input_may_fill_the_context_and_no_more(llm):
    assert len(llm.embed("a " * 64)[0].prompt_token_ids) == llm.max_model_len == 66
    for long in ("a " * 65, "a " * 3_000_000, [1037] * 67):
        with pytest.raises(RequestError, match=r"Input 1 .* 66 tokens.*truncate_prompt_tokens"):
            llm.embed(["fine", long])
    [cut] = llm.embed(" " * 9000 + "a " * 3_000_000, truncate_prompt_tokens=5)
    assert cut.prompt_token_ids == [101, 1037, 1037, 1037, 102]


def test_token_ids_and_no_inputs(llm):
    [text] = llm.embed(TEXTS[0])
    assert embeddings(llm.embed(text.prompt_token_ids)) == embeddings([text])
    assert llm.embed([]) == llm.score("query", []) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("Hi"), "makes embeddings, and cannot generate"),
        (lambda llm: llm.chat([{"role": "user", "content": "Hi"}]), "cannot generate"),
        (lambda llm: llm.classify("Hi"), "cannot classify"),
        (lambda llm: llm.embed([[]]), "Input 0 is empty"),
        (lambda llm: llm.embed([30522]), "vocabulary"),
        (lambda llm: llm.embed("\ud800"), "surrogate"),
        (lambda llm: llm.embed("a b c", truncate_prompt_tokens=2), "special tokens"),
        (lambda llm: llm.embed("Hi", truncate_prompt_tokens=0), "above 0, or -1"),
        (lambda llm: llm.embed("Hi", truncate_prompt_tokens=67), "at most 66"),
        (lambda llm: llm.embed("Hi", pooling_params=PoolingParams(dimensions=33)), "at most 32"),
        (lambda llm: llm.embed("Hi", pooling_params=PoolingParams(prompt_name="q")), "named 'q'"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "2 queries and 1 documents"),
        (lambda llm: llm.score("a", [1]), "must be strings"),
    ],
)
def test_a_bad_request_is_refused_by_name(llm, call, message):
    with pytest.raises(RequestError, match=message):
        call(llm)


def test_cancelling_a_call_frees_its_work(folder):
    async def main():
        async with AsyncLLM(folder, max_num_seqs=1) as llm:
            task = asyncio.create_task(llm.embed(["text"] * 5000))
            while not llm.stats().steps:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
            assert len(await llm.embed(TEXTS)) == len(TEXTS)
            assert llm.stats().finished["abort"] > 0
            assert llm.stats().waiting == llm.stats().kv_blocks_used == 0

    asyncio.run(main())


@pytest.mark.parametrize(
    ("modules", "files", "message"),
    [
        ({"Pooling": MEAN, "LSTM": {}}, {}, "LSTM as module 2"),
        ({"Pooling": MEAN, "Normalize": {}, "Dense": {}}, {}, "Dense as module 3"),
        ({}, {}, "no Pooling module"),
        ({"Pooling": {"pooling_mode": "median"}}, {}, "pooling_mode = 'median'"),
        ({"Pooling": MEAN, "Dense": {"in_features": 9}}, {}, "in_features = 9"),
        ({"Pooling": MEAN, "Dense": {"use_residual": True}}, {}, "use_residual"),
        ({"Pooling": MEAN}, {"sentence_bert_config.json": {"max_seq_length": "9"}}, "max_seq_len"),
        ({"Pooling": MEAN}, {"config.json": {"position_embedding_type": "relative_key"}}, "relat"),
        ({"Pooling": MEAN}, {"config.json": {"architectures": ["BertForMultipleChoice"]}}, "whole"),
        ({"Pooling": MEAN}, {"config.json": ELECTRA}, "ElectraForMaskedLM.*bert, distil"),
        ({"Pooling": MEAN}, {"config.json": OWN_CODE}, "auto_map"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, tmp_path, modules, files, message):
    shutil.copyfile(folder / "config.json", tmp_path / "config.json")
    write_modules(tmp_path, **modules)
    for name, values in files.items():
        (tmp_path / name).write_text(json.dumps(Checkpoint(tmp_path).read_json(name) | values))
    with pytest.raises(EngineError, match=message):
        model_spec(Checkpoint(tmp_path))


def test_the_weights_of_a_dense_module_are_named_if_they_are_missing_or_wrong(folder, tmp_path):
    import torch
    from safetensors.torch import save_file

    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        shutil.copyfile(folder / name, tmp_path / name)
    write_modules(tmp_path, Pooling=MEAN, Dense={"in_features": 32, "out_features": 4})
    with pytest.raises(EngineError, match=r"2_Dense.* is missing.*sentence-transformers"):
        LLM(tmp_path)
    save_file({"linear.weight": torch.ones(5, 32)}, tmp_path / "2_Dense" / "model.safetensors")
    with pytest.raises(EngineError, match=r"2_Dense has shape \[5, 32\]"):
        LLM(tmp_path)
