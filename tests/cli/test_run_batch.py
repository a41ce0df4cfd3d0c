import json
import logging
import os

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from engine.cli import main
from tests.support.chat import user
from tests.support.models import SMALL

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
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("engine"), "handlers", [])

    def run(content, *, status=0, model=SMALL, out="out.jsonl"):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / out)]
        with pytest.raises(SystemExit, match=f"^{status}$"):
            main(["run-batch", str(model), *files, *KV])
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
    assert texts(run(b"\xef\xbb\xbf\r\n" + b"\r\n \r\n".join(GOOD))) == texts(clean)


def test_a_bad_line_fails_alone(run, capsys):
    bad = [
        b'{"custom_id": "cut',
        b'{"custom_id": "\xe9"}',
        line("long", prompt="again"),
        line("url", "/v1/moderations", input="a"),
        line("stream", prompt="a", stream=True),
        line("key", prompt="a").replace(b'"body"', b'"bdoy"'),
        line("field", prompt="a", max_token=1),
    ]
    first, *failed, chat, response = run(b"\n".join([GOOD[0], *bad, *GOOD[1:]]))
    assert all(texts([first, chat, response]))
    assert [result["error"]["code"] for result in failed[:-1]] == [
        *("invalid_json", "invalid_json", "duplicate_custom_id", "invalid_url"),
        *("unsupported_parameter", "unknown_parameter"),
    ]
    assert failed[-2]["error"]["message"] == "Line 7: bdoy: unknown field. Did you mean 'body'?"
    assert failed[-1]["response"]["status_code"] == 400
    assert "'max_tokens'" in failed[-1]["response"]["body"]["error"]["message"]
    progress = capsys.readouterr().err
    assert "10/10 requests" in progress
    assert "3 answered, 7 failed" in progress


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
