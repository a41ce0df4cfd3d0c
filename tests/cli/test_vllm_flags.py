import re

import pytest

from engine.cli.app import COMMANDS, find_command
from engine.cli.config_file import read_config_file
from engine.cli.terminal import flags_of
from engine.cli.vllm_flags import translate
from engine.discovery import build_config, load_plugins, vllm
from engine.plugin import Config, EngineError


@pytest.fixture(scope="module")
def flags():
    """Of each command."""
    plugins = load_plugins()
    return {words: flags_of(find_command(words.split(), plugins)) for words in COMMANDS}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("m -tp 2 -q=int8", "m --tensor-parallel-size 2 --quantization=int8"),
        ("m --disable_log_requests", "m --no-enable-log-requests"),
        ("--trust-remote-code m --enable-lora=false --port 1", "m --port 1"),
        ("--lora_modules a=x b=y m c=z", "--lora-modules a=x --lora-modules b=y m c=z"),
        ("--lora-modules=a=x b=y", "--lora-modules=a=x --lora-modules b=y"),
        ("m --api-key -tp --unknown", "m --api-key -tp --unknown"),
        ("-- -tp", "-- -tp"),
        ("serve m --served-model-name a b", "serve m --served-model-name a --served-model-name b"),
        ("serve --served-model-name a m", "serve --served-model-name a m"),
        ("run-batch --served-model-name a m", "run-batch --served-model-name a m"),
    ],
)
def test_a_command_line_for_vllm_is_respelt(flags, typed, meant):
    assert translate(typed.split(), flags["serve"]) == meant.split()


def test_what_we_lack_is_refused_with_advice(flags):
    with pytest.raises(EngineError, match=r"--kv-offloading-size.* Use --swap-space"):
        translate(["m", "--kv-offloading-size=4"], flags["serve"])
    with pytest.raises(EngineError, match="use --base-url"):
        translate(["--port", "8000"], flags["bench serve"])


@pytest.mark.parametrize("typed", ["--no-enable-chunked-prefill", "--enable-chunked-prefill=False"])
def test_turning_off_what_is_always_on_is_refused(flags, typed, tmp_path):
    (file := tmp_path / "engine.yaml").write_text("enable-chunked-prefill: no")
    for attempt in (
        lambda: translate(["m", typed], flags["serve"]),
        lambda: read_config_file(file, []),
        lambda: build_config(load_plugins(), {"model": "m", "enable_chunked_prefill": False}),
    ):
        with pytest.raises(EngineError, match=r"--no-enable-chunked-prefill.* always prefilled"):
            attempt()


def test_a_needless_switch_is_noted_with_its_value_which_must_be_one(caplog):
    plugins = load_plugins()
    build_config(plugins, {"model": "m", "enable_lora": False, "enable_chunked_prefill": None})
    assert "enable_lora=False (--no-enable-lora) changes nothing" in caplog.text
    with pytest.raises(EngineError, match="must be true or false"):
        build_config(plugins, {"model": "m", "enable_lora": "adapters/sql"})


@pytest.mark.parametrize("name", ["enable-prefix-caching", "enable-chunked-prefill"])
def test_a_value_after_a_switch_is_not_taken_for_the_model(flags, name):
    with pytest.raises(EngineError, match=f"Write --{name} or --no-{name}"):
        translate([f"--{name}", "False"], flags["serve"])


def test_python_arguments_get_the_same_note_and_advice(caplog):
    plugins = load_plugins()
    assert build_config(plugins, {"model": "m", "trust_remote_code": True}) == Config("m")
    assert "Code that comes with a model is never run" in caplog.text
    with pytest.raises(EngineError, match="Set HF_HUB_CACHE"):
        build_config(plugins, {"model": "m", "download_dir": "/data"})
    with pytest.raises(EngineError, match="quantised already"):
        build_config(plugins, {"model": "m", "quantization": "AWQ"})


def test_the_tables_recommend_only_flags_that_exist_and_describe_only_others(flags):
    ours = {flag for each in flags.values() for flag in each}
    said = " ".join([*vllm.SPELLINGS.values(), *vllm.NEEDLESS.values(), *vllm.INSTEAD.values()])
    assert set(re.findall(r"--[a-z-]+", said)) <= ours
    assert not {"--" + name.replace("_", "-") for name in vllm.NEEDLESS | vllm.INSTEAD} & ours
