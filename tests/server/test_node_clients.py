"""The Codex CLI and the Vercel AI SDK, unchanged, each in a tool loop with a scripted model.

They are installed apart, by npm, under ENGINE_CACHE_DIR (~/.cache/engine).
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.agents import BLOCK, agent_stage, save_agent_model, thought
from tests.support.dialects import KEY, call

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("node"), reason="These clients need Node.js."),
]

SOURCES = Path(__file__).with_name("node_clients")
CODEX_CONFIG = """
model = "m"
model_provider = "engine"
model_context_window = 32768
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[features]  # These would call on other servers, or leave a process behind.
apps = false
daemon_auto_start = false
daemon_updates = false
model_catalog_lookup = false
plugins = false
remote_plugin = false

[model_providers.engine]
name = "engine"
base_url = "URL/v1"
env_key = "ENGINE_API_KEY"
request_max_retries = 0
stream_max_retries = 0
"""


@pytest.fixture(scope="module")
def modules():
    folder = Path(os.environ.get("ENGINE_CACHE_DIR", "~/.cache/engine")).expanduser()
    folder /= "node-clients"
    wanted, stamp = (SOURCES / "package.json").read_text(), folder / "installed.json"
    if not stamp.exists() or stamp.read_text() != wanted:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "package.json").write_text(wanted)
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier"]
        subprocess.run(["npm", "install", "--ignore-scripts", *quiet], cwd=folder, check=True)
        stamp.write_text(wanted)
    return folder / "node_modules"


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with agent_stage(save_agent_model(tmp_path_factory.mktemp("agent"))) as stage:
        yield stage


def run(home, *command):
    """With none of the user's own settings or keys."""
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "DO_NOT_TRACK": "1",
        "ENGINE_API_KEY": KEY,
    }
    done = subprocess.run(
        command, cwd=home, env=env, input="", capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def test_codex_finishes_a_tool_loop(agent, modules, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.replace("URL", agent.url))
    # A tool in a namespace, and one that needs no sandbox, which a container may not allow.
    asks = thought("Look it up.") + call("goals__get_goal")
    agent.says(asks, "There is no goal.")
    codex = (modules / ".bin/codex", "exec", "--strict-config", "--skip-git-repo-check", "--json")
    events = list(map(json.loads, run(tmp_path, *codex, "What is the goal?").splitlines()))

    assert events[-2]["item"]["text"] == "There is no goal."
    first, second = agent.prompts[-2:]
    assert second.startswith(f"{first}{asks}<|im_end|>\n<|im_start|>tool\n")
    result = second.rpartition("<|im_start|>tool\n")[2].partition("<|im_end|>")[0]
    assert json.loads(result)["goal"] is None
    first_tokens = len(agent.llm.get_tokenizer().encode(first))
    assert events[-1]["usage"]["cached_input_tokens"] > first_tokens - BLOCK
    # The script's grammar stood in for that of Codex's tools, which must compile too.
    agent.llm._model.processor.prepare("Hi", agent.params[-1], None, None)


@pytest.mark.parametrize(("stream", "store"), [(False, True), (True, True), (True, False)])
def test_the_vercel_ai_sdk_finishes_a_tool_loop(agent, modules, tmp_path, stream, store):
    (tmp_path / "node_modules").symlink_to(modules)
    script = shutil.copy(SOURCES / "vercel.mjs", tmp_path)
    asks = thought("Look it up.") + "One moment." + call("get_weather", city="Paris")
    agent.says(asks, "It is foggy.")
    settings = {
        "baseURL": f"{agent.url}/v1",
        "stream": stream,
        "options": {} if store else {"store": False},
    }
    report = json.loads(run(tmp_path, "node", script, json.dumps(settings)))

    assert report["text"] == "It is foggy."
    kinds = [item.get("type") for item in report["sent"][1]["input"]]
    assert ("item_reference" in kinds) == store
    first, second = agent.prompts[-2:]
    assert second.startswith(f"{first}{asks}<|im_end|>\n<|im_start|>tool\nFog in Paris")
    before, after = report["usage"]
    assert after["inputTokenDetails"]["cacheReadTokens"] > before["inputTokens"] - BLOCK
