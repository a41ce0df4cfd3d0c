"""The models whose images differ in size, against transformers in float32."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from engine import LLM, EngineError, RequestError, SamplingParams
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import model_spec
from engine.plugin import Config
from engine.runtime import loop_process
from engine.worker import images
from tests.executor.workers import workers
from tests.images.test_parity import assert_same
from tests.support.images import IMAGE_TOKEN_ID, noise, question
from tests.support.server import wait_for
from tests.support.tiny_tokenizer import tokenizer_json
from tests.support.towers import CASES, CHATS, GREEDY, SMALL, TowerReference, save_tower

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def folder(case):
        if case not in folders:
            folders[case] = save_tower(tmp_path_factory.mktemp(case), case)
        return folders[case]

    return folder


def cases(*quick):
    return [pytest.param(case, marks=() if case in quick else slow) for case in CASES]


@pytest.mark.parametrize("case", cases("qwen3_vl"))
def test_answers_match_in_chunks_in_a_batch_and_from_the_cache(saved, case):
    reference = TowerReference(saved(case))
    expected = [reference.answer(chat, GREEDY.max_tokens) for chat in CHATS]
    # Gemma 4 takes up to 70 tokens of an image at once. The others' are cut by every step.
    tokens = 75 if case == "gemma4" else 13
    with LLM(saved(case), max_num_batched_tokens=tokens, **SMALL) as llm:
        assert "one native call" in llm.notes["kernels"]
        assert "one native call" in llm.notes["image encoder"]
        for _ in range(2):
            outputs = llm.chat(CHATS, GREEDY)
            for output, each in zip(outputs, expected, strict=True):
                assert_same(output, each)
        assert outputs[1].num_cached_tokens >= 32


def bits(outputs):
    choices = [choice for output in outputs for choice in output.outputs]
    return [(choice.token_ids, choice.logprobs) for choice in choices]


@slow
@pytest.mark.parametrize("case", ["qwen3_vl", "qwen3_5", "ministral3", "gemma4", "gemma4_small"])
def test_preemption_and_eviction_change_no_bit(saved, case):
    params = SamplingParams(temperature=0, max_tokens=90, ignore_eos=True, logprobs=0)
    chats = [question("a b " * 6, noise(30 + 9 * i, 40, i), "Well?") for i in range(6)]
    settings = SMALL | {"max_model_len": 208}
    with LLM(saved(case), **settings) as llm:
        expected = bits(llm.chat(chat, params)[0] for chat in chats)
    settings |= {"kv_cache_memory_bytes": 400_000 if "gemma4" in case else 200_000}
    settings |= {"max_num_batched_tokens": 75 if case == "gemma4" else 17}
    with mock.patch.object(images, "_CACHE_BYTES", 0), LLM(saved(case), **settings) as llm:
        assert bits(llm.chat(chats, params)) == expected
        assert llm.stats().preemptions > 0


@slow
def test_a_step_that_encodes_an_image_may_outlast_the_timeout(saved, monkeypatch):
    others = workers(module="engine.runtime.loop_child")
    with LLM(saved("qwen3_vl"), loop_mode="process", **SMALL) as llm, ThreadPoolExecutor(1) as pool:
        [child] = set(workers(module="engine.runtime.loop_child")) - set(others)
        monkeypatch.setattr(loop_process, "_GRACE_SECONDS", -Config.worker_timeout)
        monkeypatch.setattr(loop_process, "_POLL_SECONDS", 0.01)
        monkeypatch.setattr("engine.executor.remote._TILE_PIXELS", 1)
        child.suspend()
        answer = pool.submit(llm.chat, CHATS[0], GREEDY)
        wait_for(lambda: llm.stats().stalled_seconds > 0.2 or answer.done())
        monkeypatch.undo()
        child.resume()
        assert answer.result()[0].finished
        assert llm.stats().worker_restarts == 0


@slow
def test_a_predictors_guesses_after_an_image_change_no_bit(saved, tmp_path):
    file = shutil.copytree(saved("qwen3_5"), tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    copied = {name.partition(".layers.1.")[2]: t for name, t in tensors.items()}
    own = {f"layers.0.{name}": tensor.clone() for name, tensor in copied.items() if name}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    own |= {f"{name}.weight": torch.zeros(32) for name in norms} | {"fc.weight": torch.eye(32, 64)}
    save_file(tensors | {f"mtp.{name}": tensor for name, tensor in own.items()}, file)
    params, results = replace(GREEDY, max_tokens=30, logit_bias={3: 9.0, 4: 9.0}), []
    for speculation in ({"method": "none"}, {"method": "mtp", "num_speculative_tokens": 2}):
        settings = SMALL | {"speculative_config": speculation, "max_num_batched_tokens": 17}
        with LLM(file.parent, **settings) as llm:
            results.append(bits(llm.chat(CHATS, params)))
            stats = llm.stats()
    assert results[0] == results[1]
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@slow
def test_the_next_turn_reuses_a_reply_whose_positions_follow_an_image(saved):
    digit = json.loads(tokenizer_json())["model"]["vocab"]["7"]  # It merges with no other.
    params = SamplingParams(temperature=0, max_tokens=70, allowed_token_ids=[digit])
    with LLM(saved("qwen3_vl"), **SMALL) as llm:
        prompt = llm.chat_prompt(CHATS[0])
        [first] = llm.generate(prompt, params)
        text = prompt["prompt"] + first.outputs[0].text + "<|vision_start|><|image_pad|>And?"
        both = {"image": [*prompt["multi_modal_data"]["image"], noise(30, 50)]}
        prompt |= {"prompt": text, "multi_modal_data": both}
        [second], [apart] = (llm.generate(prompt | {"cache_salt": s}, GREEDY) for s in ("", "s"))
    assert second.num_cached_tokens > len(first.prompt_token_ids) + 35
    assert apart.num_cached_tokens == 0
    assert bits([second]) == bits([apart])


def test_limits_and_detail_set_an_images_tokens(saved):
    def tokens(llm, image):
        [output] = llm.chat(question(image), GREEDY)
        return output.prompt_token_ids.count(IMAGE_TOKEN_ID), bits([output])

    with LLM(saved("qwen3_vl"), image_max_tokens=100, **SMALL) as llm:
        assert tokens(llm, noise(300, 300))[0] == 100
        assert tokens(llm, {"url": noise(300, 300), "detail": "low"})[0] == 25
        assert tokens(llm, noise(5000, 1))[0] == 100
        # The same bytes in another shape are another image.
        wide, tall = (tokens(llm, Image.new("RGB", size, "red")) for size in [(32, 16), (16, 32)])
        assert wide[0] == tall[0] == 8
        first = llm.chat_prompt(question(Image.new("RGB", (16, 32), "red"))) | {"cache_salt": "s"}
        assert wide[1] != tall[1] == bits(llm.generate(first, GREEDY))

        result = [{"role": "user", "content": "Go."}, {"role": "tool", "content": "Done."}]
        assert "tool: Done.<|im_end|>" in llm.chat_prompt(result)["prompt"]


@slow
def test_an_image_that_attends_both_ways_must_fit_a_step(saved):
    with LLM(saved("gemma4"), max_num_batched_tokens=20, **SMALL) as llm:
        with pytest.raises(RequestError, match="Raise --max-num-batched-tokens"):
            llm.chat(CHATS[0], GREEDY)
        assert llm.chat(question({"url": noise(70, 41), "detail": "low"}), GREEDY)[0].finished


@slow
def test_the_encoder_can_be_left_out_and_the_log_says_why(saved, tmp_path):
    bare = shutil.copytree(saved("gemma4"), tmp_path / "bare")
    (bare / "preprocessor_config.json").unlink()
    expected = TowerReference(saved("gemma4")).answer(CHATS[2], GREEDY.max_tokens)
    for folder, limit, why in [(saved("gemma4"), 0, "allows no image"), (bare, 1, "has no prep")]:
        with LLM(folder, limit_mm_per_prompt={"image": limit}, **SMALL) as llm:
            assert why in llm.notes["images"]
            assert "image encoder" not in llm.notes
            assert_same(llm.chat(CHATS[2], GREEDY)[0], expected)
            with pytest.raises(RequestError, match="reads text only"):
                llm.chat(CHATS[0], GREEDY)


@slow
def test_experts_are_read_transposed_as_qwen3_vl_was_published(saved, tmp_path):
    expected = TowerReference(saved("qwen3_vl_moe")).answer(CHATS[0], GREEDY.max_tokens)
    file = shutil.copytree(saved("qwen3_vl_moe"), tmp_path / "model") / "model.safetensors"
    stored = load_file(file).items()
    save_file({n: t.mT.contiguous() if n.endswith("_proj") else t.clone() for n, t in stored}, file)
    with LLM(file.parent, **SMALL) as llm:
        assert_same(llm.chat(CHATS[0], GREEDY)[0], expected)


@slow
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("qwen3_vl", {"tensor_parallel_size": 2}),
        ("qwen3_vl", {"compile": True, "compile_backend": "eager"}),
        ("mistral3", {"enforce_eager": True, "attention_backend": "reference"}),
        ("gemma4", {"attention_backend": "reference"}),
    ],
    ids=str,
)
def test_answers_match_however_the_model_is_run(saved, tmp_path, monkeypatch, case, settings):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path))
    expected = TowerReference(saved(case)).answer(CHATS[1], GREEDY.max_tokens)
    with LLM(saved(case), **SMALL, **settings) as llm:
        assert_same(llm.chat(CHATS[1], GREEDY)[0], expected)


@slow
@pytest.mark.parametrize(
    ("case", "tower"),
    [
        ("qwen3_vl", {"hidden_size": 144, "patch_size": 16, "num_position_embeddings": 2304}),
        ("mistral3", {"hidden_size": 128, "patch_size": 14}),
        ("gemma4", {"hidden_size": 144, "head_dim": 72, "patch_size": 16}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_heads_and_patches_of_the_published_sizes_match(tmp_path, case, tower):
    sizes = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    processor = {"patch_size": tower["patch_size"]} | {
        "qwen3_vl": {"size": sizes},
        "mistral3": {"size": {"longest_edge": 1540}},
        "gemma4": {},
    }[case]
    tower = tower | {"intermediate_size": 269, "initializer_range": 0.05}  # 4,304 is 16 of those.
    save_tower(tmp_path, case, tower=tower, processor=processor)
    chat, params = question(noise(421, 275), "What?"), replace(GREEDY, max_tokens=2)
    with LLM(tmp_path, **SMALL) as llm:
        assert_same(llm.chat(chat, params)[0], TowerReference(tmp_path).answer(chat, 2))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", {"merge_size": 4}, "merge_size"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("preprocessor_config.json", {"size": {"longest_edge": "big"}}, "longest_edge"),
        ("config.json", {"image_token_id": 10**6}, "image_token_id"),
        ("config.json", {"vision_config": {"depth": 2}}, "deepstack_visual_indexes"),
        ("config.json", {"vision_config": {"num_position_embeddings": 5}}, "must be a square"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_honoured_are_refused(saved, tmp_path, file, change, cause):
    for each in saved("qwen3_vl").glob("*config.json"):
        values = json.loads(each.read_text())
        (tmp_path / each.name).write_text(
            json.dumps(values | (change if each.name == file else {}))
        )
    with pytest.raises(EngineError, match=cause):
        model_spec(Checkpoint(tmp_path, Config("")))
