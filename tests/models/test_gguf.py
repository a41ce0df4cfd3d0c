import json
import pickle
import shutil
from contextlib import closing
from functools import partial
from operator import attrgetter
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.torch import save_file

from engine import LLM, EngineError, SamplingParams
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.reader import Reader
from engine.models.hub.finding import find_checkpoint
from engine.plugin import Config
from tests.support.families import assert_matches, load_eagerly, save_tiny, tiny_llm
from tests.support.gguf_files import write_gguf
from tests.support.models import load_reference, reference_logprobs
from tests.support.steps import score, start
from tests.support.tiny_tokenizer import SPECIAL, VOCAB_SIZE, tokenizer_json

TOKENS = list(range(5, 65))
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 1e3,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GPT_OSS = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "truncate": True,  # As llama.cpp computes it.
}
TEXTS = [
    "Hello, world! I'M sure it's 1234567 or 3.14. camelCase HTTPServer;\n//",
    "  two spaces\n\n\tand a tab \r\n x  12",
    "naïve cafe\u0301 日本語 🙂",
    "<|im_start|>user\nHi<|im_end|>\n",
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("llama"))


def scores(model, **settings):
    with closing(start(model, kv_cache_memory_bytes=1 << 20, dtype="float32", **settings)) as each:
        return score(each, [TOKENS], 16)[0], each.capacity.notes["weights"]


def expected_scores(folder, values):
    reference = load_reference(folder)
    reference.load_state_dict(values, strict=False)
    return reference_logprobs(reference, TOKENS)[np.arange(len(TOKENS) - 1), TOKENS[1:]]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": LLAMA_3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3}}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    ],
)
def test_a_file_gives_the_logprobs_of_the_model_that_it_was_made_from(tmp_path, family, config):
    write_gguf(save_tiny(family, tmp_path, **config), tmp_path / "model.gguf")
    found, _ = scores(tmp_path / "model.gguf")
    np.testing.assert_allclose(found, expected_scores(tmp_path, {}), atol=1e-3)


def test_a_gpt_oss_file_gives_the_logprobs_of_its_model(tmp_path):
    save_tiny("gpt_oss", tmp_path, swiglu_limit=7.0, rope_parameters=GPT_OSS)
    write_gguf(tmp_path, path := tmp_path / "model.gguf")
    with tiny_llm(path) as llm:
        params = SamplingParams(max_tokens=2, logprobs=3, prompt_logprobs=3)
        [output] = llm.generate([TOKENS], params)
    assert_matches(output, load_eagerly(tmp_path))


YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
AS_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
AS_LINEAR = {"rope_type": "linear", "factor": 4.0}
UNREAD = {"yarn_beta_fast": 2.0, "yarn_beta_slow": 0.1, "yarn_ext_factor": 0.5}
UNREAD |= {"yarn_log_multiplier": 0.1, "yarn_truncate": False}
# The keys under rope.scaling; what llama.cpp makes of them, in transformers' terms; and the factor
# on the cosines and sines.
ROPES = {
    "yarn_attn_factor": (YARN | {"yarn_attn_factor": 0.878}, AS_YARN, 1.1386),
    "other yarn keys": (YARN | UNREAD, AS_YARN, 1.1386),
    "attn_factor, yarn": (YARN | {"attn_factor": 0.5}, AS_YARN, 0.5693),
    "attn_factor, linear": ({"factor": 4.0, "attn_factor": 1.25}, AS_LINEAR, 1.25),
    "attn_factor alone": ({"attn_factor": 1.25}, {}, 1.25),
    "yarn with no factor": ({"type": "yarn", "original_context_length": 64}, {}, 1),
    "a factor of 0": ({"type": "linear", "factor": 0.0}, {}, 1),
    "no scaling": ({"type": "none", "factor": 4.0}, {}, 1),
    "the old key": ({"scale_linear": 4.0}, AS_LINEAR, 1),
    "both keys": ({"factor": 4.0, "scale_linear": 2.0}, AS_LINEAR, 1),
}


def adding(prefix, keys):
    def add(writer):
        for key, value in keys.items():
            name = "llama.rope.scale_linear" if key == "scale_linear" else prefix + key
            kind = gguf.GGUFValueType.get_type(value)
            unsigned = key == "original_context_length"
            writer.add_key_value(name, value, gguf.GGUFValueType.UINT32 if unsigned else kind)

    return add


