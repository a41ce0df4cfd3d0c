import json
from contextlib import contextmanager

import openai
import pytest

from engine import EngineError
from tests.support.adapters import save_adapter
from tests.support.models import ONE_TOKEN_A_STEP

ASK = {"model": "m", "prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "logprobs": 0}


@pytest.fixture
def start(in_process, tiny_chat_llama):
    @contextmanager
    def start(server=None, **settings):
        with in_process(tiny_chat_llama, server=server, **settings) as (client, _):
            yield client._client

    return start


def answer(http, **changes):
    return http.post("/v1/completions", json=ASK | changes).raise_for_status().json()["choices"]


def test_without_their_flags_the_routes_are_not_there(start):
    with start() as http:
        for route in ("sleep", "wake_up", "start_profile", "stop_profile"):
            assert http.post(f"/{route}").status_code == 404
        assert "/sleep" not in http.get("/openapi.json").json()["paths"]


def test_the_description_has_every_route_under_its_method(start, tmp_path):
    with start({"enable_sleep_mode": True}, profile_dir=tmp_path) as http:
        paths = http.get("/openapi.json").json()["paths"]
        assert set(paths) == {route.label for route in http.app.routes.served}
        for path, methods in paths.items():
            for method in ("get", "post"):
                assert (http.request(method, path).status_code != 405) == (method in methods)


def test_a_server_sleeps_and_wakes_to_the_same_answers(start):
    with start({"enable_sleep_mode": True}) as http:
        before = answer(http)
        assert http.post("/sleep?level=3").json()["error"]["param"] == "level"
        assert http.post("/sleep", headers={"origin": "http://page.example"}).status_code == 403
        assert http.post("/wake_up?tags=weights").json()["error"]["param"] == "tags"
        for level in (1, 2):
            assert http.post(f"/sleep?level={level}").json() == {"is_sleeping": True}
            assert http.get("/is_sleeping").json() == {"is_sleeping": True}
            assert http.get("/health").status_code == 200
            refusal = http.post("/v1/completions", json=ASK)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "engine_asleep")
            assert http.post("/wake_up").json() == {"is_sleeping": False}
            assert answer(http) == before


@pytest.mark.parametrize("platform", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_profile_has_the_ops_inside_each_step(start, tmp_path, platform):
    with start(profile_dir=tmp_path, platform=platform, max_num_seqs=1, **ONE_TOKEN_A_STEP) as http:
        assert http.post("/stop_profile").status_code == 409
        http.post("/start_profile").raise_for_status()
        answer(http)
        table = http.post("/stop_profile").raise_for_status().json()["summary"]
    (trace,) = tmp_path.glob("*/rank0.json")
    spans = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
    steps = [span for span in spans if span["name"] in ("prefill", "decode")]
    assert [step["name"] for step in steps] == ["prefill"] + ["decode"] * 5
    assert table == (trace.parent / "summary.txt").read_text()
    inside = [s["name"] for s in spans if 0 < s["ts"] - steps[-1]["ts"] < steps[-1]["dur"]]
    assert inside
    if platform == "cpu":
        assert inside.count("attend") == 2
        assert "linear" in table


def test_a_request_chooses_an_adapter_by_its_model(start, tiny_chat_llama, tmp_path):
    save_adapter(tiny_chat_llama, tmp_path)
    with start(lora_modules=[f"poet={tmp_path}"]) as http:
        client = openai.OpenAI(base_url="http://testserver/v1", api_key="-", http_client=http)
        assert [model.id for model in client.models.list()] == ["m", "poet"]
        assert answer(http, model="poet") != answer(http)
        messages = [{"role": "user", "content": "Hello"}]
        chat = client.chat.completions.create(model="poet", messages=messages, max_tokens=2)
        response = client.responses.create(model="poet", input="Hello", max_output_tokens=16)
        assert chat.model == response.model == "poet"
        with pytest.raises(openai.NotFoundError, match="'m' or 'poet'"):
            client.completions.create(model="prose", prompt="Hello")
    with (
        pytest.raises(EngineError, match="the model's own name"),
        start(lora_modules=[f"m={tmp_path}"]),
    ):
        pass
