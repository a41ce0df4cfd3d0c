"""Several models, and each one's settings, from flags and a config file."""

import pytest
import typer
from typer.testing import CliRunner

from engine.cli.flags import with_settings
from engine.cli.model_list import ModelList
from engine.discovery import load_plugins
from engine.plugin import Config, EngineError
from engine.server.settings import ModelSettings, ServerSettings

FILE = """\
version: 1
port: 9000
max-model-len: 512
keep-alive: 10m
models:
  chat:
    model: some/model
    max-model-len: 64
    keep-alive: -1
  other/model:
"""
CHAT = Config("some/model", max_model_len=64), ModelSettings(("chat",), keep_alive="-1")
OTHER = Config("other/model", max_model_len=512), ModelSettings(keep_alive="10m")


@pytest.fixture(scope="module")
def commands():
    received, app, plugins = [], typer.Typer(), load_plugins()

    def several(models: ModelList, server: ServerSettings) -> None:
        received.append(models.named)

    def one(config: Config) -> None:
        received.append(config)

    for command in (several, one):
        app.command()(with_settings(command, lambda: plugins))
    return app, received


@pytest.fixture
def parse(commands, tmp_path):
    def parse(words, file=""):
        (tmp_path / "a.yaml").write_bytes(file.encode())
        arguments = [*words.split(), "--config", str(tmp_path / "a.yaml")]
        result = CliRunner().invoke(commands[0], arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return commands[1].pop()

    return parse


@pytest.mark.parametrize(
    "file",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "  \r\n\r\n"),
        FILE.replace("models:", "MODELS:").replace("keep-alive", "Keep_Alive"),
        FILE.replace("  chat", "- chat").replace("  other/model:", "- other/model"),
    ],
    ids=range(4),
)
def test_a_model_s_section_wins_over_the_rest_of_the_file(parse, file):
    assert parse("several", file) == [CHAT, OTHER]


def test_typed_models_and_flags_win_over_the_file(parse):
    assert parse("several") == []
    assert parse("several a b a") == [(Config(name), ModelSettings()) for name in "ab"]
    assert parse("several other/model", FILE) == [OTHER]
    assert [x.max_model_len for x, _ in parse("several --max-model-len 9", FILE)] == [9, 9]
    assert [x.model for x, _ in parse("several", "model: a\nmodels: [b, c]")] == ["a", "b", "c"]


def test_a_command_for_one_model_takes_the_section_that_it_names(parse):
    assert parse("one chat", FILE) == CHAT[0]
    with pytest.raises(EngineError, match="Name one of these: chat, other/model"):
        parse("one", FILE)


@pytest.mark.parametrize(
    ("words", "file", "message"),
    [
        ("", "models:\n  a:\n    port: 1", "line 3: 'port' holds for all models"),
        ("", "models:\n  a:\n    dtpye: half", "line 3: .*Did you mean 'dtype'"),
        ("", "models:\n  a:\n  dtype: half", "line 3: .*indent its settings"),
        ("", "models:\n- model: a", "line 2: .*name and a colon"),
        ("", "models: [a, a]", "a model 'a' already"),
        ("", "models: &x {a: {models: *x}}", "not inside a model"),
        ("", "models: [a]\nmodels: [b]", "line 2: .*only once"),
        ("a b --keep-alive soon", "", "--keep-alive.*'soon'.*such as 5m"),
        ("a b --lora-modules x=y", "", "--lora-modules suits only one model"),
        ("", "served-model-name: m", "--served-model-name suits only one model"),
        ('--speculative-config {"model":"a/b"}', "", "--speculative-config suits only one"),
    ],
    ids=range(11),
)
def test_a_fault_is_named_with_its_fix(parse, words, file, message):
    with pytest.raises(EngineError, match=message):
        parse(f"several {words}", file)