@pytest.mark.parametrize("case", ROPES)
def test_rope_keys_mean_what_they_do_to_llama_cpp(llama, tmp_path, case):
    keys, meaning, gain = ROPES[case]
    write_gguf(llama, path := tmp_path / "model.gguf", more=adding("llama.rope.scaling.", keys))
    rope = {"rope_type": "default", "rope_theta": 1e4} | meaning
    reference = load_reference(save_tiny("llama", tmp_path, rope_parameters=rope))
    reference.model.rotary_emb.attention_scaling = gain
    expected = reference_logprobs(reference, TOKENS)[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    np.testing.assert_allclose(scores(path)[0], expected, atol=1e-3)
    note = find_checkpoint(Config(str(path))).notes.get("RoPE", "")
    assert [key for key in keys if f".{key}" in note] == [key for key in keys if "yarn_" in key]


@pytest.mark.parametrize(
    ("keys", "changes", "note"),
    [
        (
            {},
            {},
            "temperature 0.8, top_k 40, top_p 0.95, min_p 0.05, repetition_penalty 1.0 "
            "(llama.cpp's defaults)",
        ),
        (
            {"temp": 1.7, "top_k": -1, "mirostat": 2},
            {"temperature": 1.7, "top_k": 0},
            "temperature 1.7, top_k 0 (the file's); top_p 0.95, min_p 0.05, repetition_penalty 1.0 "
            "(llama.cpp's defaults); mirostat (in the file, but not implemented)",
        ),
    ],
)
def test_sampling_that_a_file_leaves_open_is_llama_cpps(llama, tmp_path, keys, changes, note):
    write_gguf(llama, path := tmp_path / "model.gguf", more=adding("general.sampling.", keys))
    spelt_out = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05} | changes
    unfiltered = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    with tiny_llm(path) as llm:
        params = partial(SamplingParams, max_tokens=60, seed=1, ignore_eos=True)
        default, same, other = (
            llm.generate([TOKENS], params(**given))[0].outputs[0].token_ids
            for given in ({}, spelt_out, unfiltered)
        )
        assert llm.notes["sampling"] == note
    assert default == same != other


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "MXFP4"])
def test_tensors_have_the_values_that_gguf_gives(llama, tmp_path, kind):
    values = write_gguf(llama, path := tmp_path / "model.gguf", kind)
    sources = find_checkpoint(Config(str(path))).sources()
    assert sources.keys() == values.keys()
    for name, expected in values.items():
        assert torch.equal(Reader(sources, path)(name, expected.shape).float(), expected), name


