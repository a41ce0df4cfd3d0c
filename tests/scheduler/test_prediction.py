"""Multi-token prediction, against transformers' own layers."""

import json

import pytest
from safetensors.torch import load_file

from engine import SamplingParams
from engine.plugin import EngineError
from engine.scheduler.speculation import Speculator
from tests.support.families import save_tiny, tiny_llm
from tests.support.gguf_families import convert
from tests.support.predictors import LAYERS, NARROW, Checkpoint

pytestmark = pytest.mark.usefixtures("untimed_guesses")

OFF, MTP = {"method": "none"}, {"method": "mtp"}
TWO = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)

SLOW = ("qwen3_next", "qwen3_5_moe_text", "deepseek_v3", "deepseek_v32", "glm4_moe")
FAMILIES = ["qwen3_5_text", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


@pytest.fixture(scope="module", params=FAMILIES)
def checkpoint(request, tmp_path_factory):
    return Checkpoint(request.param, tmp_path_factory.mktemp("predicts"))


def test_guesses_are_those_of_transformers_layers(checkpoint, monkeypatch):
    proposals, verify = [], Speculator.verify

    def watched(self, step, drawn):
        size = self._kv._size
        proposals.extend((list(seq.tokens), seq.proposal, size) for seq, _ in step.proposals)
        verify(self, step, drawn)

    monkeypatch.setattr(Speculator, "verify", watched)
    monkeypatch.setattr("engine.scheduler.speculation.look_up", lambda *_: [])
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logit_bias=NARROW)
    with tiny_llm(checkpoint.folder, max_num_batched_tokens=37, max_model_len=128) as llm:
        assert llm.notes["speculation"] == "multi-token prediction and n-gram lookup"
        llm.generate([list(range(5, 55)), [7, 8, 9]], params)
    assert max(len(guesses) for _, guesses, _ in proposals) > 1
    assert {guess for _, guesses, _ in proposals for guess in guesses} == set(NARROW)
    for tokens, guesses, size in proposals:
        assert guesses == checkpoint.guesses(tokens, len(guesses), size)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"enforce_eager": True}, marks=pytest.mark.slow),
        pytest.param({"quantization": "int8", "dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=["replayed", "eager", "int8"],
)
def test_output_is_identical_with_and_without(checkpoint, settings):
    usual = {"max_tokens": 45, "logprobs": 2, "logit_bias": NARROW}
    params = [
        SamplingParams(temperature=0, ignore_eos=True, **usual),
        SamplingParams(seed=1, frequency_penalty=0.1, prompt_logprobs=1, ignore_eos=True, **usual),
        SamplingParams(seed=2, min_tokens=20, stop_token_ids=[4], **usual),
    ]
    prompts, results = [list(range(50)), [5], [7, 8, 9] * 4], []
    settings = settings | {"max_num_batched_tokens": 37, "max_model_len": 160}
    for config in (OFF, MTP):
        with tiny_llm(checkpoint.folder, speculative_config=config, **settings) as llm:
            first = llm.generate(prompts, params)
            turns = [[*each.prompt_token_ids, *each.outputs[0].token_ids, 6] for each in first]
            results.append([each.outputs[0] for each in first + llm.generate(turns, params)])
            stats = llm.stats()
    assert results[0] == results[1]
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.cached_tokens


def guesses_kept(model, **settings):
    unfiltered = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}  # Unlike GGUF's defaults.
    params = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, logit_bias=NARROW, **unfiltered)
    with tiny_llm(model, max_model_len=128, **settings) as llm:
        llm.generate([5, 6, 7], params)
        assert llm.notes["speculation"].startswith("multi-token")
        return llm.stats().accepted_tokens, llm.stats().draft_tokens


@pytest.mark.slow
def test_a_gguf_file_guesses_as_its_folder_does(tmp_path):
    folder = Checkpoint("glm4_moe", tmp_path).folder
    path = convert(folder, tmp_path / "m.gguf", block_count=LAYERS + 1, nextn_predict_layers=1)
    assert guesses_kept(path) == guesses_kept(folder) > (0, 0)


@pytest.mark.slow
def test_tensor_parallel_workers_guess_too(tmp_path):
    folder = Checkpoint("qwen3_5_text", tmp_path).folder
    params = SamplingParams(max_tokens=40, seed=0, ignore_eos=True, logprobs=2, logit_bias=NARROW)
    results = []
    for config in (OFF, None):
        with tiny_llm(folder, speculative_config=config, tensor_parallel_size=2) as llm:
            results.append(llm.generate([5, 6, 7], params)[0].outputs[0])
            note, stats = llm.notes["speculation"], llm.stats()
    assert results[0] == results[1]
    assert note.startswith("multi-token")
    assert stats.accepted_tokens


