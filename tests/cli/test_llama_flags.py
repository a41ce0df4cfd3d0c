import re

import pytest

from engine.cli import llama_flags
from engine.cli.app import find_command, run
from engine.cli.llama_flags import translate
from engine.cli.terminal import flags_of
from engine.plugin import EngineError


@pytest.fixture(scope="module")
def flags():
    return flags_of(find_command(["serve"]))


@pytest.fixture
def started(monkeypatch):
    """The settings that a command line would start a server with."""
    from engine.discovery import Plugins
    from engine.plugin import Config
    from engine.server.settings import ServerSettings

    def start(line):
        found = []

        def serve(config: Config, server: ServerSettings, plugins: Plugins) -> None:
            found.extend((config, server))

        monkeypatch.setattr("engine.cli.serve.serve", serve)
        with pytest.raises(SystemExit) as ended:
            run(["serve", *line.split()])
        assert ended.value.code == 0
        return found

    return start


def test_a_script_for_llama_server_starts(started, caplog):
    config, server = started("-m a.gguf -c 8192 -t 3 -np 2 --jinja -fa -a x,y --temp 0.5 --port 1")
    assert (config.model, config.max_model_len, config.max_num_seqs) == ("a.gguf", 4096, 2)
    assert config.platform_options == {"cpu": {"threads": 3}}
    assert config.override_generation_config == {"temperature": 0.5}
    assert (server.served_model_name, server.port) == (("x", "y"), 1)
    assert "--jinja changes nothing" in caplog.text


def test_a_script_for_vllm_starts(started):
    config, server = started(
        "m --runner pooling --dtype half --generation-config vllm --served-model-name a b --port 1"
    )
    assert (config.runner, config.dtype, config.generation_config) == ("pooling", "float16", "vllm")
    assert server.served_model_name == ("a", "b")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-hf a/b", "--model=a/b:Q4_K_M"),
        ("--hf-repo=a/b:q8_0", "--model=a/b:q8_0"),
        ("-hf a/b -hff b-F16-00001-of-00002.gguf", "--model=a/b:b-F16"),
        ("m --ctx_size 0 --parallel -1 --threads -1 -n -1 -s -1 -fa on", "m"),
        ("m -c 64 -np 2 -kvu", "m --max-model-len=64 --max-num-seqs=2"),
        ("m -t 4 -ngl 99", "m"),
        ("m --seed -1 --cache-reuse 256", "m"),
        ("m --seed=-1", "m"),
        ("m --seed 1", "m --seed 1"),
        ("m -t 4 -ngl 0", "m --platform=cpu --cpu-threads=4"),
        ("m --embeddings --api-key -t -- -c", "m --api-key -t --runner=pooling -- -c"),
    ],
)
def test_flags_are_respelt(flags, typed, meant):
    assert translate(typed.split(), flags) == meant.split()


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("m -ctk q8_0", "Use --kv-cache-dtype"),
        ("m -c", "-c needs a value"),
        ("m --top-k many", "takes a number"),
        ("-m a -hf a/b", "given twice"),
        ("m --temp 1 --override-generation-config {}", "given twice"),
        ("m -hff a.gguf", "with -hf"),
    ],
)
def test_mistakes_are_named(flags, typed, message):
    with pytest.raises(EngineError, match=message):
        translate(typed.split(), flags)


def test_the_tables_recommend_only_flags_that_exist_and_describe_only_others(flags):
    tables = llama_flags.SPELLINGS | llama_flags.NEEDLESS | llama_flags.INSTEAD
    assert set(re.findall(r"--[a-z-]+", " ".join(tables.values()))) <= set(flags)
    assert not set(" ".join(tables | llama_flags.SAMPLING).split()) & set(flags)
