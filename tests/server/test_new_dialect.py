"""The dialect in docs/contributing.md works when its one folder is added."""

import sys

import jsonschema
from starlette.testclient import TestClient

from engine.server import dialects
from engine.server.app import Application
from engine.server.models.served import OneModel
from engine.server.settings import ServerSettings
from tests.docs.pages import blocks
from tests.support.chat import user
from tests.support.dialects import KEY


def test_a_dialect_is_one_folder(stage, tmp_path, monkeypatch, request):
    [block] = [each for each in blocks("docs/contributing.md") if each.file == "ask/__init__.py"]
    (tmp_path / "ask").mkdir()
    (tmp_path / block.file).write_text(block.code)
    monkeypatch.setattr(dialects, "__path__", [*dialects.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{dialects.__name__}.ask", None))
    app = Application(OneModel(stage.service), ServerSettings(api_key=KEY))
    http = TestClient(app, "http://localhost", headers={"x-ask-key": KEY})

    stage.says(*["Hm.</think>Because."] * 2)
    reply = http.post("/ask", json={"question": "Why?"}).json()
    chat = http.post("/v1/chat/completions", json={"messages": user("Why?")}).json()
    assert reply["answer"] == chat["choices"][0]["message"]["content"] == "Because."
    assert reply["tokens"] > 0
    assert stage.prompts[-2] == stage.prompts[-1]

    described = http.get("/openapi.json").json()["paths"]["/ask"]["post"]
    assert described["summary"] == "Answer a question."
    assert {"x-ask-key": []} in described["security"]
    for body, key, status, words in [
        ({"question": "Why?"}, "wrong", 401, "x-ask-key"),
        ({"question": "Why?", "model": "other"}, KEY, 404, "not served here"),
        ({"question": 1}, KEY, 400, "question: "),
    ]:
        refusal = http.post("/ask", json=body, headers={"x-ask-key": key})
        assert (refusal.status_code, words in refusal.json()["problem"]) == (status, True)
        schema = described["responses"]["4XX"]["content"]["application/json"]["schema"]
        jsonschema.validate(refusal.json(), schema)
