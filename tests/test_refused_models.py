"""A test is skipped for want of a model only if that is a chat model and the hub refuses it."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engine import EngineError
from tests.support import models
from tests.support.models import GPT2, SMALL, SMOLVLM, is_refused, real_folder


class Refuser(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(self.server.status)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and a hub that answers everything with its `status`."""
    monkeypatch.setattr(models, "_download", models._download.__wrapped__)  # Remember nothing.
    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        constants = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        constants["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "status"), [(SMALL, 403), (SMALL, 404), (SMOLVLM, 404)])
def test_a_refused_chat_model_skips_with_the_reason(hub, name, status):
    hub.status = status
    assert is_refused(name)
    with pytest.raises(pytest.skip.Exception, match=f"{name}.*refuses.*{status}"):
        real_folder(name)


@pytest.mark.parametrize(("name", "status"), [(SMALL, 400), (SMALL, 501), (GPT2, 404)])
def test_any_other_failure_fails(hub, name, status):
    hub.status = status
    with pytest.raises(EngineError, match=name):
        is_refused(name)


def test_being_offline_is_no_refusal(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(EngineError, match=SMALL):
        is_refused(SMALL)
