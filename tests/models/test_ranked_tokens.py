"""tiktoken.model and tekken.json against tiktoken, which the makers' own tokenizers run on."""

import json
import random
from base64 import b64encode
from functools import cache

import pytest
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from engine import EngineError
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.byte_level import byte_level_alphabet
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.splitting import SPLITTINGS

[KIMI], [TEKKEN] = (SPLITTINGS[name].patterns for name in ("kimi-k2", "tekken"))
PARTS = [
    *(
        "a",
        "aa",
        "b",
        "ab",
        "The",
        "URL",
        "don't",
        "I'LL",
        "é",
        "e\u0301",
        "你好",
        "世",
        "こ",
        "🎉",
    ),
    *(" ", "  ", "\n", "\r\n", "\t", "\xa0", "1", "2345", ".", "/", "!?", "\0"),
]
RESERVED = 30


def texts(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.choices(PARTS, k=draw.randrange(40))) for _ in range(count)]


@cache
def tokens():
    """The bytes, what training makes of them, and one that no merge leads to."""
    trained, alphabet = Tokenizer(models.BPE()), byte_level_alphabet()
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=600, show_progress=False)
    trained.train_from_iterator(texts(0, 300), trainer)
    vocabulary = trained.get_vocab()
    learnt = (bytes(map(alphabet.get, text)) for text in sorted(vocabulary, key=vocabulary.get))
    return [*(bytes([i]) for i in range(256)), b"xyz", *(each for each in learnt if each[1:])]


def reference(pattern, size=None, specials=()):
    ranks = {token: rank for rank, token in enumerate(tokens()[:size])}
    return tiktoken.Encoding(
        "", pat_str=pattern, mergeable_ranks=ranks, special_tokens=dict(specials)
    )


def kimi(folder, edit=str, **settings):
    lines = "".join(f"{b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens()))
    (folder / "tiktoken.model").write_bytes(edit(lines).encode())
    added = {0: ("[BOS]", True), 2: ("<|im_end|>", True), 255: ("<think>", False)}
    listed = {
        len(tokens()) + i: {"content": text, "special": special}
        for i, (text, special) in added.items()
    }
    usual = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": listed}
    usual |= {"bos_token": "[BOS]", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return ModelTokenizer(Checkpoint(folder))


def tekken(folder, size=500, **changes):
    config = {"default_vocab_size": RESERVED + size, "default_num_special_tokens": RESERVED}
    vocab = [{"rank": i, "token_bytes": b64encode(t).decode()} for i, t in enumerate(tokens())]
    file = {"config": config | {"pattern": TEKKEN}, "vocab": vocab} | changes
    (folder / "tekken.json").write_text(json.dumps(file))
    return ModelTokenizer(Checkpoint(folder))


def test_kimis_file_gives_tiktokens_ids(tmp_path):
    first, ours = len(tokens()), kimi(tmp_path)
    specials = {"<|im_end|>": 2, "<think>": 255, f"<|reserved_token_{first + 1}|>": 1}
    theirs = reference(KIMI, specials={text: first + i for text, i in specials.items()})
    for text in (*texts(1, 300), "xyz", "axyz", " a".join(specials)):
        ids = theirs.encode(text, allowed_special="all")
        assert ours.encode(text) == ids
        assert ours.decode(ids) == text
    assert [ours.token_bytes(i) for i in range(first)] == tokens()
    assert ours.eos_id == first + 2
    assert ours.decode([first + 2, first + 255], skip_special_tokens=True) == "<think>"


def test_tekken_has_its_special_tokens_first_and_only_as_many_as_the_model(tmp_path):
    ours, theirs = tekken(tmp_path), reference(TEKKEN, 500)
    for text in (*texts(2, 300), "xyz"):
        ids = [RESERVED + rank for rank in theirs.encode(text)]
        assert ours.encode(text) == [1, *ids]
        assert ours.decode(ids) == text
    assert ours.encode("<s>[INST][TOOL_CONTENT]<SPECIAL_20>") == [1, 3, 19, 20]
    assert (ours.eos_id, ours.special_ids) == (2, set(range(RESERVED)))


def test_a_newer_tekken_file_names_its_special_tokens(tmp_path):
    listed = [{"rank": i, "token_str": t} for i, t in enumerate(("<unk>", "<s>", "</s>", "[X]"))]
    assert tekken(tmp_path, special_tokens=listed).encode("[X]<SPECIAL_4>") == [1, 3, 4]


def test_a_file_that_windows_saved_is_read(tmp_path):
    saved = kimi(tmp_path, lambda lines: "\ufeff" + lines.replace("\n", " \r\n") + "\r\n")
    [text] = texts(3, 1)
    assert saved.encode(text) == reference(KIMI).encode(text)


@pytest.mark.parametrize(
    ("save", "changes", "message"),
    [
        (kimi, {"tokenizer_class": "QWenTokenizer"}, "tokenizer_class 'QWenTokenizer'"),
        (kimi, {"edit": lambda lines: lines[lines.index("\n") :]}, "ranks do not count up"),
        (kimi, {"edit": lambda lines: lines.replace("AA==", "AQ==", 1)}, "a token twice"),
        (kimi, {"edit": lambda _: "version https://git-lfs.github.com/spec/v1"}, "line 1 is not"),
        (kimi, {"added_tokens_decoder": {10**9: {"content": "x"}}}, "added_tokens_decoder"),
        (tekken, {"size": 10**9}, "do not fit the sizes"),
        (tekken, {"config": {}}, "lacks 'default_num_special_tokens'"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, save, changes, message):
    with pytest.raises(EngineError, match=message):
        save(tmp_path, **changes)
