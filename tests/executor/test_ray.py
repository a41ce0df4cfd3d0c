import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from engine import LLM, SamplingParams
from tests.support.models import DISTILGPT2, real_folder

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--kill-child",
    "--mount-proc",
    "--fork",
]
PROMPT = "The capital of France is"


@pytest.mark.slow
def test_two_ray_nodes_serve_the_model_and_outlast_a_cut_link():
    if not (find_spec("ray") and all(map(shutil.which, ["ip", "unshare", "nsenter"]))):
        pytest.skip("it needs Ray, iproute2 and util-linux")
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this user may not make namespaces")
    folder = real_folder(DISTILGPT2)
    with LLM(folder, dtype="float32", max_model_len=256) as llm:
        (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=8))
    settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    settings["RAY_USAGE_STATS_ENABLED"] = "0"
    settings["RAY_worker_niceness"] = "0"  # Or other tests starve them.
    with tempfile.TemporaryDirectory() as short:  # Ray puts sockets in it, whose paths are limited.
        nodes = subprocess.run(
            [*ISOLATED, sys.executable, "-m", "tests.executor.ray_nodes", folder, PROMPT],
            cwd=Path(__file__).parents[2],
            env=os.environ | settings | {"RAY_TMPDIR": short},
            capture_output=True,
            text=True,
            timeout=1200,
        )
    assert nodes.returncode == 0, nodes.stderr[-8000:]
    assert json.loads(nodes.stdout) == [result.outputs[0].text] * 5
