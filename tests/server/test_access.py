"""Who gets in: the names of hosts, the keys, and what one key can learn of another's prompts."""

import json
import re
import socket
from itertools import product
from pathlib import Path

import pytest

from engine import EngineError
from engine.cli import main
from engine.cli.app import find_command
from engine.cli.terminal import flags_of
from engine.cli.vllm_flags import translate
from engine.server.dialects import endpoints_with_bodies
from engine.server.errors import ApiError
from engine.server.guards.hosts import Hosts, listed_hosts
from engine.server.guards.keys import Keys
from engine.server.listener import is_loopback
from engine.server.protocol.prompts import CachedRequest
from engine.server.settings import ServerSettings
from tests.support.chat import user
from tests.support.images import data_url, noise, save_tiny_vlm
from tests.support.pooling import save_tiny, write_modules
from tests.support.server import serve

KEYS = {"api_key": ("alice", "bob")}
SECRET = "The combination of the safe is four, eight, fifteen and sixteen. " * 3


def verdict(on_loopback=True, allowed=(), address="127.0.0.1", **headers):
    hosts = Hosts(ServerSettings(allowed_hosts=allowed), on_loopback)
    try:
        hosts.check({name.encode(): value.encode() for name, value in headers.items()}, address)
    except ApiError as error:
        return error.code
    return "allowed"


@pytest.mark.parametrize(
    "name",
    ["localhost", "LocalHost.:80", "app.localhost", "127.0.0.1:9", "127.1.2.3", "[::1]:8000"],
)
def test_this_machines_own_names_are_allowed(name):
    assert verdict(host=name, origin=f"http://{name}") == "allowed"


@pytest.mark.parametrize(
    "name",
    [
        *("page.example", "page.example:8000", "localhost.page.example", "127.0.0.1.page.example"),
        *("notlocalhost", "localhost@page.example", "localhost:80@page.example", "203.0.113.5"),
        *("page.example/localhost", "page.example#.localhost", "[2001:db8::1]", "löcalhost"),
    ],
)
def test_any_other_name_is_refused_on_loopback(name):
    assert verdict(host=name) == "forbidden_host"
    assert verdict(host="localhost", origin=f"https://{name}") == "forbidden_origin"
    assert verdict(on_loopback=False, host=name, origin=f"https://{name}") == "allowed"
    assert verdict(allowed=("*",), host=name, origin=f"https://{name}") == "allowed"


@pytest.mark.parametrize("origin", ["file://", "app://.", "vscode-file://vscode-app"])
def test_a_desktop_programs_own_page_is_allowed(origin):
    assert verdict(host="localhost", origin=origin) == "allowed"
    assert verdict(host="page.example", origin=origin) == "forbidden_host"


def test_a_page_that_hides_its_origin_is_refused():
    assert verdict(host="localhost", origin="null") == "forbidden_origin"


@pytest.mark.parametrize("on_loopback", [True, False])
def test_listed_names_are_allowed_and_no_others(on_loopback):
    listed = {"on_loopback": on_loopback, "allowed": ("LLM.example:443, engine_1", "[fd00::1]")}
    for name in ("llm.example", "engine_1:8000", "[fd00::1]:8000", "localhost"):
        assert verdict(**listed, host=name, origin=f"https://{name}") == "allowed"
    assert verdict(**listed, host="sub.llm.example") == "forbidden_host"
    assert verdict(**listed, address="10.0.0.7", host="10.0.0.7:8000") == "allowed"  # A probe.


@pytest.mark.parametrize("value", ["https://llm.example", "*.example", "llm.example/v1"])
def test_a_mistake_in_the_list_is_refused_before_the_model_is_looked_for(value, tmp_path, capsys):
    with pytest.raises(EngineError, match="takes hosts alone"):
        listed_hosts([value])
    with pytest.raises(SystemExit, match="1"):
        main(["serve", str(tmp_path / "absent"), "--port=0", "--allowed-hosts", value])
    assert "takes hosts alone" in capsys.readouterr().err


