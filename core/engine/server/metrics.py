"""Prometheus metrics, read from the engine's own counters when they are scraped.

A metric that vLLM has takes its name, with `engine_` for `vllm:`, so that queries carry over.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.server.models.served import Models, ServedModel

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(eq=False)
class Metrics(Collector):
    """One scrape."""

    models: Models
    replies: Mapping[tuple[str, int], int]  # By route and status.

    def render(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        if sole := self.models.sole:
            yield from _of_model(sole)
        else:
            yield from _labelled(self.models.served)
            help = "The memory that models may take between them."
            yield GaugeMetricFamily("engine_memory_budget_bytes", help, self.models.budget_bytes)
        replies = CounterMetricFamily(
            "engine_http_requests",
            "HTTP requests. 499: the client left.",
            labels=["route", "status"],
        )
        for (route, status), count in self.replies.items():
            replies.add_metric([route, str(status)], count)
        yield replies


def _labelled(models: Sequence[ServedModel]) -> Iterable[Metric]:
    """Each family once, with every model's samples."""
    families: dict[str, Metric] = {}
    for model in models:
        for family in chain(_of_model(model), _of_residency(model)):
            label = {"model_name": model.name}
            samples = [each._replace(labels=each.labels | label) for each in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
    return families.values()


def _of_residency(model: ServedModel) -> Iterator[Metric]:
    yield GaugeMetricFamily("engine_model_loaded", "1 while it is loaded.", int(model.is_ready))
    yield GaugeMetricFamily(
        "engine_model_memory_bytes", "What it has of the budget.", model.memory_bytes
    )
    yield GaugeMetricFamily(
        "engine_model_requests_waiting", "Requests that wait for it to load.", model.waiting
    )
    yield CounterMetricFamily("engine_model_loads", "Times that it was loaded.", model.loads)


def _of_model(model: ServedModel) -> Iterator[Metric]:
    """These count from when it was loaded."""
    if model.service is None:
        return
    stats, latencies = model.service.llm.stats(), model.service.loaded.client.latencies
    usage = stats.kv_blocks_used / stats.kv_blocks_total
    for name, help, value in (
        ("num_requests_waiting", "Sequences in the queue.", stats.waiting),
        ("num_requests_running", "Sequences in the batch.", stats.running),
        ("kv_cache_blocks_used", "KV blocks that sequences hold.", stats.kv_blocks_used),
        ("kv_cache_blocks", "KV blocks in all.", stats.kv_blocks_total),
        ("kv_cache_usage_perc", "The share of KV blocks held, from 0 to 1.", usage),
    ):
        yield GaugeMetricFamily(f"engine_{name}", help, value)
    for name, help, value in (
        ("prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
        ("prefix_cache_hits", "Prompt tokens found in the prefix cache.", stats.cached_tokens),
        ("generation_tokens", "Tokens generated.", stats.generated_tokens),
        ("num_preemptions", "Sequences sent back to the queue.", stats.preemptions),
        ("steps", "Steps of the model.", stats.steps),
        ("spec_decode_num_drafts", "Proposals that were checked.", stats.drafts),
        ("spec_decode_num_draft_tokens", "Tokens proposed.", stats.draft_tokens),
        ("spec_decode_num_accepted_tokens", "Proposed tokens kept.", stats.accepted_tokens),
        ("kv_offload_saved_blocks", "KV blocks copied to the host.", stats.saved_blocks),
        ("kv_offload_restored_blocks", "KV blocks copied back.", stats.restored_blocks),
        ("disk_cache_saved_blocks", "KV blocks sent to disk.", stats.disk_saved_blocks),
        ("disk_cache_restored_blocks", "KV blocks read back.", stats.disk_restored_blocks),
        ("worker_restarts", "Times that workers were replaced.", stats.worker_restarts),
    ):
        yield CounterMetricFamily(f"engine_{name}", help, value)
    for family in latencies.registry.collect():
        family.samples = [x for x in family.samples if not x.name.endswith("_created")]
        yield family

    finished = CounterMetricFamily(
        "engine_request_success",
        "Sequences that ended, well or not.",
        labels=["finished_reason"],
    )
    for reason, count in stats.finished.items():
        finished.add_metric([reason], count)
    yield finished
