"""What a loop does while a cluster lacks a node. `test_ray.py` cuts a real link."""

import pytest

from engine import EngineStoppedError
from engine.executor import NodesMissingError, WorkerLostError
from engine.executor.remote import ProcessLauncher
from tests.executor.workers import around_plans, greedy, tiny
from tests.support.server import wait_for


def test_requests_are_refused_until_the_node_is_back(in_threads, tiny_llama, monkeypatch):
    launch, cut, attempts = ProcessLauncher.launch, [], []

    def launch_unless_cut(*arguments):
        if cut:
            attempts.append(None)
            raise NodesMissingError("A node is down.")
        return launch(*arguments)

    def lose_if_cut(plan):
        if cut:
            raise WorkerLostError("A node has not answered.")

    monkeypatch.setattr(ProcessLauncher, "launch", launch_unless_cut)
    monkeypatch.setattr("engine.runtime.recovery._CLUSTER_PAUSE", 0.01)
    around_plans(monkeypatch, before=lose_if_cut)
    with tiny(tiny_llama, distributed_executor_backend="mp") as llm:
        expected = greedy(llm, tokens=3)
        cut.append(None)
        for _ in ("in flight", "new"):
            with pytest.raises(EngineStoppedError, match="A node is down"):
                greedy(llm, tokens=3)
        wait_for(lambda: len(attempts) > 5)  # More than workers that fail to start would get.
        assert "once it is back" in llm.stats().stopped
        cut.clear()
        wait_for(lambda: not llm.stats().stopped)
        assert greedy(llm, tokens=3) == expected
        assert (llm.stats().kv_blocks_used, llm.stats().worker_restarts) == (0, 1)
