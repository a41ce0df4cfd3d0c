import json
import subprocess
import sys

import pytest

from benchmarks.harness.options import ROOT
from tests.support.models import save_tiny_llama


@pytest.mark.slow
def test_host_time_finds_the_replays_inside_the_engine_and_saves_its_check(tmp_path):
    shape = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    model = save_tiny_llama(tmp_path / "tiny", tokenizer=True, **shape)
    flags = f"--model {model} --rounds 1 --output-dir {tmp_path}".split()
    subprocess.run([sys.executable, "-m", "benchmarks.host_time", *flags], check=True, cwd=ROOT)
    [check] = json.loads((tmp_path / "host_time-tiny.json").read_text())["checks"]
    assert set(check["figures"]) == {"short_seconds", "long_seconds"}
