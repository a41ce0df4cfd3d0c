"""The log says why a request failed, and has nothing that the client wrote."""

import pytest
from starlette.testclient import TestClient

from engine import AsyncLLM
from engine.server.app import Application
from engine.server.errors import ApiError
from engine.server.guards.failures import reason_for_log
from engine.server.models.served import OneModel
from engine.server.service import Service
from engine.server.settings import ServerSettings
from tests.support.chat import user
from tests.support.tiny_tokenizer import CHATML

SECRET = "swordfish"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FUSSY = (
    "{% if '!' in messages[0].content %}"
    "{{ raise_exception('No shouting, as in ' + messages[0].content) }}{% endif %}" + CHATML
)


@pytest.fixture(scope="module")
def service(tiny_chat_llama, tmp_path_factory):
    (template := tmp_path_factory.mktemp("fussy") / "template.jinja").write_text(FUSSY)
    with AsyncLLM(tiny_chat_llama, kv_cache_memory_bytes="4M", chat_template=template) as llm:
        yield Service(llm, "m", ServerSettings())


@pytest.fixture
def logged(service, caplog):
    caplog.set_level("INFO", "engine")

    def logged(path, body, **headers):
        app = Application(OneModel(service), ServerSettings(api_key=("sesame",)))
        with TestClient(app, headers={"authorization": "Bearer sesame"}) as http:
            reply = http.post(path, json=body, headers=headers)
        [line] = [each.message for each in caplog.records if each.name == "engine.server"]
        assert f" {reply.status_code} " in line
        assert reply.headers["x-request-id"] in line
        assert "sword" not in line
        return line

    return logged


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (TEXT, {"prompt": SECRET * 500}, "context_length_exceeded in prompt: The prompt is"),
        (TEXT, {"prompt": SECRET, "top_p": 2}, "in top_p: Input should be less than or equal to 1"),
        (TEXT, {"promt": SECRET}, "unknown_parameter in ?: unknown field. Did you mean 'prompt'?"),
        (TEXT, {"prompt": "a", "model": f'it\'s "{SECRET}"'}, "is not served here. Use 'm'."),
        (TEXT, {"prompt": "a", "stop": SECRET * 200}, "`stop` must be strings of 1 to 1,024"),
        (TEXT, {"prompt": "a", "structured_outputs": {"regex": f"({SECRET}"}}, "unclosed group"),
        (TEXT, {"prompt": "a", "structured_outputs": {"json": {"type": SECRET}}}, "type: ..."),
        (TEXT, {"prompt": "a", "structured_outputs": {"grammar": f"a {SECRET}"}}, "cannot be used"),
        (TEXT, [SECRET], "invalid_json: The request must be a JSON object."),
        (CHAT, {"messages": user(f"{SECRET}!")}, "these messages: No shouting, as in ..."),
        (CHAT, {"messages": user([{"type": SECRET}])}, "in messages[0].content[0].type: '...' is"),
        (CHAT, {"messages": user([{"type": [SECRET]}])}, "that is not a string is not supported"),
        (CHAT, {"messages": user("a"), "metadata": {SECRET: 1}}, "in metadata.?: Input should"),
        (CHAT, {"messages": [{"role": SECRET}]}, "in messages[0].role: Input should be 'system',"),
        (f"/{SECRET}%0A", {}, "unknown_url: There is no route POST '...'. See /openapi.json."),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_refusal_is_logged_with_its_reason(logged, path, body, reason):
    assert reason in logged(path, body)


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        ({"authorization": f"Bearer {SECRET}"}, "invalid_api_key: The API key is missing or wrong"),
        ({"host": "proxy.example"}, "forbidden_host: The request is addressed to proxy.example"),
        ({"host": f"\x1b[2J{SECRET}"}, "forbidden_host: The request is addressed to no valid"),
    ],
)
def test_a_request_that_is_kept_out_is_logged_with_its_reason(logged, headers, reason):
    assert reason in logged(TEXT, {"prompt": SECRET}, **headers)


def test_a_request_that_succeeds_has_no_reason(logged):
    line = logged(TEXT, {"prompt": SECRET, "max_tokens": 1}, **{"x-request-id": "mine"})
    assert line.endswith(" mine")


def test_a_reason_can_neither_forge_a_line_nor_steer_a_terminal(service):
    error = ApiError("a\rb\x1b[2J\u2028c\u202e\nPOST /v1/completions 200")
    assert reason_for_log(error, service) == r"invalid_value: a\rb\x1b[2J\u2028c\u202e"
