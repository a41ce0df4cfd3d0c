"""One measured run, with everything that is reported of it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from engine_bench.limit import Limit
from engine_bench.metrics import Summary
from engine_bench.options import Load
from engine_bench.timing import Timing


@dataclass(frozen=True)
class Run:
    summary: Summary
    timings: Sequence[Timing]
    limit: Limit | None
    load: Load = field(default_factory=Load)
    varied: Mapping[str, object] = field(default_factory=dict)
    """The settings that set it apart in a sweep."""

    @property
    def variant(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.varied.items())

    @property
    def load_label(self) -> str:
        concurrency, rate = self.load.max_concurrency, self.load.request_rate
        parts = (concurrency and f"{concurrency} at once", rate and f"{rate:g}/s")
        return ", ".join(part for part in parts if part) or "all at once"

    def to_json(self) -> dict[str, object]:
        origin = min(timing.start for timing in self.timings)
        requests = [
            {
                "sent_seconds": timing.start - origin,
                "ttft_seconds": timing.first_token,
                "tpot_seconds": timing.per_token,
                "e2el_seconds": timing.latency,
                "prompt_tokens": timing.prompt_tokens,
                "cached_tokens": timing.cached_tokens,
                "output_tokens": timing.output_tokens,
                "error": timing.error,
            }
            for timing in self.timings
        ]
        return {
            "varied": dict(self.varied),
            **asdict(self.load),
            **asdict(self.summary),
            "limit": asdict(self.limit.peaks) if self.limit else None,
            "requests": requests,
        }