def test_a_checkpoint_without_the_whole_layer_uses_lookup_or_is_refused(tmp_path):
    checkpoint = Checkpoint("qwen3_5_text", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["mtp.layers.0.self_attn.k_proj.weight"]
    checkpoint.save(tensors)
    with tiny_llm(tmp_path) as llm:
        assert llm.notes["speculation"] == "n-gram lookup"
    with pytest.raises(EngineError, match=r"the checkpoint lacks .*k_proj"):
        tiny_llm(tmp_path, speculative_config=MTP)


def test_a_layer_that_does_not_match_the_config_stops_only_those_who_ask_for_it(tmp_path):
    checkpoint = Checkpoint("qwen3_5_text", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    checkpoint.save(tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"][1:]})
    with tiny_llm(tmp_path, max_model_len=64) as llm:
        assert llm.generate([5, 6, 7], TWO)[0].outputs[0].finish_reason == "length"
        assert llm.notes["speculation"] == "n-gram lookup"
        assert "eh_proj.weight" in llm.notes["multi-token prediction"]
    with pytest.raises(EngineError, match="has shape"):
        tiny_llm(tmp_path, speculative_config=MTP)


@pytest.mark.slow
def test_it_gives_way_where_only_the_model_fits(tmp_path, monkeypatch):
    folder = Checkpoint("glm4_moe", tmp_path).folder
    settings = {"max_model_len": 128, "block_size": 32}
    with tiny_llm(folder, speculative_config=OFF, **settings) as llm:
        capacity = llm._model.capacity
    with tiny_llm(folder, kv_cache_memory_bytes=4 * capacity.block_bytes, **settings) as llm:
        assert llm.notes["multi-token prediction"] == "off (the context needs its memory)"
        llm.sleep(2)
        llm.wake_up()
        assert llm.generate([5] * 126, TWO)[0].outputs[0].finish_reason == "length"
    free = (8 << 20) + int(capacity.weight_bytes * 1.1)
    monkeypatch.setattr("engine_cpu.device.CpuDevice.free_memory", lambda _: free)
    with tiny_llm(folder, **settings) as llm:
        assert llm.notes["speculation"] == "n-gram lookup"
    with pytest.raises(EngineError, match="memory is free"):
        tiny_llm(folder, speculative_config=MTP, **settings)


@pytest.mark.slow
def test_a_worker_that_replaces_another_keeps_it_though_memory_is_shorter(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.worker.loader.predictor_crowds", lambda *_: True)
    monkeypatch.setattr("engine.worker.peers.Peers.least", lambda _, number: number or 1)
    assert guesses_kept(Checkpoint("glm4_moe", tmp_path).folder)[0]


@pytest.mark.slow
def test_it_is_not_loaded_where_speculation_is_off(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.worker.peers.Peers.batch_invariant", False)
    with tiny_llm(Checkpoint("glm4_moe", tmp_path).folder) as llm:
        assert not llm._model.capacity.predicts


@pytest.mark.slow
def test_weights_that_lose_or_gain_the_layer_during_sleep(tmp_path):
    checkpoint = Checkpoint("qwen3_5_text", tmp_path)
    whole = load_file(tmp_path / "model.safetensors")
    whole = {name: tensor.clone() for name, tensor in whole.items()}
    bare = {name: tensor for name, tensor in whole.items() if not name.startswith("mtp.")}
    with tiny_llm(tmp_path, max_model_len=64) as llm:
        right = llm.generate([5, 6, 7], TWO)[0].outputs
        llm.sleep(2)
        checkpoint.save(bare)
        with pytest.raises(EngineError, match="no longer has its layer"):
            llm.wake_up()
    with tiny_llm(tmp_path, max_model_len=64) as llm:
        llm.sleep(2)
        checkpoint.save(whole)
        llm.wake_up()
        assert llm.generate([5, 6, 7], TWO)[0].outputs == right


@pytest.mark.slow
def test_a_model_with_no_experts_needs_no_keys_for_them(tmp_path):
    save_tiny("glm4_moe", tmp_path, first_k_dense_replace=99)
    values = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(values | {"n_routed_experts": None, "moe_intermediate_size": None}))
    with tiny_llm(tmp_path) as llm:
        assert llm.notes["speculation"] == "n-gram lookup"


@pytest.mark.slow
def test_pages_from_disk_give_the_same_guesses(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    folder, runs = Checkpoint("qwen3_5_text", tmp_path / "model").folder, []
    params = SamplingParams(max_tokens=30, seed=0, ignore_eos=True, logprobs=1, logit_bias=NARROW)
    for _ in range(2):
        with tiny_llm(folder, max_model_len=160, disk_cache=True) as llm:
            [output], stats = llm.generate(list(range(5, 125)), params), llm.stats()
        runs.append((output.num_cached_tokens > 0, output.outputs, stats.accepted_tokens))
    assert runs == [(cached, *runs[0][1:]) for cached in (False, True)]
    assert stats.accepted_tokens
