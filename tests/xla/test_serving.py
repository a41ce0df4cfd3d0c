from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import engine_xla
from engine import LLM, SamplingParams
from engine.plugin import Bucket, EngineError, Limits
from engine_conformance import check_platform
from engine_xla.graphs import XlaGraphs
from tests.support.models import GPT2, load_reference, reference_logprobs, save_tiny_llama
from tests.support.server import serve


@pytest.fixture
def compilations():
    """Grows by one each time that XLA compiles."""
    events = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_mixed_requests_match_transformers_and_compile_nothing(tmp_path, compilations):
    # With four layers, three of them share one program.
    folder = save_tiny_llama(tmp_path, num_hidden_layers=4)
    settings = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**20}
    random = np.random.default_rng(0)
    prompts = [random.integers(300, size=length).tolist() for length in (1, 150, 7, 33, 64)]
    params = [
        SamplingParams(temperature=0, max_tokens=3 + 4 * i, ignore_eos=True, prompt_logprobs=top)
        for i, top in enumerate((None, None, 0, 0, None))
    ]
    with LLM(str(folder), platform="xla", skip_tokenizer_init=True, **settings) as llm:
        at_start = len(compilations)
        outputs = llm.generate(prompts, params)
    assert len(compilations) == at_start > 0
    assert jax.config.jax_platforms == "cpu"

    reference = load_reference(folder)
    for prompt, output in zip(prompts, outputs, strict=True):
        reply = list(output.outputs[0].token_ids)
        best = reference_logprobs(reference, prompt + reply)[len(prompt) - 1 : -1].argmax(axis=1)
        assert reply == best.tolist()


@pytest.mark.parametrize(
    ("tokens", "seqs", "context"), [(128, 16, 8192), (1, 1, 2), (8, 100, 50), (2048, 3, 40)]
)
def test_a_bucket_holds_every_step_that_the_limits_allow(tokens, seqs, context):
    graphs = XlaGraphs(None)
    limits = graphs.constrain(Limits(tokens, seqs, min(tokens, 128), context))
    assert not limits.mixed_batches
    buckets, rows = graphs.buckets(limits), limits.max_logit_rows
    decodes = [Bucket(n, n, min(n, rows), 1, context) for n in range(1, min(seqs, tokens) + 1)]
    prefills = [Bucket(n, 1, min(n, rows), n, context) for n in range(1, min(tokens, context) + 1)]
    assert all(any(bucket.holds(step) for bucket in buckets) for step in decodes + prefills)


def test_its_attention_is_refused_on_another_platform(tiny_llama):
    with pytest.raises(EngineError, match="needs --platform xla"):
        LLM(str(tiny_llama), platform="cpu", attention_backend="xla", skip_tokenizer_init=True)


def test_it_is_at_most_800_lines():
    sources = Path(engine_xla.__file__).parent.rglob("*.py")
    assert 0 < sum(len(path.read_text("utf-8").splitlines()) for path in sources) <= 800


@pytest.mark.slow
def test_it_passes_the_whole_check():
    report = check_platform("xla")
    assert report.ok, report.to_text()
    assert report.counts["not run"] == 0


@pytest.mark.slow
def test_a_real_model_serves_the_same_greedy_text_as_the_cpu():
    story = "The lighthouse keeper counted the ships that passed each night. "
    prompts = ["Hi", "The French capital city of", story, "def fibonacci(n):", story * 16]

    def texts(server):
        client = server.client()

        def complete(index):
            return (
                client.completions.create(
                    model=GPT2, prompt=prompts[index], temperature=0, max_tokens=12 + 3 * index
                )
                .choices[0]
                .text
            )

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(complete, range(len(prompts))))

    with serve(GPT2, "--platform", "cpu", "--dtype", "float32") as server:
        expected = texts(server)
    logged = {"JAX_LOG_COMPILES": "1"}
    with serve(GPT2, "--platform", "xla", "--dtype", "float32", env=logged) as server:
        at_start = server.log.count("Finished XLA compilation")
        assert texts(server) == expected
        assert server.log.count("Finished XLA compilation") == at_start > 0
    assert "Paris" in expected[1]