def test_nvfp4_is_multiplied_by_the_scales_beside_it(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 3, "moe_intermediate_size": 64}
    folder = save_tiny("qwen3_moe", tmp_path, **sizes, mlp_only_layers=[])
    scales = {"attn_k.scale": [0.5], "ffn_up_exps.scale": [2, 3, 4], "attn_q.input_scale": [9]}

    def more(writer):
        for name, values in (scales | {"attn_v.v_scale": [7]}).items():
            writer.add_tensor(f"blk.0.{name}", np.float32(values))

    kinds = dict.fromkeys(("q_proj.weight", "k_proj.weight", "up_proj.weight"), "NVFP4")
    values = write_gguf(folder, path := tmp_path / "model.gguf", kinds=kinds, more=more)
    values["model.layers.0.self_attn.k_proj.weight"] *= 0.5
    for expert, scale in enumerate(scales["ffn_up_exps.scale"]):
        values[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"] *= scale
    sources = find_checkpoint(Config(str(path))).sources()
    assert sources.keys() == values.keys()
    assert all(torch.equal(sources[name].tensor(), each) for name, each in values.items())

    scales["ffn_up_exps.scale"] = [2, 3]
    write_gguf(folder, path, kinds=kinds, more=more)
    with pytest.raises(EngineError, match=r"ffn_up_exps.scale as F32 \[2\]"):
        start(path)


def test_a_file_that_was_replaced_in_deep_sleep_is_read_afresh(llama, tmp_path):
    def reply(llm):
        [output] = llm.generate([TOKENS], SamplingParams(max_tokens=2, temperature=0, logprobs=1))
        return output.outputs

    write_gguf(llama, path := tmp_path / "model.gguf")
    with tiny_llm(path) as llm:
        expected = reply(llm)
        llm.sleep(2)
        write_gguf(llama, path, more=lambda writer: writer.add_rope_freq_base(77))
        with pytest.raises(EngineError, match="a model with another rope_parameters"):
            llm.wake_up()
        write_gguf(llama, path, more=lambda writer: writer.add_name("moves the tensors" * 9))
        llm.wake_up()
        assert reply(llm) == expected


def test_a_file_that_cannot_be_mapped_is_not_called_damaged(llama, tmp_path, monkeypatch):
    write_gguf(llama, path := tmp_path / "model.gguf")
    read = Reader(find_checkpoint(Config(str(path))).sources(), path)
    monkeypatch.setattr("mmap.mmap", Mock(side_effect=OSError(12, "Cannot allocate memory")))
    with pytest.raises(EngineError, match=r"refused to map .*Cannot allocate memory"):
        read("model.norm.weight", (64,))


def test_a_file_that_mixes_types_is_computed_from_as_stored(tmp_path):
    folder = save_tiny("llama", tmp_path, hidden_size=256, num_hidden_layers=1)
    kinds = {"lm_head.weight": "Q6_K", "v_proj.weight": "Q8_0", "down_proj.weight": "Q5_0"}
    values = write_gguf(folder, tmp_path / "model.gguf", "Q4_0", kinds=kinds)
    found, note = scores(tmp_path / "model.gguf")
    assert note.endswith("of Q4_0 and Q5_0 and Q6_K and Q8_0 (as stored)")
    assert np.abs(found - expected_scores(folder, values)).mean() < 0.1


def test_experts_whose_gate_and_up_differ_in_type_are_too(tmp_path):
    folder = save_tiny("qwen3_moe", tmp_path, mlp_only_layers=[], norm_topk_prob=True)
    kinds = {"gate.weight": "F32", "up_proj.weight": "Q5_0"}
    values = write_gguf(folder, tmp_path / "model.gguf", "Q8_0", kinds=kinds)
    found, note = scores(tmp_path / "model.gguf")
    assert note.endswith("of Q5_0 and Q8_0 (as stored)")
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    assert np.abs(found - expected_scores(folder, {})).mean() < 0.05


@pytest.mark.slow
def test_workers_share_out_the_integers(llama, tmp_path):
    write_gguf(llama, path := tmp_path / "model.gguf", "Q4_0")
    (whole, _), (shared, note) = scores(path), scores(path, tensor_parallel_size=2)
    assert note.endswith("of Q4_0 (as stored)")
    np.testing.assert_allclose(shared, whole, atol=0.05)


def test_a_split_model_is_found_by_any_file_or_by_its_quantisation(llama, tmp_path):
    write_gguf(llama, tmp_path / "tiny.Q4_0.gguf", "Q4_0")
    write_gguf(llama, tmp_path / "tiny-F32.gguf", split_max_tensors=12)
    first, second = sorted(tmp_path.glob("*F32*"))
    np.testing.assert_allclose(scores(second)[0], scores(llama)[0], atol=1e-5)
    checkpoint = pickle.loads(pickle.dumps(find_checkpoint(Config(f" {tmp_path}:f32 "))))
    assert checkpoint.weight_files() == [first, second]

    for model, message in [
        (f"{tmp_path}:Q8_0", "no GGUF models whose names end in 'Q8_0'.*F32, Q4_0"),
        (tmp_path, r"Give a file: .*\.gguf"),
        (tmp_path / "absent.gguf", "absent.gguf cannot be read"),
        (shutil.copy(first, tmp_path / "sha256-1234"), "is one of 2 files"),
        (second.unlink() or first, f"{second.name} cannot be read"),
    ]:
        with pytest.raises(EngineError, match=message):
            start(model)


def test_a_hub_file_is_fetched_once(llama, tmp_path, monkeypatch):
    repo = tmp_path / "models--some--model"
    (snapshot := repo / "snapshots" / ("0" * 40)).mkdir(parents=True)

    def download(name, file, **_):
        (repo / "refs").mkdir()
        (repo / "refs" / "main").write_text(snapshot.name)
        write_gguf(llama, snapshot / file, "Q4_0")
        return snapshot / file

    files = ["README.md", "m-Q4_0.gguf", "m-IQ4_0.gguf", "m-Q4_0_8_8.gguf", "mmproj-Q4_0.gguf"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name, revision: files)
    for _ in range(2):
        config = Config("some/model:Q4_0", limit_mm_per_prompt={"image": 0})
        assert find_checkpoint(config).folder == snapshot / "m-Q4_0.gguf"
        files.clear()


@pytest.mark.parametrize("kept", [0, 3, 20, 200, 1200, 20_000, -40])
def test_a_truncated_file_is_named(llama, tmp_path, kept):
    write_gguf(llama, path := tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(EngineError, match=r"model\.gguf is truncated or damaged"):
        start(path)


def test_damage_to_the_header_raises_nothing_but_engine_errors(llama, tmp_path):
    write_gguf(llama, path := tmp_path / "model.gguf", "Q4_0")
    data, refused = path.read_bytes(), 0
    for at in range(0, 700, 3):
        path.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
        try:
            _ = find_checkpoint(Config(str(path))).hf_config
        except EngineError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (lambda w: w.add_string("general.architecture", "gemma"), "the architecture 'gemma'"),
        (lambda w: w.add_expert_count(8), "no num_experts_per_tok"),
        (lambda w: w.add_rope_dimension_count(8), "partial_rotary_factor = 0.5"),
        (lambda w: w.add_float32("llama.rope.novel", 0.1), "the setting rope.novel"),
        (lambda w: w.add_string("llama.rope.scaling.type", "longrope"), "type = 'longrope'"),
        (lambda w: w.add_tensor("blk.0.novel.weight", np.ones(4, "f")), "blk.0.novel.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(llama, tmp_path, more, message):
    write_gguf(llama, tmp_path / "model.gguf", more=more)
    with pytest.raises(EngineError, match=message):
        start(tmp_path / "model.gguf")


def with_vocabulary(llama, path, kind, tokens, special, more):
    def add(writer):
        writer.add_tokenizer_model(kind)
        writer.add_token_list(tokens)
        writer.add_token_types([special.get(token, gguf.TokenType.NORMAL) for token in tokens])
        more(writer)

    write_gguf(llama, path, more=add)
    return path


def byte_level(llama, path, pre, size):
    """With the tiny tokenizer's first `size` tokens. Also returns its vocabulary and merges."""
    model = json.loads(tokenizer_json())["model"]
    vocabulary = {text: token for text, token in model["vocab"].items() if token < size}
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = [(a, b) for a, b in pairs if a + b in vocabulary]
    tokens = sorted(vocabulary, key=vocabulary.get)

    def more(writer):
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")

    special = dict.fromkeys(SPECIAL, gguf.TokenType.CONTROL)
    return with_vocabulary(llama, path, "gpt2", tokens, special, more), vocabulary, merges


@pytest.mark.parametrize("pre", ["smollm", "qwen2", "llama-bpe", "tekken", "gpt-4o"])
def test_a_byte_level_tokenizer_splits_as_the_original_does(llama, tmp_path, pre):
    from transformers import Qwen2Tokenizer
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.integrations.gguf.gguf_tokenizer_mapping import _GPT4O_SPLIT, _TEKKEN_SPLIT

    patterns = {"llama-bpe": TikTokenConverter().pattern, "tekken": _TEKKEN_SPLIT}
    patterns["gpt-4o"] = _GPT4O_SPLIT
    path, vocabulary, merges = byte_level(llama, tmp_path / "model.gguf", pre, VOCAB_SIZE)
    original = tokenizers.Tokenizer.from_str(tokenizer_json())
    original.model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=pre in patterns)
    if pre == "qwen2":
        qwen = Qwen2Tokenizer(vocabulary, merges).backend_tokenizer
        original.normalizer, original.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
    if pre in patterns:
        steps = tokenizers.pre_tokenizers
        words = steps.Split(tokenizers.Regex(patterns[pre]), "isolated")
        original.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
    checkpoint = find_checkpoint(Config(str(path)))
    ours, splitter = ModelTokenizer(checkpoint), checkpoint.tokenizer().pre_tokenizer
    for text in TEXTS:
        ids = original.encode(text).ids
        assert splitter.pre_tokenize_str(text) == original.pre_tokenizer.pre_tokenize_str(text)
        assert ours.encode(text, add_special_tokens=False) == ids
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids)
    assert (ours.encode("a")[0] == 1) == (pre in ("llama-bpe", "tekken"))


def test_a_sentencepiece_tokenizer_splits_as_sentencepiece_does(llama, tmp_path):
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    import this  # isort: skip

    lines = this.s.splitlines()
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = SentencePieceProcessor(str(tmp_path / "pieces.model"))
    tokens = original.id_to_piece(list(range(450)))
    kinds = gguf.TokenType
    special = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    special |= dict.fromkeys(tokens[3:259], kinds.BYTE)

    def more(writer):
        writer.add_token_scores(original.get_score(list(range(450))))
        writer.add_bos_token_id(1)

    path = with_vocabulary(llama, tmp_path / "model.gguf", "llama", tokens, special, more)
    ours = ModelTokenizer(find_checkpoint(Config(str(path))))
    for text in [*filter(None, lines), *TEXTS]:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def test_a_wordpiece_tokenizer_splits_as_berts_does(llama, tmp_path):
    from tokenizers.implementations import BertWordPieceTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "hello", "world", "wor", "##ld", "##s", "!", "]"]
    stored = [w if w[0] == "[" else w[2:] if w[0] == "#" else f"▁{w}" for w in words]
    special = dict.fromkeys(words[:4], gguf.TokenType.CONTROL)
    path = with_vocabulary(llama, tmp_path / "m.gguf", "bert", stored, special, lambda _: None)
    original = BertWordPieceTokenizer({word: token for token, word in enumerate(words)})
    texts = "Héllo WORLDS! ] unknown", "wors [SEP]"
    ours = find_checkpoint(Config(str(path))).tokenizer().encode(*texts)
    assert (ours.ids, ours.type_ids) == attrgetter("ids", "type_ids")(original.encode(*texts))


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("deepseek-v3", ["It", "'s", " ", "123", "4", "日本語", " camelCase", "(x", ")\n"]),
        ("kimi-k2", ["It's", " ", "123", "4", "日本語", " camel", "Case", "(x", ")\n"]),
        ("falcon", ["It", "'", "s", " ", "123", "4", "日本語", " camelCase", "(", "x", ")", "\n"]),
        ("refact", ["It", "'s", " ", *"1234", "日本語", " camelCase", "(", "x", ")", "\n"]),
    ],
)
def test_other_pre_tokenizers_cut_words_their_own_way(llama, tmp_path, pre, words):
    path, *_ = byte_level(llama, tmp_path / "model.gguf", pre, 300)
    text, splitter = "".join(words), find_checkpoint(Config(str(path))).tokenizer().pre_tokenizer
    assert [text[slice(*span)] for _, span in splitter.pre_tokenize_str(text)] == words


