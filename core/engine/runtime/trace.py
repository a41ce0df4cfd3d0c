"""A profile as traces that Perfetto opens, and as a table of time by op."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from engine.plugin import EngineError, Span

_FORMAT_VERSION = 1


def write_traces(folder: str | Path, spans_by_rank: Sequence[Sequence[Span]]) -> str:
    """Write each rank's trace and the table to a new folder in `folder`. Returns the table."""
    try:
        Path(folder).expanduser().mkdir(parents=True, exist_ok=True)
        own = Path(mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=Path(folder).expanduser()))
        sections = [f"Traces are in {own}"]
        for rank, spans in enumerate(spans_by_rank):
            (own / f"rank{rank}.json").write_text(json.dumps(_trace(rank, spans)), encoding="utf-8")
            sections += [_table(rank, track, spans) for track in sorted({s.track for s in spans})]
            if not spans:
                sections.append(f"rank {rank}: no steps. It was idle, or its worker was replaced.")
        (own / "summary.txt").write_text(text := "\n\n".join(sections) + "\n", encoding="utf-8")
    except OSError as error:
        raise EngineError(
            f"The profile cannot be written to {folder} ({error.strerror}). Change --profile-dir."
        ) from error
    return text


def _trace(rank: int, spans: Sequence[Span]) -> dict[str, object]:
    """Chrome's trace event format, whose times are microseconds."""
    tracks = {
        track: number for number, track in enumerate(dict.fromkeys(s.track for s in spans), 1)
    }
    names = [
        ("process_name", 0, f"rank {rank}"),
        *(("thread_name", n, t) for t, n in tracks.items()),
    ]
    events: list[dict[str, object]] = [
        {"ph": "M", "name": kind, "pid": rank, "tid": track, "args": {"name": name}}
        for kind, track, name in names
    ]
    events += (
        {
            "ph": "X",
            "name": name,
            "pid": rank,
            "tid": tracks[track],
            "ts": at / 1e3,
            "dur": ns / 1e3,
        }
        for name, track, at, ns in spans
    )
    return {"traceEvents": events, "otherData": {"version": _FORMAT_VERSION}}


def _table(rank: int, track: str, spans: Sequence[Span]) -> str:
    calls, times = Counter[str](), Counter[str]()
    for span in spans:
        if span.track == track:
            calls[span.name] += 1
            times[span.name] += span.duration
    lines = [f"{f'rank {rank}: {track}':40}{'calls':>9}{'total ms':>12}{'mean µs':>12}{'share':>8}"]
    for name, ns in times.most_common():
        mean, share = ns / calls[name] / 1e3, ns / max(times.total(), 1)
        lines.append(f"{name:40.39}{calls[name]:9,}{ns / 1e6:12,.2f}{mean:12,.1f}{share:8.1%}")
    return "\n".join(lines)
