import fcntl
import json
import logging
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from engine.cli import main
from tests.support.chat import user
from tests.support.models import save_tiny_llama
from tests.support.server import wait_for

KV = ("--kv-cache-memory-bytes", "16M", "--max-model-len", "256")


def line(id, url="/v1/completions", **body):
    body = {"temperature": 0} | body
    return json.dumps({"custom_id": id, "method": "POST", "url": url, "body": body}).encode()


GOOD = [
    line("long", prompt="Grüße\u2028", max_tokens=9),
    line("chat", "/v1/chat/completions", messages=user("Hi"), max_tokens=2),
    line("response", "/v1/responses", input="Hi", max_output_tokens=1),
]


@pytest.fixture
def run(tmp_path, monkeypatch, tiny_chat_llama):
    monkeypatch.setattr(logging.getLogger("engine"), "handlers", [])

    def run(content, *flags, status=0, model=tiny_chat_llama, out="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / out)]
        with pytest.raises(SystemExit, match=f"^{status}$"):
            main(["run-batch", str(model), *files, *KV, *flags])
        return [json.loads(text) for text in (tmp_path / out).read_bytes().splitlines()]

    return run


def texts(results):
    long, chat, response = (result["response"]["body"] for result in results)
    return (
        Completion.model_validate(long).choices[0].text,
        ChatCompletion.model_validate(chat).choices[0].message.content,
        Response.model_validate(response).output_text,
    )


def test_a_file_saved_on_windows_gives_the_clean_files_results(run):
    clean = run(b"\n".join(GOOD) + b"\n")
    assert [result["custom_id"] for result in clean] == ["long", "chat", "response"]
    saved = b"\xef\xbb\xbf\r\n" + b"\r\n \r\n".join(GOOD)
    assert texts(run(saved, out="other.jsonl")) == texts(clean)
    assert run(saved) == clean  # They are the same requests, so their results are kept.


def test_a_bad_line_fails_alone(run, capsys):
    bad = [
        b'{"custom_id": "cut',
        b'{"custom_id": "\xe9"}',
        line("long", prompt="again"),
        line("url", "/v1/moderations", input="a"),
        line("stream", prompt="a", stream=True),
        line("key", prompt="a").replace(b'"body"', b'"bdoy"'),
        line("field", prompt="a", best_of=2),
    ]
    first, *failed, chat, response = run(b"\n".join([GOOD[0], *bad, *GOOD[1:]]), status=1)
    assert all(texts([first, chat, response]))
    assert [result["error"]["code"] for result in failed[:-1]] == [
        *("invalid_json", "invalid_json", "duplicate_custom_id", "invalid_url"),
        *("unsupported_parameter", "unknown_parameter"),
    ]
    assert failed[-2]["error"]["message"] == "Line 7: bdoy: unknown field. Did you mean 'body'?"
    assert failed[-1]["response"]["status_code"] == 400
    assert failed[-1]["response"]["body"]["error"]["param"] == "best_of"
    progress = capsys.readouterr().err
    assert "10/10 requests" in progress
    assert "3 answered, 7 failed" in progress
    assert "Line 4: duplicate_custom_id: Line 1 has the same `custom_id`." in progress


def test_each_failed_line_is_logged_with_its_reason_and_without_its_text(run, capsys):
    lines = [line(n, prompt="swordfish", stop=["swordfish " * 200]) for n in range(12)]
    run(b"\n".join(lines), status=1)
    log = capsys.readouterr().err
    for number in range(1, 13):
        assert f"Line {number}: invalid_value in stop: `stop` must be strings of 1 to" in log
    assert "sword" not in log


def short(id, prompt="Hi"):
    return line(id, prompt=prompt, max_tokens=2)


FIVE = b"\n".join(map(short, range(5)))


def ids(results):
    """Each answer has a new random one, so a result that has its old id was kept."""
    return [result["id"] for result in results]


@pytest.mark.slow
def test_a_killed_batch_has_written_all_that_finished_and_a_rerun_does_the_rest(run, tmp_path):
    model = save_tiny_llama(tmp_path / "m", tokenizer=True, max_position_embeddings=1 << 18)
    endless = line("first", prompt="Hi", max_tokens=200_000, ignore_eos=True)
    (tmp_path / "in.jsonl").write_bytes(endless + b"\n" + FIVE)
    out, files = tmp_path / "out.jsonl", ["-i", "in.jsonl", "-o", "out.jsonl"]
    command = [sys.executable, "-m", "engine", "run-batch", model, *files]
    with subprocess.Popen([*command, "--kv-cache-memory-bytes=256M"], cwd=tmp_path) as process:
        try:
            wait_for(lambda: out.exists() and out.read_bytes().count(b"\n") == 5, seconds=180)
        finally:
            process.kill()
    before = [json.loads(text) for text in out.read_bytes().splitlines()]
    first, *rest = run(endless + b"\n" + FIVE, model=model)  # Its smaller context ends the first.
    assert (first["custom_id"], first["response"]["status_code"]) == ("first", 200)
    assert rest == sorted(before, key=lambda result: result["custom_id"])


def test_a_result_is_on_disk_before_an_earlier_line_finishes(run, tmp_path, monkeypatch):
    from engine.cli.batch_output import ResultFile

    add, seen = ResultFile.add, []

    def watched(results, number, result):
        add(results, number, result)
        lines = (tmp_path / "out.jsonl").read_bytes().splitlines()
        seen.append([json.loads(text)["custom_id"] for text in lines])

    monkeypatch.setattr(ResultFile, "add", watched)
    results = run(line("slow", prompt="a", max_tokens=250, ignore_eos=True) + b"\nnull", status=1)
    assert seen == [[None], [None, "slow"]]
    assert [result["custom_id"] for result in results] == ["slow", None]


@pytest.mark.parametrize("torn", [3, 60, -1], ids=["at its start", "in its middle", "newline"])
def test_a_rerun_keeps_whole_results_and_replaces_a_torn_one(run, tmp_path, torn):
    before, out = run(FIVE), tmp_path / "out.jsonl"
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(lines[3] + lines[0] + lines[2][:torn])
    out.chmod(0o600)
    after = run(FIVE)
    assert [result["custom_id"] for result in after] == [0, 1, 2, 3, 4]
    assert [n for n in range(5) if after[n] == before[n]] == ([0, 3] if torn > 0 else [0, 2, 3])
    assert out.stat().st_mode & 0o777 == 0o600
    assert {file.name for file in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_a_rerun_tries_failed_lines_again(run, tmp_path):
    content = line("long", prompt=[5] * 300, max_tokens=1) + b"\n" + short("short")
    failed, answered = run(content, status=1)
    assert failed["response"]["body"]["error"]["code"] == "context_length_exceeded"
    retried, kept = run(content, "--max-model-len", "512")
    assert (retried["response"]["status_code"], kept) == (200, answered)
    assert not list(tmp_path.glob("*.old*"))


def test_results_of_other_requests_are_set_aside_and_not_taken_for_answers(run, tmp_path, capsys):
    before = run(b"\n".join([short("a"), short("b"), short("c")]))
    stored = (tmp_path / "out.jsonl").read_bytes()
    after = run(b"\n".join([short("c"), short("b", "Another prompt"), short("d")]))
    assert [result["custom_id"] for result in after] == ["c", "b", "d"]
    assert set(ids(after)) & set(ids(before)) == {before[2]["id"]}
    assert (tmp_path / "out.jsonl.old1").read_bytes() == stored
    assert "out.jsonl.old1" in capsys.readouterr().err


def test_results_are_kept_only_for_the_same_model(run, tiny_chat_llama, tmp_path):
    from safetensors.numpy import load_file, save_file

    seen = ids(run(FIVE))
    model = shutil.copytree(tiny_chat_llama, tmp_path / "moved")
    assert ids(run(FIVE, "--max-num-seqs=3", model=model)) == seen
    weights = load_file(model / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"] *= 2  # Trained further, in the same folder.
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    for number, flags in enumerate([(), ("--quantization=int8",)], 1):
        fresh = ids(run(FIVE, *flags, model=model))
        assert not set(fresh) & set(seen)
        assert seen[-1] in (tmp_path / f"out.jsonl.old{number}").read_text()
        seen += fresh


def test_results_without_a_fingerprint_and_other_files_are_set_aside(run, tmp_path):
    [result] = run(short("a", "Yesterday's prompt"))
    del result["fingerprint"]  # As release 0.1 wrote it.
    for number, stored in enumerate([json.dumps(result) + "\n", '{"version":1}', "Notes"], 1):
        (tmp_path / "out.jsonl").write_text(stored)
        assert ids(run(short("a"))) != ids([result])
        assert (tmp_path / f"out.jsonl.old{number}").read_text() == stored


def test_two_runs_cannot_write_one_file(run, tmp_path, capsys):
    before = run(short("a"))
    with (tmp_path / "out.jsonl").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert run(short("b"), status=1) == before
    assert "Another run is writing" in capsys.readouterr().err


def test_a_pipe_gets_the_results_in_order(tiny_chat_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("engine"), "handlers", [])
    (tmp_path / "in.jsonl").write_bytes(short("slow") + b"\n" + line("quick", "/v1/nothing"))
    reading, writing = os.pipe()
    files = ["-i", str(tmp_path / "in.jsonl"), "-o", f"/dev/fd/{writing}"]
    with open(reading, "rb") as pipe, ThreadPoolExecutor() as pool:
        lines = pool.submit(pipe.readlines)
        with pytest.raises(SystemExit, match="1"), open(writing, "wb"):
            main(["run-batch", str(tiny_chat_llama), *files, *KV])
        assert [json.loads(text)["custom_id"] for text in lines.result()] == ["slow", "quick"]


def test_the_log_does_not_overwrite_results_that_are_redirected_with_it(tmp_path):
    script = """
import pathlib, sys
from engine.cli.batch_output import open_results
with open_results(pathlib.Path("/dev/stdout"), [1]) as results:
    results.add(1, b"result\\n")
print("log", file=sys.stderr)
"""
    with (tmp_path / "both").open("wb") as both:  # As `> both 2>&1` opens it.
        subprocess.run([sys.executable, "-c", script], stdout=both, stderr=both, check=True)
    assert (tmp_path / "both").read_text() == "result\nlog\n"


def test_no_file_is_lost_to_a_mistake(run, tmp_path):
    assert run(GOOD[0], status=1, out="in.jsonl") == [json.loads(GOOD[0])]
    (tmp_path / "out.jsonl").write_text('{"earlier": 1}\n')
    assert run(GOOD[0], status=1, model=tmp_path) == [{"earlier": 1}]


def test_a_model_that_cannot_load_leaves_no_empty_results(run, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"out\.jsonl"):
        run(GOOD[0], status=1, model=tmp_path)


def test_a_utf16_file_is_refused_by_name(run, tmp_path, capsys):
    (tmp_path / "out.jsonl").touch()
    run(GOOD[0].decode().encode("utf-16"), status=1)
    assert "Save it as UTF-8" in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_an_error_and_no_traceback(tiny_chat_llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("engine"), "handlers", [])
    (tmp_path / "in.jsonl").write_bytes(GOOD[0])
    files = ["-i", str(tmp_path / "in.jsonl"), "-o", "/dev/full"]
    with pytest.raises(SystemExit, match="1"):
        main(["run-batch", str(tiny_chat_llama), *files, *KV])
    assert "Cannot write /dev/full" in capsys.readouterr().err