def test_loopback_is_told_by_the_address_that_was_bound():
    for host, expected in [("localhost", True), ("127.0.0.1", True), ("0.0.0.0", False)]:
        with socket.socket() as bound:
            bound.bind((host, 0))
            assert is_loopback(bound) == expected


def test_a_foreign_name_reaches_no_route_and_the_advice_works(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama) as (client, _):
        http = client._client
        for path, methods in http.get("/openapi.json").json()["paths"].items():
            foreign = [("host", "page.example:8000"), ("origin", "http://page.example")]
            for method, (header, value) in product(methods, foreign):
                reply = http.request(method, path, json={}, headers={header: value})
                assert (reply.status_code, "page.example" in reply.text) == (403, True)
                if not path.startswith(("/api/", "/v1/messages")):
                    error = reply.json()["error"]
                    assert error["code"] == f"forbidden_{header}"
    advised = error["message"].partition("--allowed-hosts ")[2]
    with in_process(tiny_chat_llama, server={"allowed_hosts": (advised,)}) as (client, _):
        headers = {"host": "page.example:8000", "origin": "http://page.example"}
        assert client._client.post("/tokenize", json={"prompt": "a"}, headers=headers).is_success


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("serve m --api-key a b --port 1", "serve m --api-key a --api-key b --port 1"),
        ("serve --api-key a b --model m", "serve --api-key a --api-key b --model m"),
        ("serve m --allowed-hosts a b", "serve m --allowed-hosts a --allowed-hosts b"),
        ("serve --api-key a m", "serve --api-key a m"),
    ],
)
def test_several_keys_may_follow_one_flag_unless_the_last_could_be_the_model(typed, meant):
    assert translate(typed.split(), flags_of(find_command(["serve"]))) == meant.split()


def test_only_the_whole_of_a_listed_key_gets_in():
    keys = Keys(ServerSettings(api_key="alice").api_key)
    assert keys.tenant_of(b"Bearer alice")
    for header in (b"", b"Bearer", b"Bearer a", b"alice", b"Token alice", b"Basic a", b"Basic"):
        assert keys.tenant_of(header) is None


def test_every_route_that_runs_the_model_takes_a_salt():
    unsalted = {
        p for p, each in endpoints_with_bodies().items() if not issubclass(each.body, CachedRequest)
    }
    assert unsalted == {"/tokenize", "/detokenize", "/v1/messages/count_tokens", "/api/show"}


def cached(client, llm, key, path, body):
    """How many of a request's tokens came from the cache."""
    before, headers = llm.stats().cached_tokens, {"authorization": f"Bearer {key}"}
    reply = client._client.post(path, json=body, headers=headers)
    assert reply.is_success, reply.text
    return llm.stats().cached_tokens - before


def check_apart(client, llm, path, body):
    hits = [cached(client, llm, key, path, body) > 0 for key in ("alice", "bob", "alice", "bob")]
    assert hits == [False, False, True, True], path


@pytest.mark.parametrize("server", [KEYS, {}], ids=["checked here", "checked by a proxy"])
def test_keys_share_no_prefix(in_process, tiny_chat_llama, server):
    with in_process(tiny_chat_llama, server=server) as (client, llm):
        for path, body in {
            "/v1/completions": {"prompt": SECRET, "max_tokens": 1},
            "/v1/chat/completions": {"messages": user(f"1 {SECRET}"), "max_tokens": 1},
            "/v1/responses": {"input": f"2 {SECRET}", "max_output_tokens": 1},
            "/v1/messages": {"messages": user(f"3 {SECRET}"), "max_tokens": 1},
            "/api/chat": {"messages": user(f"4 {SECRET}"), "options": {"num_predict": 1}},
            "/api/generate": {"prompt": f"5 {SECRET}", "raw": True, "options": {"num_predict": 1}},
        }.items():
            check_apart(client, llm, path, body)


