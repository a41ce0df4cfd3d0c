"""The hub's own client, against a hub of ours."""

import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from engine import SamplingParams
from engine.executor import describe_setup
from engine.models.hub.finding import find_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError
from engine_cpu.device import CpuDevice
from tests.support.families import save_tiny, tiny_llm
from tests.support.gguf_files import write_gguf
from tests.support.hub import local_hub
from tests.support.server import wait_for
from tests.support.tier import save_shrunken

SHARDS = [f"model-{number}-of-3.safetensors" for number in (1, 2, 3)]
WHOLE = ["model.safetensors"]
BERT = {"model_type": "bert", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8}
BERT |= {"num_hidden_layers": 1, "num_attention_heads": 1}
EMBEDDER = {"config.json": json.dumps(BERT).encode(), "model.safetensors": b"weights"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as server:
        yield server


def publish(hub, model, weights, midway=lambda: None):
    """Each weight file holds its own name. The hub calls `midway` after its first byte."""
    files = {name: name.encode() for name in weights}
    files["config.json"] = (model / "config.json").read_bytes()
    if len(weights) > 1:
        index = {"weight_map": dict(zip("abc", weights, strict=True))}
        files["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.publish("a/b", files=files)
    hub.send = lambda name, body, write: (
        write(body[:1]),
        name in weights and midway(),
        write(body[1:]),
    )


def find():
    return find_checkpoint(Config("a/b", skip_tokenizer_init=True))


def parts(folder):
    return list(folder.rglob("*.incomplete"))


def test_every_shard_is_downloaded(hub, tiny_llama):
    publish(hub, tiny_llama, SHARDS)
    assert [file.read_text() for file in find().weight_files()] == SHARDS


@pytest.mark.slow
def test_a_shard_that_fails_is_reported_once(hub, tiny_llama, capfd):
    publish(hub, tiny_llama, SHARDS)
    hub.errors[SHARDS[1]] = "GatedRepo"
    with pytest.raises(EngineError, match="is gated"):
        find()
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("weights", [SHARDS, WHOLE], ids=len)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ended_download_leaves_no_part_of_a_file_or_the_next_one_removes_it(
    hub, tiny_llama, tmp_path, number, weights
):
    begun, over = threading.Event(), threading.Event()
    publish(hub, tiny_llama, weights, lambda: (begun.set(), over.wait()))
    command = ["env", "--default-signal=INT", sys.executable, "-m", "engine", "serve", "a/b"]
    command += ["--skip-tokenizer-init", "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, process_group=0) as process:
        try:
            assert begun.wait(120)
            assert len(parts(tmp_path)) == 1
            os.killpg(process.pid, number)
            log = process.communicate(timeout=60)[1].decode()
        finally:
            over.set()
    assert process.returncode == -number
    assert "Traceback" not in log
    assert len(parts(tmp_path)) == (number == signal.SIGKILL)
    assert [file.read_text() for file in find().weight_files()] == weights
    assert not parts(tmp_path)


def test_a_part_that_another_download_is_writing_is_left(hub, tiny_llama, tmp_path):
    from huggingface_hub import hf_hub_download

    over, big = threading.Event(), {"other.bin": b"another program's"}
    hub.publish("a/b", tiny_llama, big)
    hub.send = lambda name, body, write: (name in big and over.wait(60), write(body))
    other = threading.Thread(target=hf_hub_download, args=["a/b", *big])
    other.start()
    try:
        [theirs] = wait_for(lambda: parts(tmp_path))
        theirs.with_name(f"{'0' * 40}.incomplete").write_text("left by a power cut")
        find()
        assert parts(tmp_path) == [theirs]
    finally:
        over.set()
        other.join()


@pytest.mark.parametrize("mode", ["cls", None])
def test_an_embedder_that_transformers_has_cached_gets_its_pooling_files(hub, mode):
    from huggingface_hub import hf_hub_download

    files = {}
    if mode:
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        modules = [{"path": p, "type": f"sentence_transformers.{k}"} for p, k in kinds.items()]
        files["modules.json"] = json.dumps(modules).encode()
        files["1_Pooling/config.json"] = json.dumps({"pooling_mode": mode}).encode()
    hub.publish("a/b", files=EMBEDDER | files)
    for name in EMBEDDER:
        hf_hub_download("a/b", name)
    assert model_spec(find()).pooling.modes == (mode or "mean",)
    hub.asked.clear()
    assert model_spec(find()).pooling.modes == (mode or "mean",)
    assert not hub.asked


def test_such_an_embedder_starts_offline_once_its_pooling_is_known(hub, monkeypatch):
    from huggingface_hub import hf_hub_download

    commit = hub.publish("a/b", files=EMBEDDER)
    for name in EMBEDDER:
        hf_hub_download("a/b", name)
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(EngineError, match=f"lacks modules.json.*once online.*{commit}"):
            find()
    find()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert model_spec(find()).task == "embed"


def reply(model, **settings):
    with tiny_llm(model, **settings) as llm:
        return llm.generate([[5, 6, 7]], SamplingParams(max_tokens=3, seed=0, logprobs=1))[
            0
        ].outputs


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_model_is_downloaded_once_and_then_starts_without_the_hub(hub, tiny_llama, workers):
    hub.publish("a/b", tiny_llama)
    expected = reply(tiny_llama, pipeline_parallel_size=workers)
    assert reply("a/b", pipeline_parallel_size=workers) == expected
    assert hub.sent.count("model.safetensors") == 1
    hub.asked.clear()
    assert reply("a/b", pipeline_parallel_size=workers) == expected
    assert not hub.asked


UNVERIFIED = {"model_impl": "transformers", "allow_unverified_model": True}
IN_WORKERS = {"distributed_executor_backend": "mp"}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"max_model_len": 2000}, "the model's context is 1,024"),
        ("llama", {"kv_cache_memory_bytes": 2**50}, "of memory is free"),
        ("llama", {"skip_tokenizer_init": False}, "has no tokenizer.json"),
        ("llama", {"attention_backend": "flashmla"}, "cannot serve this model"),
        ("llama", {"speculative_config": {"model": "a/draft"}}, "another vocabulary"),
        ("lfm2", {"speculative_config": {"method": "mtp"}}, "no such layer"),
        ("lfm2", UNVERIFIED, "depends on the tokens beside it"),
        ("xglm", {}, "is not supported"),
        pytest.param(
            "llama", IN_WORKERS | {"max_model_len": 2000}, "1,024", marks=pytest.mark.slow
        ),
        pytest.param("olmo2", {"tensor_parallel_size": 2}, "cannot divide", marks=pytest.mark.slow),
    ],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(
    hub, tmp_path, family, settings, message
):
    hub.publish("a/b", save_shrunken(family, tmp_path / "model"))
    hub.publish("a/draft", save_tiny("llama", tmp_path / "draft", vocab_size=200))
    with pytest.raises(EngineError, match=message):
        tiny_llm("a/b", **settings)
    assert "config.json" in hub.sent
    assert "model.safetensors" not in hub.sent


