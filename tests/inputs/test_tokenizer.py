import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import EngineError, StructuredOutputsParams
from engine.grammar.masks import GrammarCompiler
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.checkpoint import Checkpoint
from tests.support.tiny_tokenizer import VOCAB_SIZE, save_tiny_tokenizer
from tests.support.vocabularies import KINDS

TEXTS = [
    "Hello, world!  Two spaces,\ta tab\r\nand 1234567 digits.",
    "def f(x):\n    return x ** 2  # naïve 平方 😀",
    "<|im_start|>user\nhi<|im_end|>\n",
    "Sums:  12 +\n\n  34",
]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    backend = KINDS["sentencepiece"]()
    backend.enable_truncation(3)
    folder = tmp_path_factory.mktemp("sentencepiece")
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8-sig")
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": {"content": "<s>"}}))
    return ModelTokenizer(Checkpoint(folder))


@pytest.mark.parametrize("text", TEXTS)
def test_encoding_and_decoding_equal_transformers(tokenizer, hf_tokenizer, text):
    ids = tokenizer.encode(text)
    assert ids == hf_tokenizer.encode(text)
    for skip in (False, True):
        assert tokenizer.decode(ids, skip) == hf_tokenizer.decode(ids, skip_special_tokens=skip)


@given(st.lists(st.integers(0, VOCAB_SIZE)))
def test_the_bytes_of_any_tokens_spell_their_text(tokenizer, ids):
    spelt = b"".join(map(tokenizer.token_bytes, ids))
    assert spelt.decode(errors="replace") == tokenizer.decode(ids)


@given(st.text("ab é\n😀", min_size=1))
def test_sentencepiece_tokens_keep_their_spaces_and_bytes(sentencepiece, text):
    ids = sentencepiece.encode(text, add_special_tokens=False)
    assert b"".join(map(sentencepiece.token_bytes, ids)) == f" {text}".encode()


def test_a_grammar_forces_no_stray_space_from_a_sentencepiece_tokenizer(sentencepiece):
    compiler = GrammarCompiler(sentencepiece, 270, [1])
    grammar, text, done = compiler.compile(StructuredOutputsParams(regex="ab aé")), b"", False
    while not done:
        while not grammar.ready():
            time.sleep(0.001)
        token = max(t for t in range(270) if grammar.mask[t // 32] >> t % 32 & 1)
        text, done = text + sentencepiece.token_bytes(token), grammar.advance(token)
    assert text.decode() == "ab aé"


@pytest.mark.parametrize("text", ["ab", "<s>ab"])
def test_there_is_exactly_one_bos(sentencepiece, text):
    assert sentencepiece.encode(text) == [0, *sentencepiece.encode("ab", False)]


def test_an_id_in_the_padding_of_a_vocabulary_spells_nothing(tokenizer):
    assert tokenizer.token_bytes(50_000) == b""


@pytest.mark.parametrize(("content", "fix"), [(None, "--skip-tokenizer-init"), ('{"a', "Mend")])
def test_a_missing_or_cut_file_is_named(tmp_path, content, fix):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(EngineError, match=rf"tokenizer\.json.*{re.escape(fix)}"):
        ModelTokenizer(Checkpoint(tmp_path))


def listed(content, **flags):
    return {"content": content, "special": False, "normalized": False, **flags}


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens_decoder": {"1025": listed("<end>", special=True), "1024": listed("<mark>")}},
        {"added_tokens_decoder": {"1024": listed("<mark>", lstrip=True, rstrip=True)}},
        {"added_tokens_decoder": {"2": listed("<|im_end|>", special=True, rstrip=True)}},
        {"additional_special_tokens": ["<end>"], "pad_token": "<mark>"},
        {"extra_special_tokens": ["<mark>", "<end>"]},
        {"extra_special_tokens": {"image_token": "<mark>"}, "boi_token": "<end>"},
        {"added_tokens.json": {"<end>": 1025, "<mark>": 1024}, "sep_token": "<end>"},
        {"special_tokens_map.json": {"mask_token": listed("<mark>", lstrip=True)}},
    ],
    ids=lambda files: next(iter(files)),
)
def test_tokens_listed_beside_the_tokenizer_get_transformers_ids(tmp_path, files):
    from transformers import AutoTokenizer

    save_tiny_tokenizer(tmp_path, **{k: v for k, v in files.items() if not k.endswith(".json")})
    text = "a<mark>b <mark> c<end><|im_end|> d"
    for name in filter(lambda name: name.endswith(".json"), files):
        (tmp_path / name).write_text(json.dumps(files[name]))
    ours, theirs = ModelTokenizer(Checkpoint(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    ids = ours.encode(text)
    assert ids == theirs.encode(text) != KINDS["byte-level"](added=()).encode(text).ids
    assert ours.decode(ids, True) == theirs.decode(ids, skip_special_tokens=True)


def test_a_malformed_list_of_tokens_is_named(tmp_path):
    save_tiny_tokenizer(tmp_path, added_tokens_decoder=["<mark>"])
    with pytest.raises(EngineError, match=r"tokenizer_config\.json.*Mend"):
        ModelTokenizer(Checkpoint(tmp_path))
