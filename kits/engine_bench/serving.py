"""`serve` and `sweep`: a server under load, over HTTP."""

import resource
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from engine.discovery import given_settings
from engine.models.hub.finding import find_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError
from engine_bench.child import call_in_child
from engine_bench.client import RUNNING_COUNTS, Client, first_model
from engine_bench.connection import Address
from engine_bench.launch import launch_engine
from engine_bench.limit import measure_limit
from engine_bench.metrics import completed, parse_goodput, summarise
from engine_bench.options import MAX_PROMPTS, Load, Target
from engine_bench.runs import Run
from engine_bench.timing import run_load
from engine_bench.workloads import Requests


def measure_server(
    config: Config, target: Target, requests: Requests, count: int | None, loads: Sequence[Load]
) -> Iterator[Run]:
    """A run for each load, on the target's server or on one started from `config`."""
    goodput = parse_goodput(target.goodput)
    _check_target(config, target)
    allow_many_connections()
    ours, chat = target.base_url is None, "chat" in target.endpoint
    limit = vocab_size = None
    if ours or target.same_machine:
        spec = model_spec(find_checkpoint(config))
        requests.check_fits(config.max_model_len or spec.context)
        vocab_size = spec.vocab_size if ours and not chat else None
        limit = call_in_child(measure_limit, config)

    with ExitStack() as stack:
        if target.base_url is None:
            settings = given_settings(requests.engine_config(config))
            settings |= {"max_queued_requests": MAX_PROMPTS}
            address = stack.enter_context(launch_engine(settings)).address
        else:
            address = Address(target.base_url, target.api_key)
        name = None if ours else target.served_model_name or config.model
        timeout = target.request_timeout
        client = Client(address, name or first_model(address, timeout), chat, timeout=timeout)
        completed(run_load(client.send, [requests.warm_up(vocab_size)]))
        for load in loads:
            if ours:  # The salt keeps a run from using the KV that an earlier one left.
                client = replace(client, extra={**RUNNING_COUNTS, "cache_salt": uuid.uuid4().hex})
            drawn = requests.draw(count or requests.default_count(load.max_concurrency), vocab_size)
            timings = run_load(client.send, drawn, load, requests.seed)
            done = completed(timings)
            least = limit.least_seconds(done, load.max_concurrency) if limit else None
            summary = summarise(timings, least_seconds=least, goodput=goodput)
            yield Run(summary, timings, limit, load)


def describe_load(target: Target, requests: Requests) -> dict[str, object]:
    """What the results say of all their runs."""
    goodput = parse_goodput(target.goodput)
    return {"workload": requests.to_json(), "base_url": target.base_url, "goodput_ms": goodput}


def _check_target(config: Config, target: Target) -> None:
    if target.base_url is None:
        if not config.model:
            raise EngineError("Give a MODEL to start a server with, or a running one's --base-url.")
    elif target.same_machine:
        if not config.model:
            raise EngineError("--same-machine needs the MODEL that the server runs.")
    elif unused := [name for name in given_settings(config) if name not in ("model", "seed")]:
        raise EngineError(
            f"--{unused[0].replace('_', '-')} cannot change the server at --base-url. Leave out "
            "one of the two, or add --same-machine if it describes that server."
        )


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Past the limit, requests fail and say why.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
