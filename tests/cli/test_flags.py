from dataclasses import dataclass
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from engine.cli.flags import PlatformOptions, with_settings
from engine.discovery import load_plugins, resolve_options
from engine.plugin import Config, EngineError, setting

CLEAN = """\
model: some/model
dtype: float32
max-model-len: 512
enable-prefix-caching: false
kv-cache-memory-bytes: 2G
port: 9000
key: 0123
"""
EXPECTED = Config(
    "some/model",
    dtype="float32",
    max_model_len=512,
    enable_prefix_caching=False,
    kv_cache_memory_bytes=2**31,
)


@dataclass(frozen=True)
class Own:
    port: int = setting(8000, help="A port.", ge=0)
    key: str | None = setting(None, help="A key.")
    names: tuple[str, ...] = setting((), help="Some names.")


@pytest.fixture
def parse(tmp_path):
    """Run a command with these flags and this config file, and return what it was given."""

    def parse(flags="", file=None):
        received, app = [], typer.Typer()

        def command(config: Config, own: Own) -> None:
            received.extend([config, own])

        app.command()(with_settings(command, load_plugins))
        arguments = flags.split()
        if file is not None:
            (tmp_path / "a.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            arguments += ["--config", str(tmp_path / "a.yaml")]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return received

    return parse


def test_flags_fill_the_config_and_the_command_s_own_settings(parse):
    flags = "some/model --dtype FLOAT32 --max-model-len=512 --no-enable-prefix-caching"
    flags += " --kv-cache-memory-bytes 2G --port 0 --names a --names b"
    assert parse(flags) == [EXPECTED, Own(port=0, names=("a", "b"))]
    assert parse("--model m") == parse("m") == [Config("m"), Own()]


@pytest.mark.parametrize(
    "file",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\ufeff\r\n# Mine\r\n" + CLEAN.replace("\n", "  \r\n\r\n"),
        CLEAN.encode("utf-16"),
        "---\n" + CLEAN.rstrip(),
        CLEAN.replace("-", "_"),
        CLEAN.upper().replace("SOME/MODEL", "some/model"),
        CLEAN.replace("float32", "' Float32 '").replace("512", '"512"'),
        CLEAN.replace("enable-prefix-caching: false", "no-enable-prefix-caching: yes"),
        CLEAN.replace("port", "--port") + "seed:\nquantization: null\n",
        CLEAN + "Version: '1'\n",
        CLEAN + "trust-remote-code: true\n",
    ],
    ids=range(13),
)
def test_a_file_as_people_save_it_gives_the_clean_file_s_result(parse, file):
    assert parse(file=file) == [EXPECTED, Own(port=9000, key="0123")]


def test_flags_win_over_the_file_even_when_they_give_the_default(parse):
    config, own = parse("other --enable-prefix-caching --dtype auto --port 8000", CLEAN)
    assert (config.model, config.enable_prefix_caching, config.dtype) == ("other", True, "auto")
    assert (config.max_model_len, own.port) == (512, 8000)


def test_a_file_may_be_empty_hold_lists_and_hold_the_server_s_keys(parse):
    assert parse("m", "\n# Nothing yet\n") == parse("m", "host: 127.0.0.1") == [Config("m"), Own()]
    assert parse("m", "names: [a, 1]")[1].names == ("a", "1")
    assert parse("m", "names: a")[1].names == ("a",)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("\nmax-modle-len: 1", "line 2: .*'max-modle-len'. Did you mean 'max-model-len'"),
        ("max_modle_len: 1", "Did you mean 'max_model_len'"),
        ("prot: 1", "Did you mean 'port'"),
        ("port: 1\nseed: 2\nport: 1", "line 3: 'port' is already set on line 1"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "already set on line 1"),
        ("seed: 1\nport: -1", "line 2: port .* at least 0"),
        ("port:", "port .* is empty"),
        ("dtype: [float32]", "not a list"),
        ("dtype: &loop [*loop]", "not a list"),
        ("[a]: 1", "A key must be"),
        ("port=1", "lines of `name: value`"),
        ("seed: 1\n\tport: 1", "line 2: This is not YAML"),
        ("seed: 1\n---\nport: 1", "line 2: This is not YAML"),
        (b"key: caf\xe9", "Save it as UTF-8"),
        ("seed: " + "[" * 5000, "nested too deeply"),
        ("#" * 70_000, "too large"),
        ('key: "D:\\U20240101"', "single quotes"),
        ("a-later-key: 1\nversion: 2", "line 2: .*version 1 only"),
        ("download-dir: /data", "line 1: .*HF_HUB_CACHE"),
    ],
    ids=range(19),
)
def test_a_faulty_file_is_named_with_the_line_and_the_cause(parse, file, message):
    with pytest.raises(EngineError, match=f"a.yaml.*{message}"):
        parse("m", file)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "No model was given"),
        ("a --model b", "Two models"),
        ("m --config /nowhere/a.yaml", "Cannot read the config file /nowhere/a.yaml: No such"),
        ("m --config ~no-such-user/a.yaml", "Cannot read the config file"),
        ("m --config /", "Is a directory"),
    ],
)
def test_faulty_flags_are_named(parse, flags, message):
    with pytest.raises(EngineError, match=message):
        parse(flags)


def test_a_plugin_s_options_are_flags_and_keys(install, parse):
    plugins = install("tuned")
    config, _ = parse("m --no-tuned-fused --tuned-lanes 2", "tuned-mode: turbo\ntuned_lanes: 3")
    options = plugins.platforms["tuned"].options(lanes=2, mode="Turbo", fused=False)
    assert resolve_options(plugins.platforms["tuned"], config).platform_options == options


def test_a_command_may_take_the_platforms_options_alone(install):
    install("tuned")
    received, app = [], typer.Typer()

    def command(options: PlatformOptions) -> None:
        received.append(options)

    app.command()(with_settings(command, load_plugins))
    CliRunner().invoke(app, ["--tuned-pool-bytes", "1K"], catch_exceptions=False)
    assert received == [{"tuned_pool_bytes": 1024}]


def test_an_object_may_be_json_or_yaml(parse):
    typed = '{"method":"ngram","num_speculative_tokens":3}'
    given = [
        parse(f"m --speculative-config {typed}"),
        parse("m", f"speculative-config: {typed}"),
        parse("m", f"speculative-config: '{typed}'"),
        parse("m", "speculative-config:\r\n  method: ngram\r\n  num_speculative_tokens: 3\r\n"),
    ]
    right = {"method": "ngram", "num_speculative_tokens": 3}
    assert [config.speculative_config for config, _ in given] == [right] * 4


@pytest.mark.parametrize("typed", ["ngram", "[1]", "{'a':1}", "[" * 100_000], ids=range(4))
def test_what_is_not_an_object_is_refused(parse, typed):
    with pytest.raises(EngineError, match="must be a JSON object"):
        parse(f"m --speculative-config {typed}")


@pytest.mark.parametrize("words", ["m hi", "--model m hi", "hi --config e.yaml"])
def test_the_only_argument_is_the_prompt_if_the_model_is_named_elsewhere(
    words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "e.yaml").write_text("model: m")
    received, app = [], typer.Typer()

    def command(config: Config, prompt: Annotated[str | None, typer.Argument()] = None) -> None:
        received.extend([config.model, prompt])

    app.command()(with_settings(command, load_plugins))
    CliRunner().invoke(app, words, catch_exceptions=False)
    assert received == ["m", "hi"]


def test_a_config_file_given_as_the_model_is_refused(parse, tmp_path):
    with pytest.raises(EngineError, match="use --config"):
        parse(str(tmp_path / "a.yaml"), "port: 1")
