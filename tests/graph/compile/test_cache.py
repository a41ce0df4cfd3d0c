"""The cache is used whenever it is right, and never otherwise."""

import errno
import importlib
import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch

from engine import SamplingParams
from engine.cli import main
from engine.graph.compile import store
from engine.models.decoder.decoder import Decoder
from engine.plugin import Config, EngineError, Inductor, ModelFamily
from engine_bench.launch import launch_engine
from tests.support.compiling import (
    assert_like_eager,
    assert_same,
    compile_function,
    counters,
    greedy,
    start,
)
from tests.support.families import save_tiny
from tests.support.server import serve

IRRELEVANT = {field.name for field in fields(Config) if not field.metadata.get("affects_code", 1)}


def view(ops, x):
    """It leaves nothing to compile, so it is quick."""
    return ops.narrow(x, 0, 4)


def double(ops, x):
    return ops.binary("mul", x, 2.0)


def missed(device, model=view, **more):
    compiled, counts = compile_function(device, model, **more)
    ops, x = device.ops("float32"), torch.randn(3, 8)
    torch.testing.assert_close(compiled(ops, x=x), model(ops, x))
    assert counts["cache hits"] + counts["cache misses"] == 1
    return counts["cache misses"] == 1


def only_entry(cache):
    [entry] = cache.glob("[!.]*")
    return entry


def test_a_warm_start_from_a_moved_folder_never_runs_the_model(acme, tmp_path, cache, monkeypatch):
    with start(model := save_tiny("llama", tmp_path / "model")) as llm:
        expected = greedy(llm)
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(cache.parent.rename(tmp_path / "moved")))
    acme.EVENTS.clear()
    with patch.object(Decoder, "__call__", side_effect=AssertionError), start(model) as llm:
        assert_same(greedy(llm), expected)
        assert llm.notes["compile"].endswith(
            "graphs traced 0, pieces compiled 0, cache hits 1, cache misses 0"
        )
    assert acme.EVENTS["compiled"] == 0


def test_every_setting_is_in_the_key_unless_declared_irrelevant(device):
    assert {"dtype", "quantization", "compile_sizes"}.isdisjoint(IRRELEVANT)
    assert missed(device)
    for field in fields(Config):
        other = (3,) if field.name.startswith("compile_") else "other"
        config = replace(Config("model"), **{field.name: other})
        assert missed(device, config=config) == (field.name not in IRRELEVANT), field.name


def test_a_platforms_options_are_in_the_key_likewise(device):
    def with_options(**options):
        config = Config("model", platform_options=replace(device.options, **options))
        return missed(device, config=config)

    assert [with_options(), with_options(fused=True), with_options(graphs=True)] == [1, 1, 0]


def test_a_miss_names_the_factor_that_differs(device, monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.INFO, "engine")
    assert missed(device)
    monkeypatch.setenv("ACME_FIRMWARE", "2")
    assert missed(device)
    assert "the nearest entry differs in compiler.firmware (1, now 2)\n" in caplog.text
    metadata = tmp_path / "site/engine_acme-1.0.dist-info/METADATA"
    metadata.write_text(metadata.read_text().replace("1.0", "1.1"))
    assert missed(device)
    assert "differs in plugin.engine-acme (1.0, now 1.1)\n" in caplog.text
    monkeypatch.setattr(torch, "__version__", "3.0")
    assert missed(device)
    assert not missed(device)


def test_a_miss_shows_the_part_of_a_long_factor_that_differs(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "engine")
    for last in ("old", "new"):
        monkeypatch.setenv("ACME_FIRMWARE", f"{'feature ' * 20}{last}")
        assert missed(device)
    assert "differs in compiler.firmware (old, now new)\n" in caplog.text


