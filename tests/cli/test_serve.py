import logging
import socket
import time

import psutil
import pytest

from engine.cli import main
from engine.discovery import Plugins
from tests.support.server import serve


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        main(["serve", *map(str, arguments)])
    return capsys.readouterr().err


def test_a_taken_port_fails_before_the_model_is_looked_for(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refusal(capsys, tmp_path / "absent", "--port", port)


def test_a_misspelt_key_is_named_with_the_nearest_right_one(capsys, tmp_path):
    (tmp_path / "engine.yaml").write_text("model: a\napi-kye: b\n")
    message = refusal(capsys, "--config", tmp_path / "engine.yaml").replace("_", "-")
    assert "api-kye" in message
    assert "api-key" in message


def test_a_windows_config_file_sets_up_a_server_that_sleeps_when_idle(tiny_chat_llama, tmp_path):
    lines = [f"model: {tiny_chat_llama}", "", "served-model-name: mine", "max_model_len: 64", ""]
    (tmp_path / "engine.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    with serve("--config", tmp_path / "engine.yaml", env={"ENGINE_API_KEY": "sesame"}) as server:
        assert server.log.splitlines()[-1].startswith("Ready. Chat at")
        assert server.http.get("/v1/models").status_code == 401
        client = server.client("sesame")
        assert [(model.id, model.max_model_len) for model in client.models.list()] == [("mine", 64)]
        client.completions.create(model="mine", prompt="Hi", max_tokens=2)

        time.sleep(0.5)
        process = psutil.Process(server.process.pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(1)
        assert sum(process.cpu_times()[:2]) - before < 0.03  # CPU seconds, so load cannot fail it.
        assert "sesame" not in server.log


@pytest.mark.parametrize("words", [["serve", "--port=0"], ["complete", "Hi"], ["doctor"]])
def test_plugins_are_loaded_once(monkeypatch, tmp_path, words):
    loads, load = [], Plugins.__init__
    monkeypatch.setattr(Plugins, "__init__", lambda *given: loads.append(load(*given)))
    monkeypatch.setattr(logging.getLogger("engine"), "handlers", [])
    with pytest.raises(SystemExit, match="1"):
        main([words[0], str(tmp_path), *words[1:], "--platform=cpu"])
    assert len(loads) == 1
