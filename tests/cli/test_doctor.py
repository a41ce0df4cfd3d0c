import json
import os
import shutil

import pytest

from engine.cli import main
from engine.executor import describe_setup
from engine.plugin import Config, Peaks
from tests.support.packages import run_engine
from tests.support.template_kinds import KINDS
from tests.support.tier import save_shrunken


def doctor(*arguments, **environment):
    result = run_engine("doctor", "--json", *arguments, **environment)
    report = json.loads(result.stdout)
    assert result.returncode == (1 if report["error"] else 0)
    return report


def test_json_gives_every_verdict_whatever_plugins_print(install):
    install("fast", "noisy", "masked", "old_driver", "no_import")
    report = doctor()
    platforms = {platform["name"]: platform for platform in report["platforms"]}
    assert (report["selected"], report["error"]) == ("fast", None)
    device = {"name": "One", "uuid": "id-1", "memory_bytes": 2**30, "details": {}}
    assert platforms["fast"]["devices"] == [device]
    assert (platforms["masked"]["status"], platforms["masked"]["remedy"]) == ("hidden", "Unset it.")
    assert (platforms["old_driver"]["status"], platforms["no_import"]["status"]) == ("broken",) * 2
    assert platforms["old_driver"]["devices"][0]["name"] == "One"
    assert platforms["no_import"]["distribution"] == "sample_no_import"
    assert report["host"]["allowed_cores"] == len(os.sched_getaffinity(0))


def test_nothing_is_selected_where_the_engine_would_stop(install):
    install("segfaults", "import_segfaults")
    report = doctor()
    assert report["selected"] is None
    assert "sample_segfaults" in report["error"]
    assert doctor("--platform", "cpu")["selected"] == "cpu"


def test_text_gives_reasons_remedies_devices_and_hints(install):
    install("fast", "masked", "emulated")
    text = " ".join(run_engine("doctor").stdout.split())
    assert "fast usable Found it. Device 0: One, 1.0 GiB, id-1" in text
    assert "masked hidden The mask is empty. Remedy: Unset it." in text
    assert "It runs if asked for: --platform emulated Hint: Slow." in text
    assert "Selected: fast (ranked above" in text


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_report_holds_no_secret_and_cannot_steer_the_terminal(install, tmp_path, flags):
    install("leaky")
    (tmp_path / "a.yaml").write_text("api-key: sesame-file")
    result = run_engine(
        *("doctor", "--config", tmp_path / "a.yaml", *flags),
        ENGINE_API_KEY="sesame-key",
        HF_TOKEN="sesame-token",
        ENGINE_DATABASE="user=me password=sesame-other",
        PROXY_PASS="sesame-proxy",
        SAMPLE_ERROR="sesame-token, sesame-proxy to http://me:a@sesame@127.0.0.1/a?sig=sesame café",
        PYTHONIOENCODING="ascii",
    )
    assert "[red] [hidden], [hidden] to http://[hidden]@127.0.0.1/a?[hidden] caf\\" in result.stdout
    assert "ENGINE_API_KEY" in result.stdout
    assert "sesame" not in result.stdout + result.stderr
    assert "\x1b" not in result.stdout


def test_an_option_that_would_stop_the_engine_is_an_error_without_a_model(install):
    install("tuned")
    assert "--tuned-lanes is an option" in doctor("--platform=cpu", "--tuned-lanes=2")["error"]


@pytest.fixture
def weightless(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    return tmp_path


def test_a_model_is_examined_without_its_weights(weightless, capfd):
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", str(weightless), "--json", "--platform", "cpu", "--dtype", "bf16"])
    model = json.loads(capfd.readouterr().out)["model"]
    assert (model["dtype"], model["fits"], model["max_model_len"]) == ("bfloat16", True, 1024)
    assert [layers["kind"] for layers in model["attention"]] == ["standard"]
    assert "linear" in model["native_ops"] + model["reference_ops"]
    assert (model["tier"], model["untraced"]) == ("native", None)


def test_the_speed_follows_from_the_shape_and_the_peaks(weightless, capfd, monkeypatch):
    monkeypatch.setattr("engine_bench.limit.measure_peaks", lambda _: Peaks(1e9, 1e11))
    monkeypatch.setattr("engine.cli.doctor_speed._MEASURING_BYTES", 0)
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", str(weightless), "--platform", "cpu", "--dtype", "float32"])
    # A reply reads 170,112 weights. A prompt multiplies by a layer's 70,656, and 6,144 more.
    assert "about 1,000 tokens a second for one reply, 290,000 for" in capfd.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words"), [("olmo2", "traced into"), ("phimoe", "slower: model.layers.0.mlp")]
)
def test_it_says_whether_transformers_code_is_traced(tmp_path, capfd, kind, words):
    (save_shrunken(kind, tmp_path) / "model.safetensors").unlink()
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", str(tmp_path), "--platform", "cpu"])
    assert words in capfd.readouterr().out


def test_a_requests_cache_stops_growing_at_its_window(weightless, tmp_path):
    values = json.loads((weightless / "config.json").read_text())
    values |= {"architectures": ["MistralForCausalLM"], "max_position_embeddings": 8192}
    (folder := tmp_path / "windowed").mkdir()
    (folder / "config.json").write_text(json.dumps(values | {"sliding_window": 128}))
    model = describe_setup(Config(str(folder), platform="cpu"))
    assert 128 <= model.kv_bytes_per_request / model.kv_bytes_per_token <= 256


def test_the_format_of_a_models_replies_is_shown(tiny_chat_llama, tmp_path, capfd):
    (template := tmp_path / "template.jinja").write_text(KINDS["xml"])
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", str(tiny_chat_llama), "--platform=cpu", f"--chat-template={template}"])
    shown = " ".join(capfd.readouterr().out.split())
    assert r"reasoning <think>\n...\n</think>" in shown
    assert r"several a turn <tool_call>\n<use=get_weather>\n<arg=city>\nRome\n</arg>" in shown


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_a_failure_with_the_fix(weightless):
    result = run_engine("doctor", weightless, "--platform=cpu", "--kv-cache-memory-bytes=900T")
    assert result.returncode == 1
    assert "fits no" in " ".join(result.stdout.split())
    assert "lower --kv-cache-memory-bytes" in result.stdout


def test_a_missing_model_still_gives_the_rest_of_the_report(tmp_path):
    report = doctor(tmp_path / "missing", "--platform", "cpu")
    assert report["selected"] == "cpu"
    assert "missing" in report["error"]


@pytest.mark.slow
def test_a_device_that_fails_to_open_is_reported(install, weightless):
    install("fast")
    assert "the device is on fire" in doctor(weightless)["error"]
