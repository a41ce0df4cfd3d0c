"""From the stages' findings to the targets, and to a page for people."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.gpu_check.workloads import BATCH

Stages = dict[str, dict[str, Any]]
VERSION = 2

_WORKLOADS = {
    "decode": "batch-1 decode",
    "long_decode": "batch-1 decode after a long prompt",
    "batch_decode": f"batch-{BATCH} decode",
    "batch": f"batch-{BATCH} throughput",
    "prefill": "prefill",
    "serving": "mixed serving",
}
_SHARES = {
    "decode_share": "batch-1 decode over read bandwidth",
    "long_decode_share": "batch-1 decode after a long prompt over read bandwidth",
    "batch_decode_share": f"batch-{BATCH} decode over read bandwidth",
    "prefill_share": "prefill over the matmul peak",
    "idle_share": "idle share of mixed serving",
}
_PEERS = {"transformers": ("transformers'", ["batch"]), "vllm": ("vLLM's", list(_WORKLOADS))}
_LEAST = {"decode_share": 0.85, "prefill_share": 0.65, "transformers": 3.0, "vllm": 1.0}
_MOST = {"idle_share": 0.03}


def figures(stages: Stages, shapes: list[str]) -> list[dict[str, Any]]:
    """Each ratio with its target. What was not measured has no value, and so no verdict."""
    rows = []
    for shape in shapes:
        ours = stages.get(f"engine {shape}", {})
        rows += [_row(shape, name, key, ours.get(key)) for key, name in _SHARES.items()]
        for peer, (whose, workloads) in _PEERS.items():
            theirs = stages.get(f"{peer} {shape}", {})
            for workload in workloads:
                if (key := f"{workload}_tokens_per_second") in ours and key in theirs:
                    name = f"{_WORKLOADS[workload]} over {whose}"
                    rows.append(_row(shape, name, peer, ours[key] / theirs[key]))
    return rows


def _row(shape: str, name: str, kind: str, value: float | None) -> dict[str, Any]:
    target = None if shape.startswith("tiny") else (_LEAST | _MOST).get(kind)
    met = None
    if value is not None and target is not None:
        met = value <= target if kind in _MOST else value >= target
    bound = "most" if kind in _MOST else "least"
    return dict(shape=shape, name=name, value=value, target=target, bound=bound, met=met)  # noqa: C408


def write_json(file: Path, value: object) -> None:
    write_text(file, json.dumps(value, indent=2) + "\n")


def write_text(file: Path, text: str) -> None:
    """Whoever reads the file finds it whole, even if this process is killed."""
    draft = file.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(file)


def markdown(report: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    outcome = "unfinished" if not report["finished"] else "passed" if report["ok"] else "FAILED"
    lines = [f"# GPU check: {outcome}", "", versions, ""]
    lines += ["| Shape | Figure | Measured | Target | |", "|---|---|---|---|---|"]
    for row in report["figures"]:
        value = "not measured" if row["value"] is None else f"{row['value']:.3f}"
        target = f"at {row['bound']} {row['target']}" if row["target"] else ""
        verdict = {True: "met", False: "MISSED", None: ""}[row["met"]]
        lines += [f"| {row['shape']} | {row['name']} | {value} | {target} | {verdict} |"]
    for name, stage in report["stages"].items():
        lines += ["", f"## {name}: {stage['status']} ({stage['seconds']:.0f} s)", ""]
        lines += describe(stage)
    return "\n".join(lines) + "\n"


def describe(stage: dict[str, Any]) -> Iterator[str]:
    yield from (f"- {line}" for line in _findings(stage))
    for result in stage.get("results", ()):
        if result["status"] in ("failed", "unfinished") and "check" in result:
            title = " ".join(filter(None, (result[key] for key in ("check", "name", "variant"))))
            yield f"- {result['status']}: {title}"
            yield from ["```", result["detail"], "```"] if result["detail"] else []
    for workload, step in stage.get("profile", {}).items():
        yield (
            f"\nA step of {_WORKLOADS[workload]} has {step['launches']:,.0f} launches, which take "
            f"{step['microseconds']:,.0f} µs. The device is idle for {step['idle_share']:.1%}.\n"
        )
        yield from ("| µs | Launches | Kernel |", "|---|---|---|")
        for each in step["kernels"]:
            yield f"| {each['microseconds']:,.0f} | {each['count']:.3g} | `{each['name']}` |"
    if "error" in stage:
        yield from ("```", stage["error"], "```")


def _findings(stage: dict[str, Any]) -> Iterator[str]:
    if "platform" in stage:
        yield f"{stage['platform']}: {stage['platforms'][stage['platform']]['reason']}"
        yield f"dtype: {stage['dtype']}"
    if "read_bytes_per_second" in stage:
        yield f"read bandwidth: {stage['read_bytes_per_second'] / 1e9:,.0f} GB/s"
        yield f"matmul peak: {stage['ops_per_second'] / 1e12:,.1f} TFLOP/s"
    if counts := Counter(result["status"] for result in stage.get("results", ())):
        yield ", ".join(f"{count} {status}" for status, count in counts.items())
    for topic, note in stage.get("notes", {}).items():
        yield f"{topic}: {note}"
    if "start_seconds" in stage:
        yield f"start-up: {stage['start_seconds']:.1f} s"
    others = {"first_serving": "its first run", "profiled_serving": "its profiled run"}
    for key, label in (_WORKLOADS | others).items():
        if speed := stage.get(f"{key}_tokens_per_second"):
            share = stage.get(f"{key}_share")
            yield f"{label}: {speed:,.1f} tokens/s" + (
                f", {share:.1%} of the limit" if share else ""
            )
    if "idle_share" in stage:
        yield f"idle: {stage['idle_share']:.1%}; in gaps over 10 µs: {stage['host_wait_share']:.1%}"