def test_chat_uses_the_files_own_template_and_tokens(llama, tmp_path):
    path, vocabulary, _ = byte_level(llama, tmp_path / "model.gguf", "smollm", 300)
    (tmp_path / "chat_template.jinja").write_text("Another model's.")
    with LLM(path, platform="cpu", kv_cache_memory_bytes=1 << 20) as llm:
        [reply] = llm.chat([{"role": "user", "content": "x"}])
    assert reply.prompt_token_ids == [1, vocabulary["x"], 2]


def test_an_unknown_pre_tokenizer_is_refused_by_name(llama, tmp_path):
    path, *_ = byte_level(llama, tmp_path / "model.gguf", "novel", 300)
    with pytest.raises(EngineError, match=r"the pre-tokenizer 'novel'.*--skip-tokenizer-init"):
        ModelTokenizer(find_checkpoint(Config(str(path))))


def test_listed_merges_count_where_scores_say_nothing_and_padding_spells_nothing(llama, tmp_path):
    def more(writer):
        writer.add_token_scores([-1000.0] * 6)
        writer.add_token_merges(["▁ a", "▁ ▁"])

    tokens, special = ["▁▁", "▁a", "▁", "a", "b", "[PAD5]"], {"[PAD5]": gguf.TokenType.UNUSED}
    path = with_vocabulary(llama, tmp_path / "model.gguf", "llama", tokens, special, more)
    ours = ModelTokenizer(find_checkpoint(Config(str(path))))
    assert ours.encode(" a") == [2, 1]
    assert (ours.token_bytes(5), ours.decode([4, 5])) == (b"", "b")


def test_a_draft_file_with_other_tokens_is_refused(llama, tmp_path):
    def write(name, tokens):
        return with_vocabulary(
            llama, tmp_path / name, "llama", tokens, {}, lambda w: w.add_token_scores([0.0, -1.0])
        )

    draft = {"model": str(write("draft.gguf", ["a", "c"])), "num_speculative_tokens": 2}
    with pytest.raises(EngineError, match="token 1 is 'c', not 'b'"):
        start(write("model.gguf", ["a", "b"]), speculative_config=draft)
