import asyncio
import threading
from dataclasses import replace

import pytest

from engine import (
    AsyncLLM,
    EngineError,
    EngineStoppedError,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from engine.executor.executor import LocalExecutor
from engine.grammar.masks import Grammar, _MaskMaker
from engine.runtime import client
from tests.support.models import ONE_TOKEN_A_STEP

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
SHORT = SamplingParams(max_tokens=12, ignore_eos=True, seed=0)


class Gate:
    """Stands before the executor, to hold its steps up or to break it."""

    def __init__(self):
        self.open, self.reached, self.fault = threading.Event(), threading.Event(), None
        self.open.set()

    def pass_through(self):
        self.reached.set()
        assert self.open.wait(30)
        if self.fault:
            raise self.fault

    async def hold(self):
        self.open.clear()
        self.reached.clear()
        assert await asyncio.to_thread(self.reached.wait, 30)


@pytest.fixture(scope="module")
def llm(tiny_chat_llama):
    with AsyncLLM(tiny_chat_llama, max_num_seqs=4) as llm:
        yield llm


@pytest.fixture
def gated(tiny_llama, monkeypatch):
    gate, submit = Gate(), LocalExecutor.submit
    monkeypatch.setattr(LocalExecutor, "submit", lambda *args: gate.pass_through() or submit(*args))
    with AsyncLLM(tiny_llama, skip_tokenizer_init=True, max_num_seqs=2, **ONE_TOKEN_A_STEP) as llm:
        yield llm, gate
        gate.open.set()


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def drained(llm):
    while (stats := llm.stats()).running or stats.waiting:
        await asyncio.sleep(0.002)
    return stats


def test_deltas_add_up_to_the_cumulative_and_the_final_output(llm, monkeypatch):
    monkeypatch.setattr(client, "_WAKE_INTERVAL", 0)
    params = replace(SHORT, n=2, logprobs=2, prompt_logprobs=1)

    async def collect(kind):
        return [
            out async for out in llm.generate("Hi there", replace(params, output_kind=kind), "a")
        ]

    cumulative, deltas, [final] = (run(collect(kind)) for kind in RequestOutputKind)
    assert cumulative[-1] == final
    assert [out.finished for out in deltas] == [False] * (len(deltas) - 1) + [True]
    assert [out.prompt_logprobs for out in deltas if out.prompt_logprobs] == [final.prompt_logprobs]
    for whole in final.outputs:
        parts = [part for out in deltas for part in out.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [table for part in parts for table in part.logprobs] == whole.logprobs
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


@pytest.mark.parametrize(("kind", "wakes"), [("final_only", 1), ("delta", 2)])
def test_the_loop_is_woken_for_first_and_last_tokens_and_once_for_all(
    gated, monkeypatch, kind, wakes
):
    llm, gate = gated
    monkeypatch.setattr(client, "_WAKE_INTERVAL", 1000)

    async def main():
        loop, calls = asyncio.get_running_loop(), []
        blocker = await llm.submit([3], replace(ENDLESS, output_kind="final_only"))
        await gate.hold()
        blocker.abort()
        streams = [await llm.submit([t], replace(SHORT, output_kind=kind)) for t in (4, 5)]
        post = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *args, **kw: calls.append(args) or post(*args, **kw)
        gate.open.set()
        for stream in streams:
            async for _ in stream:
                pass
        return len(calls) - 1  # One is for the blocker.

    assert run(main()) == wakes


@pytest.mark.parametrize("how", ["break", "cancel", "drop", "by id", "by ids"])
def test_a_consumer_that_leaves_frees_its_work(llm, how):
    async def consume():
        async for _ in llm.generate("Hi", ENDLESS):
            if how == "break":
                break
            asyncio.current_task().cancel()

    async def main():
        if how == "drop":
            await llm.submit("Hi", ENDLESS)
        elif how.startswith("by id"):
            stream = await llm.submit("Hi", ENDLESS, "mine")
            await llm.abort("mine" if how == "by id" else ("none", "mine"))
            assert (await stream.result()).outputs[0].finish_reason == "abort"
        else:
            await asyncio.wait([asyncio.create_task(consume())])
        return await drained(llm)

    before, after = llm.stats(), run(main())
    assert after.finished["abort"] == before.finished["abort"] + 1
    assert after.kv_blocks_used == 0


def test_a_request_can_be_aborted_while_it_is_being_prepared(llm):
    async def main():
        submitting = asyncio.create_task(llm.submit("Hi", replace(ENDLESS, n=2), "mine"))
        await asyncio.sleep(0)
        assert not submitting.done()
        await llm.abort("mine")
        aborted = await (await submitting).result()
        return aborted, await (await llm.submit("Hi", SHORT, "mine")).result()

    aborted, next_of_that_id = run(main())
    assert [choice.finish_reason for choice in aborted.outputs] == ["abort", "abort"]
    assert next_of_that_id.outputs[0].finish_reason == "length"


def test_consumers_that_never_read_hold_up_nobody_and_lose_nothing(llm):
    async def main():
        unread = [await llm.submit("Hi", SHORT) for _ in range(9)]
        last = await (await llm.submit("Hi", SHORT)).result()
        return last, [await anext(stream) for stream in unread]

    last, others = run(main())
    assert [other.outputs for other in others] == [last.outputs] * 9


def test_a_grammar_that_fails_in_mid_reply_fails_only_its_request(llm, monkeypatch):
    advance = Grammar.advance
    monkeypatch.setattr(Grammar, "advance", lambda grammar, _: advance(grammar, 1000))
    doomed = replace(SHORT, n=2, structured_outputs=StructuredOutputsParams(regex="[0-9]{9}"))

    async def main():
        bad, good = await llm.submit("Hi", doomed), await llm.submit("Hi", SHORT)
        with pytest.raises(RequestError, match="grammar"):
            await bad.result()
        return await good.result(), await drained(llm)

    output, stats = run(main())
    assert len(output.outputs[0].token_ids) == 12
    assert (stats.finished["error"], stats.kv_blocks_used) == (2, 0)


@pytest.mark.parametrize(
    "form",
    [
        {"grammar": "start: /[0-9]{9}/"},
        {"regex": "[0-9]{9}"},
        {"json": {"type": "string", "pattern": "^[0-9]{9}$"}},
    ],
    ids=lambda form: min(form),
)
def test_a_mask_that_takes_long_holds_up_only_its_own_request(llm, monkeypatch, form):
    params = replace(SHORT, structured_outputs=StructuredOutputsParams(**form))
    other = replace(SHORT, structured_outputs=StructuredOutputsParams(regex="[a-z]{4}"))

    async def answer(params):
        return (await (await llm.submit("Hi", params)).result()).outputs

    async def main():
        expected = [await answer(each) for each in (params, SHORT, other)]
        gate, make = Gate(), _MaskMaker.make

        def make_late(*args):
            if not gate.reached.is_set():
                gate.pass_through()
            return make(*args)

        monkeypatch.setattr(_MaskMaker, "make", make_late)
        stalled = asyncio.create_task(answer(params))
        await gate.hold()
        assert [await answer(SHORT), await answer(other)] == expected[1:]
        assert not stalled.done()
        gate.open.set()
        assert await stalled == expected[0]

    run(main())


def test_long_prompts_and_grammars_are_prepared_on_other_threads(llm, monkeypatch):
    threads, encode = set(), llm._model.tokenizer.encode
    spy = lambda *args, **kw: threads.add(threading.current_thread()) or encode(*args, **kw)  # noqa: E731
    monkeypatch.setattr(llm._model.tokenizer, "encode", spy)
    form = StructuredOutputsParams(json_object=True)
    run(llm.submit(" information" * 250, SamplingParams(max_tokens=0)))
    run(llm.submit("Hi", SamplingParams(max_tokens=0, structured_outputs=form)))
    assert len(run(llm._tokenize(" a" * 2000))) == 2000
    assert threads
    assert threading.current_thread() not in threads


def test_statistics_show_the_queue_a_stall_and_the_totals(gated):
    llm, gate = gated

    async def main():
        first = await llm.submit([3], ENDLESS)
        await anext(first)
        await gate.hold()
        streams = [await llm.submit([4, 5], SHORT) for _ in range(3)]
        await asyncio.sleep(0.05)
        held = llm.stats()
        first.abort()
        gate.open.set()
        outputs = [await stream.result() for stream in (first, *streams)]
        return held, sum(len(output.outputs[0].token_ids) for output in outputs)

    held, tokens = run(main())
    assert (held.running, held.waiting) == (1, 3)
    assert held.kv_blocks_used > 0
    assert held.stalled_seconds >= 0.05
    done = llm.stats()
    assert done.finished == {"stop": 0, "length": 3, "abort": 1, "error": 0}
    assert (done.prompt_tokens, done.generated_tokens) == (7, tokens)
    sample = llm._model.client.latencies.registry.get_sample_value
    assert sample("engine_time_to_first_token_seconds_count") == 4
    assert sample("engine_inter_token_latency_seconds_count") == tokens - 4
    assert sample("engine_e2e_request_latency_seconds_count") == 3


@pytest.mark.parametrize("fault", [MemoryError("the device is gone"), EngineError("gone")])
def test_when_the_worker_dies_every_request_hears_of_it(gated, fault):
    llm, gate = gated

    async def main():
        streams = [await llm.submit([3], ENDLESS)]
        await gate.hold()
        streams += [await llm.submit([3], ENDLESS) for _ in range(3)]
        gate.fault = fault
        gate.open.set()
        for stream in streams:
            with pytest.raises(EngineStoppedError, match="gone"):
                await stream.result()
        with pytest.raises(EngineStoppedError, match="gone"):
            await llm.submit([3], SHORT)

    run(main())
    assert "gone" in llm.stats().stopped


def test_closing_ends_unfinished_requests_with_an_error(gated):
    llm, _ = gated

    async def main():
        async with llm:
            stream = await llm.submit([3], replace(ENDLESS, n=8))
        with pytest.raises(EngineStoppedError, match="closed"):
            await stream.result()

    run(main())