def test_a_quantisation_that_is_declared_beside_the_config_is_refused_early_too(hub, tiny_llama):
    declared = json.dumps({"quantization": {"quant_algo": "UNHEARD"}}).encode()
    hub.publish("a/b", tiny_llama, {"hf_quant_config.json": declared})
    with pytest.raises(EngineError, match="UNHEARD"):
        tiny_llm("a/b")
    assert "model.safetensors" not in hub.sent


@pytest.mark.parametrize(
    ("files", "template", "message"),
    [
        ({"generation_config.json": b'{"top_p": 7}'}, None, "generation_config.json, `top_p`"),
        ({"chat_template.jinja": b"{% if messages"}, None, "has an error on line 1"),
        ({}, "absent.jinja", "absent.jinja"),
    ],
)
def test_a_bad_template_or_sampling_default_is_refused_early_too(
    hub, tiny_chat_llama, files, template, message
):
    hub.publish("a/b", tiny_chat_llama, files)
    with pytest.raises(EngineError, match=message):
        tiny_llm("a/b", skip_tokenizer_init=False, chat_template=template)
    assert "model.safetensors" not in hub.sent


def test_weights_that_would_not_fit_are_not_downloaded(hub, tiny_llama, monkeypatch):
    hub.publish("a/b", tiny_llama)
    monkeypatch.setattr(CpuDevice, "free_memory", lambda device: 100_000)
    with pytest.raises(EngineError, match="for weights"):
        tiny_llm("a/b", kv_cache_memory_bytes=None)
    assert "model.safetensors" not in hub.sent


@pytest.fixture
def gguf(tmp_path, tiny_llama):
    write_gguf(tiny_llama, path := tmp_path / "m-F32.gguf")
    return path