def test_no_salt_imitates_another_key(in_process, tiny_chat_llama):
    body, theirs = {"prompt": SECRET, "max_tokens": 1}, Keys(()).tenant_of(b"Bearer alice")
    with in_process(tiny_chat_llama) as (client, llm):
        for salt in (None, "x"):
            cached(client, llm, "alice", "/v1/completions", body | {"cache_salt": salt})
        for key, salt in [("", theirs), ("", f"{theirs}x"), ("bob", theirs), ("alic", "ex")]:
            assert not cached(client, llm, key, "/v1/completions", body | {"cache_salt": salt})
        assert not cached(client, llm, "alicex", "/v1/completions", body)
        assert cached(client, llm, "alice", "/v1/completions", body | {"cache_salt": "x"})


@pytest.mark.parametrize("architecture", ["LlamaModel", "LlamaForSequenceClassification"])
def test_keys_share_no_prefix_of_what_is_pooled(in_process, tmp_path, architecture):
    folder = save_tiny(tmp_path, architecture, num_labels=1, max_position_embeddings=256)
    if embeds := architecture == "LlamaModel":  # A mean would need every token, cached or not.
        write_modules(folder, Pooling={"pooling_mode_lasttoken": True})
    with in_process(folder, server=KEYS) as (client, llm):
        path = "/v1/embeddings" if embeds else "/classify"
        check_apart(client, llm, path, {"input": SECRET})
        if embeds:
            check_apart(client, llm, "/api/embed", {"input": f"3 {SECRET}"})
            check_apart(client, llm, "/api/embeddings", {"prompt": f"4 {SECRET}"})
        check_apart(client, llm, "/v1/rerank", {"query": f"1 {SECRET}", "documents": ["Hi"]})
        check_apart(client, llm, "/rerank", {"query": "Hi", "documents": [f"2 {SECRET}"]})


def test_keys_share_no_image(in_process, tmp_path, monkeypatch):
    from engine.inputs.image_prompts import ImagePrompts

    spans, digests = ImagePrompts.spans, []

    def watched(*arguments):
        found = spans(*arguments)
        digests.append(found[0][0].digest)  # The key of the encoder's cache.
        return found

    monkeypatch.setattr(ImagePrompts, "spans", watched)
    content = [{"type": "image_url", "image_url": {"url": data_url(noise(70, 41))}}]
    with in_process(save_tiny_vlm(tmp_path, "idefics3"), server=KEYS) as (client, llm):
        body = {"messages": user(content), "max_tokens": 1}
        check_apart(client, llm, "/v1/chat/completions", body)
    assert digests[0] == digests[2] != digests[1] == digests[3]


def test_keys_share_nothing_that_was_moved_to_the_host(in_process, tiny_chat_llama):
    def ask(key, first):
        body = {"prompt": [first] + [7] * 999, "max_tokens": 1}
        return cached(client, llm, key, "/v1/completions", body)

    with in_process(tiny_chat_llama, server=KEYS, swap_space=0.1) as (client, llm):
        ask("alice", 20)
        room = llm.stats().kv_blocks_total * llm._model.capacity.block_size
        for other in range(room // 900 + 1):  # They push it out of the KV cache.
            ask("alice", 21 + other)
        assert ask("bob", 20) == llm.stats().restored_blocks == 0
        assert ask("alice", 20) > 0
        assert llm.stats().restored_blocks > 0


@pytest.mark.parametrize("own_key", ["", pytest.param("sesame", marks=pytest.mark.slow)])
def test_the_docker_image_has_a_key_whether_or_not_it_is_given_one(tiny_chat_llama, own_key):
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    assert entrypoint[:2] == ["engine", "serve"]
    flags = [*entrypoint[2:], tiny_chat_llama, "--kv-cache-memory-bytes=16M"]
    with serve(*flags, env={"ENGINE_API_KEY": own_key}) as server:
        printed = re.findall(r"^API key: (\S{32,})$", server.log, re.MULTILINE)
        assert len(printed) == (not own_key)
        assert "sesame" not in server.log
        assert server.http.get("/v1/models").status_code == 401
        assert server.http.get("/health").status_code == 200
        headers = {"authorization": f"Bearer {own_key or printed[0]}", "host": "container:8000"}
        assert server.http.get("/v1/models", headers=headers).status_code == 200
