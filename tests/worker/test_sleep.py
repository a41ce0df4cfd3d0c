import json
import subprocess
import sys

import pytest

from tests.support.models import GPT2

# In a process of its own, whose memory no other test has touched.
PROGRAM = """
import json, sys, psutil, torch
from engine import LLM, SamplingParams

def resident():
    return psutil.Process().memory_info().rss

def answers():
    params = SamplingParams(seed=1, max_tokens=8, logprobs=0, ignore_eos=True)
    outputs = llm.generate([[first] * 1000 for first in range(1, 5)], params)
    return [(o.outputs[0].token_ids, o.outputs[0].cumulative_logprob) for o in outputs]

llm = LLM(sys.argv[1], platform="cpu", skip_tokenizer_init=True)
before, freed, same = answers(), {}, []
kv = 4 * 1024 * llm._model.capacity.block_bytes // llm._model.capacity.block_size
for level in (1, 2):
    awake = resident()
    llm.sleep(level)
    freed[level] = awake - resident()
    llm.wake_up()
    same.append(answers() == before)
print(json.dumps([freed[1] / kv, freed[2] / (kv + llm._model.capacity.weight_bytes), same]))
"""


@pytest.mark.slow
def test_sleep_gives_memory_back_and_waking_gives_the_same_answers():
    run = subprocess.run([sys.executable, "-c", PROGRAM, GPT2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    of_kv, of_everything, same = json.loads(run.stdout)
    assert of_kv >= 0.9
    assert of_everything >= 0.9
    assert same == [True, True]
