"""Launch to first token, against `import torch` and against a transformers script."""

import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from statistics import median
from typing import Any

from benchmarks.harness.cache import model_folder
from benchmarks.harness.checks import Check, run_checks
from engine.plugin import EngineError
from engine_bench.startup import time_launch

_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokens = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=1)
print(repr(tokenizer.decode(tokens[0])), flush=True)
"""


@cache  # It is the same for every width.
def time_transformers(model: str) -> float:
    """Given the folder, so that it spends no time on the network."""
    command = [sys.executable, "-c", _SCRIPT, str(model_folder(model))]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        if not process.stdout.readline():
            raise EngineError(f"transformers could not run {model}.")
        return time.perf_counter() - start


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    model_folder(args.model)  # Any download comes before the clock starts.
    launches = [time_launch("warm", settings) for _ in range(args.rounds)]
    ours = [launch.first_token_seconds for launch in launches]
    others = {
        "`import torch`": (2, [launch.import_torch_seconds for launch in launches]),
        "a transformers script": (1, [time_transformers(args.model)]),
    }
    for name, (most, theirs) in others.items():
        ratio = median(ours) / median(theirs)
        yield Check(
            f"Launch to first token, against {name}",
            f"{ratio:.2f}x: {median(ours):.2f} s against {median(theirs):.2f} s",
            f"at most {most}x",
            ratio <= most,
            {"ratio": ratio, "ours_seconds": ours, "theirs_seconds": theirs},
        )


if __name__ == "__main__":
    run_checks("startup", __doc__, measure, rounds=3, widths="bf16,int8,int4")
