"""Every route gives a request one share of the engine, however many inputs it has."""

import asyncio
import threading

import pytest

from engine import AsyncLLM
from engine.scheduler import Scheduler
from engine.server.dialects import endpoints_with_bodies
from engine.server.job import Job
from engine.server.models.served import OneModel
from engine.server.service import Service
from engine.server.settings import ApiSettings
from tests.support.pooling import save_tiny

COUNT = 128
TEXTS = [f"the text number {i}" for i in range(COUNT)]
WRITE = {"max_tokens": 6, "ignore_eos": True}
IDS = [[5, 6, 7 + i] for i in range(COUNT)]
ROUTES = {
    "choices": ("/v1/completions", lambda n: WRITE | {"prompt": IDS[0], "n": n}),
    "prompts": ("/v1/completions", lambda n: WRITE | {"prompt": IDS[:n]}),
    "embeddings": ("/v1/embeddings", lambda n: {"input": TEXTS[:n]}),
    "classify": ("/classify", lambda n: {"input": TEXTS[:n]}),
    "rerank": ("/v1/rerank", lambda n: {"query": "text", "documents": TEXTS[:n]}),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_bystander_does_not_wait_for_a_large_request(route, tiny_llama, tmp_path, monkeypatch):
    (url, body), folder = ROUTES[route], tiny_llama
    if route == "embeddings":
        folder = save_tiny(tmp_path, "BertModel")
    elif url != "/v1/completions":
        folder = save_tiny(tmp_path, "BertForSequenceClassification", num_labels=1)
    begin, step, ended = threading.Event(), Scheduler.step, {}

    def held_back(scheduler):
        assert begin.wait(60)
        changed = step(scheduler)
        ended.update((seq, scheduler.counts.steps) for seq in changed if seq.finish_reason)
        return changed

    async def main(llm):
        service, tasks, queued = Service(llm, "m", ApiSettings()), [], 0
        for count in (COUNT, 1):
            job = Job(OneModel(service), "id")
            tasks.append(asyncio.create_task(endpoints_with_bodies()[url].answer(job, body(count))))
            queued += count
            while llm.stats().waiting < queued and not tasks[-1].done():
                await asyncio.sleep(0.001)
        begin.set()
        await asyncio.gather(*tasks)

    monkeypatch.setattr(Scheduler, "step", held_back)
    settings = {"max_num_seqs": 4, "cpu_threads": 1, "skip_tokenizer_init": folder is tiny_llama}
    with AsyncLLM(folder, platform="cpu", **settings) as llm:
        asyncio.run(asyncio.wait_for(main(llm), 60))
    groups = [seq.group for seq in ended]
    [bystander] = [seq for seq in ended if groups.count(seq.group) == 1]
    assert ended[bystander] <= 8 < COUNT // 4 <= max(ended.values())
