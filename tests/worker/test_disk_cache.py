"""The prefix cache on disk, with real workers."""

import errno
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from engine import SamplingParams
from engine.plugin import EngineError
from engine.scheduler import disk_tier
from engine.worker.kv import disk_folder
from engine.worker.kv.disk_files import PageFiles
from tests.support.adapters import save_adapter
from tests.support.families import VOCAB, save_tiny, tiny_llm
from tests.support.server import serve, wait_for

PARAMS = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)
PROMPT = np.random.default_rng(0).integers(3, VOCAB, size=110).tolist()
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    return disk_folder.prefixes_folder()


def ask(folder, prompt=PROMPT, **settings):
    """Start, answer and stop. Gives the cached tokens and the reply."""
    with tiny_llm(folder, **{"disk_cache": True, "max_model_len": 128} | settings) as llm:
        [output] = llm.generate([prompt], PARAMS)
    return output.num_cached_tokens, output.outputs


def pages(root):
    found = (page for entry in disk_folder.entries(root) for page in entry.pages())
    return sorted(Path(page.path) for page in found)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"platform": "xla", "max_num_seqs": 1, "max_num_batched_tokens": 16}, marks=slow
        ),
        pytest.param({"tensor_parallel_size": 2}, marks=slow),
        pytest.param({"pipeline_parallel_size": 2, "loop_mode": "process"}, marks=slow),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_prompt_is_not_read_again_after_a_restart(tiny_llama, settings):
    (cold, first), (warm, second) = ask(tiny_llama, **settings), ask(tiny_llama, **settings)
    assert (cold, warm) == (0, 96)
    if settings.get("platform") == "xla":  # Its bits depend on the step.
        first, second = first[0].token_ids, second[0].token_ids
    assert first == second


@pytest.mark.parametrize(
    ("family", "cached"),
    [
        ("granitemoehybrid", 115),
        pytest.param("qwen3_5_text", 115, marks=slow),
        pytest.param("gemma3n_text", 96, marks=slow),
        pytest.param("deepseek_v32", 96, marks=slow),
    ],
)
def test_every_kind_of_state_serves_the_next_turn(tmp_path, family, cached):
    folder = save_tiny(family, tmp_path / "model")
    turn = [*PROMPT, *ask(folder)[1][0].token_ids, 7]
    assert ask(folder, turn) == (cached, ask(folder, turn, disk_cache=False)[1])


@slow
def test_a_draft_models_kv_comes_back_too(tiny_llama, untimed_guesses):
    settings = {"disk_cache": True, "speculative_config": {"model": str(tiny_llama)}}
    ask(tiny_llama, **settings)
    with tiny_llm(tiny_llama, max_model_len=128, **settings) as llm:
        [output], stats = llm.generate([PROMPT], PARAMS), llm.stats()
    assert (output.num_cached_tokens, stats.accepted_tokens) == (96, stats.draft_tokens)
    assert stats.draft_tokens


def test_truncated_flipped_and_foreign_files_give_the_right_bits_and_are_mended(tiny_llama, root):
    _, right = ask(tiny_llama)
    first, second, _ = pages(root)
    good = first.read_bytes()
    for fault in good[:-9], good[:99] + bytes([good[99] ^ 4]) + good[100:], second.read_bytes():
        first.write_bytes(fault)
        cached, reply = ask(tiny_llama)
        assert (cached < 96, reply) == (True, right)
    assert ask(tiny_llama) == (96, right)


def test_weights_that_change_in_place_are_another_model(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    ask(folder)
    before = (file := folder / "model.safetensors").stat()
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(folder)[0] == 0


@slow
def test_all_that_changes_the_bits_is_in_the_key(tiny_llama, tmp_path):
    ask(tiny_llama)
    assert ask(tiny_llama, max_num_seqs=3, kv_cache_memory_bytes=4 << 20)[0] == 96
    assert ask(tiny_llama, {"prompt_token_ids": PROMPT, "cache_salt": "mine"})[0] == 0
    for settings in (
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"attention_backend": "reference"},
        {"enforce_eager": True},
    ):
        assert ask(tiny_llama, **settings)[0] == 0, settings
    for seed in 1, 2:  # Another adapter under the same name and path.
        save_adapter(tiny_llama, tmp_path / "adapter", seed)
        assert ask(tiny_llama, lora_modules=[f"a={tmp_path / 'adapter'}"])[0] == 0


@slow
def test_sleep_keeps_it(tiny_llama):
    with tiny_llm(tiny_llama, disk_cache=True) as llm:
        [first] = llm.generate([PROMPT], PARAMS)
        llm.sleep(2)
        llm.wake_up()
        [second] = llm.generate([PROMPT], PARAMS)
    assert (second.num_cached_tokens, second.outputs) == (96, first.outputs)


@slow
def test_a_full_disk_costs_a_miss_and_one_warning(tiny_llama, root, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "rename", fail)
    assert ask(tiny_llama) == ask(tiny_llama, disk_cache=False)
    assert caplog.text.count("No space left on device. Set ENGINE_CACHE_DIR") == 1
    assert not pages(root) + list(root.glob("partial"))


@slow
def test_a_stuck_disk_costs_a_miss(tiny_llama, monkeypatch):
    _, right = ask(tiny_llama)
    freed = threading.Event()
    monkeypatch.setattr(PageFiles, "read", lambda *_: freed.wait() and None)
    monkeypatch.setattr(disk_tier, "_FORCED_PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("engine.runtime.loop._SAVE_SECONDS", 0.1)
    try:
        assert ask(tiny_llama) == (0, right)
    finally:
        freed.set()


@slow
def test_it_is_on_by_default_and_the_flag_or_the_variable_turns_it_off(tiny_llama, monkeypatch):
    for variable, flag, on in ("", None, True), (" Off\r", None, False), ("1", False, False):
        monkeypatch.setenv("ENGINE_DISK_CACHE", variable)
        with tiny_llm(tiny_llama, disk_cache=flag) as llm:
            assert llm._model.capacity.disk_cache == ("disk cache" in llm.notes) == on
    monkeypatch.setenv("ENGINE_DISK_CACHE", "perhaps")
    with pytest.raises(EngineError, match="ENGINE_DISK_CACHE is 'perhaps'"):
        tiny_llm(tiny_llama)
    with pytest.raises(EngineError, match="--no-enable-prefix-caching"):
        tiny_llm(tiny_llama, disk_cache=True, enable_prefix_caching=False)


@slow
def test_a_killed_server_finds_each_keys_prompts_for_that_key_alone(tiny_chat_llama, root):
    def complete(server, key):
        reply = server.client(key).completions.create(
            model=str(tiny_chat_llama), prompt=PROMPT, max_tokens=4, temperature=0, logprobs=2
        )
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices

    flags = tiny_chat_llama, "--disk-cache", "--api-key=alice", "--api-key=bob", "--cpu-threads=1"
    with serve(*flags) as server:  # It ends by SIGKILL.
        _, right = complete(server, "alice")
        wait_for(lambda: len(pages(root)) == 3)
    with serve(*flags) as server:
        assert [complete(server, key) for key in ("bob", "alice")] == [(0, right), (96, right)]