def test_the_eager_compiler_misses_when_the_platforms_would(device, monkeypatch):
    config = Config("model", compile_backend="eager")
    assert [missed(device, config=config) for _ in range(2)] == [True, False]
    monkeypatch.setenv("ACME_FIRMWARE", "2")  # The platform's passes may read it.
    assert missed(device, config=config)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("TORCHINDUCTOR_CPP_MARCH", True),
        ("TORCHINDUCTOR_VEC_ISA_OK", True),
        ("AOT_INDUCTOR_DEBUG_COMPILE", True),
        ("TRITON_DEFAULT_FP_FUSION", True),
        ("TORCHINDUCTOR_CACHE_DIR", False),
        ("TRITON_CACHE_DIR", False),
        ("TORCHINDUCTOR_REDIS_URL", False),  # It may hold a password.
    ],
)
def test_inductors_variables_are_factors_if_they_change_its_code(name, counts, monkeypatch):
    monkeypatch.setenv(name, "0")
    assert (name in Inductor(torch.device("cpu")).factors()) == counts


def test_a_plugins_model_family_does_not_make_every_start_miss(device):
    def config():  # Its function has a new address, as in a new process.
        return Config("model", model_families=(ModelFamily("A", "B", lambda values: values),))

    assert [missed(device, config=each) for each in [config(), config()]] == [True, False]


def test_a_changed_config_json_misses(tmp_path):
    file = save_tiny("llama", tmp_path / "model") / "config.json"
    start(file.parent).close()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.5}))
    assert counters(assert_like_eager(file.parent, batches=[(3,)])["compile"])["cache misses"] == 1


def test_a_changed_pass_misses(acme, device, monkeypatch):
    def with_pass(count):
        passes = [lambda recording: (recording, count)]
        monkeypatch.setattr(acme.AcmeCompiler, "passes", lambda self: passes)
        return missed(device)

    assert [with_pass(0), with_pass(0), with_pass(1)] == [True, False, True]


def test_a_change_to_a_models_source_misses(device, tmp_path, monkeypatch):
    (package := tmp_path / "site/family").mkdir()
    source = "from family import sizes\ndef model(ops, x): return ops.narrow(x, 0, sizes.WIDTH)"
    (package / "__init__.py").write_text(source)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    importlib.invalidate_caches()

    def with_width(width):
        (package / "sizes.py").write_text(f"WIDTH = {width}")
        with patch.dict(sys.modules):
            return missed(device, importlib.import_module("family").model)

    assert missed(device)  # Before sys.modules is patched, since it imports torch's tracers.
    assert [with_width(2), with_width(2), with_width(3)] == [True, False, True]
    # This process may have imported the file before that edit. One that starts later has not.
    later = (package / "sizes.py").stat().st_mtime + 1
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: later)
    assert [with_width(3), with_width(3)] == [True, False]


def test_new_weights_hit_but_new_numbers_in_the_model_miss(device):
    def norm(eps):
        weight = torch.randn(8)
        return lambda ops, x: ops.rms_norm(x, weight, eps)

    assert [missed(device, norm(eps)) for eps in (0.1, 0.1, 0.5)] == [True, False, True]


def test_values_computed_from_weights_never_get_into_an_entry(device):
    weight = torch.randn(8)
    with pytest.raises(EngineError, match="gives rms_norm a tensor that it makes while it runs"):
        compile_function(device, lambda ops, x: ops.rms_norm(x, 1 + weight, 0.1))

    def torch_code():
        weight = torch.randn(8)
        return lambda ops, x: x * (1 + weight) + weight.data

    assert [missed(device, torch_code(), recordable=False) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("read", "recordable"),
    [
        (lambda weight: weight[0].item(), True),
        (lambda weight: float(weight.sum()), True),
        (lambda weight: 2.0 if weight.any() else 3.0, True),
        (lambda weight: weight.tolist()[0], False),
        (lambda weight: float(weight.numpy()[0]), False),
    ],
)
def test_a_number_read_from_a_weight_never_gets_into_an_entry(device, read, recordable):
    weight = torch.randn(8)
    with pytest.raises(EngineError, match="reads the values in a tensor"):
        compile_function(
            device, lambda ops, x: ops.binary("mul", x, read(weight)), recordable=recordable
        )


def test_an_entry_can_be_read_by_people(device, cache):
    missed(device, double)
    facts = json.loads((only_entry(cache) / "entry.json").read_text())
    assert (facts["version"], facts["factors"]["compiler"]) == (1, "acmecc")
    assert "ops.binary(kind='mul'" in (only_entry(cache) / "graph.txt").read_text()