def test_a_gguf_file_is_judged_by_its_header(hub, gguf, tmp_path):
    other = gguf.read_bytes().replace(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0rwkv6", 1)
    hub.publish("a/b", files={gguf.name: gguf.read_bytes(), "m-Q8_0.gguf": other})
    hub.send = lambda name, body, write: write(body[: len(body) // 2] if name else body)
    with pytest.raises(EngineError, match="the architecture 'rwkv6'"):
        tiny_llm("a/b:Q8_0")
    with pytest.raises(EngineError, match="the model's context is 1,024"):
        tiny_llm("a/b:F32", max_model_len=2000)
    remote, local = (
        describe_setup(Config(each, platform="cpu")) for each in ("a/b:F32", str(gguf))
    )
    assert remote.weight_bytes == local.weight_bytes
    assert not list((tmp_path / "cache").rglob("*.gguf"))


def test_a_gguf_file_that_passes_is_downloaded_and_then_starts_without_the_hub(hub, gguf):
    hub.publish("a/b", files={gguf.name: gguf.read_bytes()})
    assert reply("a/b:F32") == reply(gguf)
    hub.asked.clear()
    assert reply("a/b:F32") == reply(gguf)
    assert not hub.asked


def test_a_gguf_file_with_an_unknown_tensor_is_not_downloaded(hub, gguf, tmp_path):
    other = gguf.read_bytes().replace(b"blk.0.ffn_up.", b"blk.0.ffn_zz.", 1)
    hub.publish("a/b", files={gguf.name: other})
    with pytest.raises(EngineError, match=r"the tensor blk\.0\.ffn_zz\.weight"):
        tiny_llm("a/b:F32")
    assert not list((tmp_path / "cache").rglob("*.gguf"))


def test_a_gguf_file_that_would_not_fit_is_not_downloaded(hub, gguf, tmp_path, monkeypatch):
    hub.publish("a/b", files={gguf.name: gguf.read_bytes()})
    monkeypatch.setattr(CpuDevice, "free_memory", lambda device: 100_000)
    with pytest.raises(EngineError, match=r"needs [\d.]+ [KM]iB for weights.*only 97.7 KiB"):
        tiny_llm("a/b:F32", kv_cache_memory_bytes=None)
    assert not list((tmp_path / "cache").rglob("*.gguf"))


PUBLISHED = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.q5_k_s.GGUF", "m-IQ4_XS.gguf"),
    *("BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "Q2_K/model.gguf"),
    *("m-Q8_0.gguf", "other-Q8_0.gguf", "Q6_K/m-Q6_K-00001-of-00002.gguf"),
    *("mmproj-BF16.gguf", "m-mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "imatrix_unsloth.gguf"),
]


@pytest.fixture
def quantisations(hub):
    hub.publish("a/b", files={name: name.encode() for name in (*PUBLISHED, ".gitattributes")})


def find_text_only(name):
    """To choose an image encoder, headers would be read, and those files have none."""
    return find_checkpoint(Config(name, limit_mm_per_prompt={"image": 0}))


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", PUBLISHED[:1]),
        ("UD-Q4_K_M", PUBLISHED[1:2]),
        ("Q4_K_XL", PUBLISHED[2:3]),
        ("Q5_K_S", PUBLISHED[3:4]),
        ("m-IQ4_XS.gguf", PUBLISHED[4:5]),
        ("bf16", PUBLISHED[5:7]),
        ("Q2_K", PUBLISHED[7:8]),
        ("other-Q8_0", PUBLISHED[9:10]),
    ],
)
def test_a_tag_downloads_only_its_own_files(hub, quantisations, monkeypatch, tag, files):
    found = find_text_only(f"a/b:{tag}").weight_files()
    assert [name for name in hub.sent if name in PUBLISHED] == files
    assert all(path.as_posix().endswith(name) for path, name in zip(found, files, strict=True))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert find_text_only(f"a/b:{tag}").weight_files() == found


def test_a_cached_file_with_a_prefix_does_not_stand_in_for_the_plain_one(quantisations):
    find_text_only("a/b:UD-Q4_K_M")
    assert find_text_only("a/b:Q4_K_M").folder.name == "m-Q4_K_M.gguf"


ALL_TAGS = (
    "BF16, Q2_K/model, Q6_K, IQ4_XS, Q4_K_M, m-Q8_0, UD-Q4_K_M, UD-Q4_K_XL, q5_k_s, other-Q8_0"
)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/b", f"as in a/b:Q4_K_M. It has: {ALL_TAGS}.$"),
        ("a/b:", f"It has: {ALL_TAGS}.$"),
        ("a/b:F16", f"no GGUF models whose names end in 'F16'.* It has: {ALL_TAGS}.$"),
        ("a/b:Q8_0", "2 GGUF models whose names end in 'Q8_0'.* It has: m-Q8_0, other-Q8_0.$"),
        ("a/b:Q6_K", "lacks Q6_K/m-Q6_K-00002-of-00002.gguf"),
    ],
)
def test_a_tag_that_names_no_single_model_gets_a_list(hub, quantisations, name, message):
    with pytest.raises(EngineError, match=message):
        find_checkpoint(Config(name))
    assert not set(hub.sent) & set(PUBLISHED)


def test_a_gguf_repository_with_a_config_gets_the_list_too(hub):
    hub.publish("a/b", files={"config.json": b'{"model_type": "llama"}', "m-Q4_0.gguf": b"-"})
    with pytest.raises(EngineError, match="as in a/b:Q4_0"):
        find()
