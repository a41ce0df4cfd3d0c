import json
import re
import time

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors

from engine import EngineError, StructuredOutputsParams
from engine.frontend import ModelTokenizer
from engine.frontend.grammar_masks import GrammarCompiler
from engine.models.checkpoints.checkpoint import Checkpoint

TEXTS = [
    "Hello, world!  Two spaces,\ta tab\r\nand 1234567 digits.",
    "def f(x):\n    return x ** 2  # naïve 平方 😀",
    "<|im_start|>user\nhi<|im_end|>\n",
    "Sums:  12 +\n\n  34",
]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Laid out as Llama 2's is: a BOS, "▁" for a space, and bytes for whatever else."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True)
    )
    backend.add_special_tokens(["<s>", "</s>"])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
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


@given(st.lists(st.integers(0, 49151) | st.integers(0, 300)))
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


def test_a_quoted_special_token_is_spelt_out_with_no_space_added(sentencepiece):
    ids = sentencepiece.encode(sentencepiece.quote("a<s>b</s>"), add_special_tokens=False)
    assert sentencepiece.special_ids.isdisjoint(ids)
    assert sentencepiece.decode(ids) == "a<s>b</s>"
