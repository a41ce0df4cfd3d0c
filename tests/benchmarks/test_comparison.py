import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.harness import comparison
from benchmarks.harness.options import MODEL, RESULTS
from benchmarks.harness.rows import ROWS, rows_that_fit
from engine import EngineError
from tests.support.models import save_tiny_llama


def results(model, ours, llama, openvino, limit):
    speeds = {"engine": ours, "llama": llama, "openvino": openvino}
    row = {"limit": limit, **{name: {"median": speed} for name, speed in speeds.items()}}
    return {"model": model, "rounds": 3, "widths": {"int8": {"rows": {"decode": row}}}}


@pytest.mark.parametrize(
    ("model", "ours", "limit", "over_llama", "over_openvino"),
    [
        (MODEL, 180, 400, "1.80x (1.8x: met)", "1.29x (1.25x: met)"),
        (MODEL, 174, 400, "1.74x (1.8x: MISSED)", "1.24x (1.25x: MISSED)"),
        (MODEL, 174, 200, "1.74x (1.8x: met by the share)", "1.24x (1.25x: MISSED)"),
        ("another", 150, 400, "1.50x (1.44x: met)", "1.07x (1.25x: MISSED)"),
    ],
)
def test_a_target_is_met_by_the_ratio_or_the_share(model, ours, limit, over_llama, over_openvino):
    [row] = comparison.table(results(model, ours, 100, 140, limit)).rows
    assert (row[5], row[7]) == (over_llama, over_openvino)


def test_the_docs_get_the_saved_figures_without_their_targets(tmp_path):
    saved = report.read_results(RESULTS)
    texts = report.blocks(saved, tmp_path)
    text = "".join(paragraph for block in texts.values() for paragraph in block)
    assert all(check["measured"] in text for each in saved for check in each.get("checks", ()))
    assert not re.search(r"(?i)target|missed|\bmet\b", text)


def test_the_report_replaces_only_what_lies_between_markers():
    page = "Above\n<!-- results: a -->\nold\n<!-- end -->\nBelow\n"
    filled = report.fill(page, {"a": [r"new \1"]})
    assert filled == "Above\n<!-- results: a -->\n\nnew \\1\n\n<!-- end -->\nBelow\n"
    assert report.fill(filled, {"a": [r"new \1"]}) == filled


def test_a_row_longer_than_the_models_context_is_left_out_by_name(capsys):
    assert rows_that_fit(list(ROWS), 2176) == list(ROWS)
    assert not capsys.readouterr().err
    assert rows_that_fit(list(ROWS), 1024) == ["decode", "prefill", "batch"]
    assert "row long: it takes 2,176 tokens" in capsys.readouterr().err
    with pytest.raises(EngineError, match="No row fits"):
        rows_that_fit(["long"], 1024)


@pytest.mark.slow
def test_compare_runs_every_row_and_its_results_make_a_report(tmp_path):
    model = save_tiny_llama(tmp_path / "tiny", tokenizer=True, max_position_embeddings=4096)
    flags = f"--model {model} --peers none --widths bf16 --rounds 2 --output-dir {tmp_path}".split()
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "benchmarks.compare", *flags], check=True, cwd=root)
    rows = json.loads((tmp_path / "compare-tiny.json").read_text())["widths"]["bf16"]["rows"]
    assert {name: len(row["engine"]["rounds"]) for name, row in rows.items()} == dict.fromkeys(
        ("decode", "long", "prefill", "batch"), 2
    )
    texts = report.blocks(report.read_results(tmp_path), tmp_path)
    assert f"{rows['batch']['engine']['median']:,.0f}" in texts["compare"][0]
    assert (tmp_path / "compare-tiny.png").read_bytes().startswith(b"\x89PNG")