@pytest.mark.parametrize("file", ["code.zip", "entry.json"])
@pytest.mark.parametrize("damage", ["truncate", "empty", "flip", "delete"])
def test_a_damaged_entry_is_rebuilt_with_a_warning(device, cache, caplog, file, damage):
    missed(device)
    path = only_entry(cache) / file
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data[: {"truncate": len(data) // 2, "empty": 0}.get(damage)])
    if damage == "delete":
        path.unlink()
    assert missed(device)
    assert "Rebuilding the damaged cache entry" in caplog.text
    assert not missed(device)


def test_an_entry_of_another_version_is_not_used(device, monkeypatch):
    missed(device)
    monkeypatch.setattr(store, "VERSION", store.VERSION + 1)
    assert missed(device)


def test_a_later_releases_entry_is_left_alone_by_a_start_but_can_be_cleared(device, cache, caplog):
    (later := cache / f"backbone-rank0-{'a' * 20}" / "pieces").mkdir(parents=True)
    (later.parent / "entry.json").write_text('{"version": 2, "factors": ["in another form"]}')
    assert [missed(device), missed(device)] == [True, False]
    assert later.exists()
    assert "WARNING" not in caplog.text
    with pytest.raises(store.DamagedError, match="another release wrote it"):
        store.CacheEntry(later.parent).read()
    assert store.clear(cache) == 2


def test_a_full_disk_leaves_no_entry_and_a_working_model(device, cache, caplog):
    def write_bytes(path, data):
        path.touch()
        with open("/dev/full", "wb") as full:
            full.write(data)

    with patch.object(Path, "write_bytes", write_bytes):
        assert missed(device, double)
    assert "cannot be stored" in caplog.text
    assert "No space left" in caplog.text
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def test_with_no_room_to_compile_in_the_model_runs_uncompiled(acme, tiny_llama, caplog):
    with start(tiny_llama, compile=False) as llm:
        expected = greedy(llm)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with patch.object(acme.AcmeCompiler, "compile", side_effect=full), start(tiny_llama) as llm:
        assert "not compiled: the disk is full" in llm.notes["compile"]
        assert_same(greedy(llm), expected)
    assert "runs uncompiled" in caplog.text


def test_a_compiler_that_fails_stops_the_start_by_name(acme, device):
    failing = patch.object(acme.AcmeCompiler, "compile", side_effect=RuntimeError("no licence"))
    with failing, pytest.raises(EngineError, match="with acmecc failed: RuntimeError: no licence"):
        compile_function(device, double)


def test_the_commands_list_and_clear_entries_and_nothing_else(device, cache, capsys):
    def run(*words):
        with pytest.raises(SystemExit, match="0"):
            main(["cache", *words])
        return capsys.readouterr().out

    assert "has no entries" in run("list")
    missed(device)
    (only_entry(cache) / "code.zip").write_bytes(b"")
    missed(device, config=Config("second"))
    assert "unusable: code.zip fails its checksum" in run("list")
    listed = json.loads(run("list", "--json"))["entries"]
    assert {e["factors"]["config.model"]: not e["fault"] for e in listed} == {
        "model": 0,
        "second": 1,
    }
    others = {cache / "low-rank-adapters", cache / "my-rank1-notes", cache.parent / "peers"}
    for folder in others:
        folder.mkdir()
    (cache / f".draft-rank0-{'0' * 20}.partial-{'0' * 32}").mkdir()
    assert "Removed 2 entries" in run("clear")
    assert set(cache.parent.rglob("*")) == {cache, *others}


def test_clearing_leaves_alone_a_start_that_is_storing_its_code(device, cache, caplog):
    def write_bytes(path, data, write=Path.write_bytes):
        write(path, data)
        store.clear(cache)

    with patch.object(Path, "write_bytes", write_bytes):
        assert missed(device)
    assert not missed(device)
    assert "WARNING" not in caplog.text


_CHILD = """
import json, logging, sys
from tests.support.compiling import greedy, start
logging.basicConfig(level=logging.INFO)
with start(sys.argv[1], max_model_len=int(sys.argv[2])) as llm:
    print(json.dumps([llm.notes["compile"], greedy(llm), "torch._dynamo" in sys.modules]))
"""


def launch(model, context=96, before=(), **environment):
    command = [*before, sys.executable, "-c", _CHILD, str(model), str(context)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, env=os.environ | environment, cwd=Path(__file__).parents[3], **pipes
    )


@pytest.fixture
def finish(tiny_llama):
    """Wait for a launched engine, check its tokens, and give its counters and its log."""
    with start(tiny_llama, compile=False) as llm:
        expected = greedy(llm)

    def wait(process):
        output, log = process.communicate(timeout=600)
        assert process.returncode == 0, log
        note, found, imported_tracers = json.loads(output)
        assert_same(found, expected)
        assert imported_tracers == counters(note)["cache misses"]
        return counters(note), log

    return wait


@pytest.mark.slow
def test_four_cold_starts_after_a_killed_one_compile_once(tiny_llama, cache, finish):
    with launch(tiny_llama, ACME_STALL="1") as victim:
        try:
            assert any("stalled" in line for line in victim.stderr)
            others = [launch(tiny_llama) for _ in range(4)]
            for process in others:
                assert any("waiting for another process" in line for line in process.stderr)
        finally:
            victim.kill()
    assert sorted(finish(process)[0]["cache misses"] for process in others) == [0, 0, 0, 1]
    assert only_entry(cache)


@pytest.mark.slow
def test_a_server_hits_on_another_port_and_outlives_a_truncated_entry(tiny_llama, cache):
    prompt, params = [5, 6, 7], SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    with start(tiny_llama, compile=False) as llm:
        [expected] = llm.generate([{"prompt_token_ids": prompt}], params)
    settings = {"model": tiny_llama, "platform": "acme", "dtype": "float32", "compile": True}
    settings |= {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 8 << 20}
    flags = ["--platform=acme", "--dtype=float32", "--compile", "--skip-tokenizer-init"]

    def log_of_a_correct_server():
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 6, "ignore_eos": True}
        with serve(tiny_llama, *flags, f"--kv-cache-memory-bytes={8 << 20}") as server:
            reply = server.http.post("/v1/completions", json=body | {"return_token_ids": True})
            [choice] = reply.raise_for_status().json()["choices"]
            assert choice["token_ids"] == list(expected.outputs[0].token_ids)
            return server.log

    with launch_engine(settings):  # It names a port. The others have --port 0.
        code = only_entry(cache) / "code.zip"
    assert "graphs traced 0, pieces compiled 0, cache hits 1" in log_of_a_correct_server()
    os.truncate(code, code.stat().st_size // 2)
    assert "Rebuilding the damaged cache entry" in log_of_a_correct_server()
    assert store.CacheEntry(only_entry(cache)).read()


@pytest.mark.slow
def test_a_start_without_the_flag_imports_none_of_this(tiny_llama):
    code = "import sys, engine; engine.LLM(sys.argv[1], platform='cpu', skip_tokenizer_init=True)"
    command = [sys.executable, "-c", f"{code}; print(*sys.modules)", tiny_llama]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "engine.worker.replay" in loaded
    assert loaded.isdisjoint({"engine.graph.compile", "torch._dynamo", "torch._inductor"})


@pytest.mark.slow
def test_a_read_only_folder_serves_hits_and_survives_misses(tiny_llama, cache, finish):
    # Without these capabilities, root too obeys a file's mode.
    humble = ["setpriv", "--bounding-set=-dac_override,-fowner"] if os.geteuid() == 0 else []
    if humble and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere, and setpriv is not installed")
    start(tiny_llama).close()
    for path in (cache, *cache.rglob("*")):
        path.chmod(0o555)
    try:
        counts, log = finish(launch(tiny_llama, before=humble))
        assert (counts["cache hits"], "WARNING" in log) == (1, False)
        counts, log = finish(launch(tiny_llama, 64, humble))
        assert (counts["cache misses"], "cannot be stored" in log) == (1, True)
    finally:
        for path in (cache, *cache.rglob("*")):
            path.chmod(0o755)
