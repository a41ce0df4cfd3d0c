"""On the CPU, a request's tokens and logprobs are the same bits however it comes to be run."""

from dataclasses import dataclass

import pytest

from engine import LLM, SamplingParams
from tests.support.models import DISTILGPT2, MEDIUM, SMALL, real_folder
from tests.support.texts import PROMPTS, english

FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
QUICK = [("tiny", format) for format in FORMATS] + [(DISTILGPT2, "int8")]
SLOW = [(SMALL, format) for format in FORMATS] + [(MEDIUM, "bfloat16")]

PROMPT_TOKENS = 270  # Several blocks, and not a multiple of any tile.
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 7, "ignore_eos": True, "logprobs": 3}
PARAMS = SamplingParams(max_tokens=24, **SAMPLED)


@dataclass
class Case:
    model: str
    settings: dict
    tiny: bool
    llm: LLM = None
    prompt: list = None
    alone: object = None

    def start(self, **settings):
        settings = self.settings | settings
        return LLM(self.model, platform="cpu", skip_tokenizer_init=self.tiny, **settings)

    def encode(self, text):
        return list(text.encode()) if self.tiny else self.llm.get_tokenizer().encode(text)

    def salted(self, salt):
        return {"prompt_token_ids": self.prompt, "cache_salt": salt}


@pytest.fixture(
    scope="module",
    params=QUICK + [pytest.param(case, marks=pytest.mark.slow) for case in SLOW],
    ids=lambda case: f"{case[0].rpartition('/')[2]}-{case[1]}",
)
def case(request, tiny_llama):
    model, format = request.param
    settings = FORMATS[format] | {"cpu_threads": 2, "max_model_len": 320}
    tiny = model == "tiny"
    case = Case(tiny_llama if tiny else real_folder(model), settings, tiny)
    with case.start() as case.llm:
        case.prompt = case.encode(english())[:PROMPT_TOKENS]
        case.alone = case.llm.generate(case.prompt, PARAMS)[0].outputs
        yield case


def test_among_fifteen_others(case):
    others = [case.encode(f"{number}. {PROMPTS[number % 8]}")[:80] for number in range(15)]
    params = [SamplingParams(max_tokens=4 + 2 * i, temperature=i % 2) for i in range(15)]
    outputs = case.llm.generate(
        [*others[:7], case.salted("crowd"), *others[7:]], [*params[:7], PARAMS, *params[7:]]
    )
    assert outputs[7].num_cached_tokens == 0
    assert outputs[7].outputs == case.alone


def test_after_a_prefix_hit(case):
    [output] = case.llm.generate(case.prompt, PARAMS)
    assert output.num_cached_tokens > 0
    assert output.outputs == case.alone


def test_scored_as_a_prompt(case):
    [reply] = case.alone
    params = SamplingParams(max_tokens=0, prompt_logprobs=PARAMS.logprobs)
    [output] = case.llm.generate(case.prompt + reply.token_ids, params)
    assert output.prompt_logprobs[PROMPT_TOKENS:] == reply.logprobs


def test_with_any_prefill_chunk_and_on_one_thread(case):
    # A real model is slow to start. Its chunks of one token are in test_scored_as_a_prompt.
    for chunk, threads in [(1, 2), (7, 2), (100, 2), (512, 1)] if case.tiny else [(23, 1)]:
        with case.start(max_num_batched_tokens=chunk, cpu_threads=threads) as llm:
            assert llm.generate(case.prompt, PARAMS)[0].outputs == case.alone, (chunk, threads)
            decoded = PARAMS.max_tokens - 1 - llm.stats().accepted_tokens
            assert llm.stats().steps >= PROMPT_TOKENS // chunk + decoded


def test_after_preemption(case):
    capacity = case.llm._model.capacity
    # Room for both prompts and one block more, which the older request takes as it grows.
    blocks = -(-PROMPT_TOKENS // capacity.block_size) + 2
    older = SamplingParams(max_tokens=3 * capacity.block_size, ignore_eos=True)
    with case.start(
        kv_cache_memory_bytes=blocks * capacity.block_bytes,
        max_model_len=PROMPT_TOKENS + PARAMS.max_tokens,
        enable_prefix_caching=False,
    ) as llm:
        outputs = llm.generate([[5] * (capacity.block_size - 4), case.prompt], [older, PARAMS])
        assert llm.stats().preemptions > 0
    assert outputs[1].outputs == case.alone
