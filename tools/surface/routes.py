"""Routes, their fields and the metrics, as a running server gives them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from engine.server.errors import STATUS_OF_CODE
from engine_bench.launch import launch_engine
from tools.surface.facts import Fact, marks
from tools.surface.outputs import MODEL, key_facts

Json = dict[str, Any]

_SERVED = {"load_format": "dummy", "platform": "cpu", "seed": 0, "max_model_len": 64}
_POOLING = ("/embed", "/embeddings", "/classify", "/rerank", "/score")
# What each route needs in order to give its optional keys too.
_CHOICES = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
_FULLEST: dict[str, Json] = {
    "/v1/completions": _CHOICES | {"logprobs": 1},
    "/v1/chat/completions": _CHOICES | {"logprobs": True, "top_logprobs": 1},
    "/v1/messages": {"temperature": 0},
    "/v1/responses": {
        "max_output_tokens": 16,
        "temperature": 0,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
    },
}


def server_facts(folder: Path) -> Iterator[Fact]:
    with _serving(model=MODEL, enable_sleep_mode=True, profile_dir=folder) as client:
        description = client.get("/openapi.json").json()
        yield from route_facts(description)
        client.post("/start_profile").raise_for_status()
        yield from key_facts("reply error", client.post("/v1/completions", json={}).json())
        yield from _replies("reply", client, description)
        client.post("/stop_profile").raise_for_status()
        yield from _streams(client, description)
        for family in text_string_to_metric_families(client.get("/metrics").text):
            if family.name.startswith("engine_"):  # The process's own are the library's.
                labels = sorted({label for sample in family.samples for label in sample.labels})
                name = family.name + ("_total" if family.type == "counter" else "")
                yield f"metric {name}", [family.type, *(f"label {n}" for n in labels)]
    yield from ((f"error {code}", [f"status={n}"]) for code, n in STATUS_OF_CODE.items())
    [trace] = folder.glob("*/rank0.json")
    yield from key_facts("json trace", json.loads(trace.read_text()))


def pooling_facts(folder: Path) -> Iterator[Fact]:
    """The replies of a model that embeds, and of one that classifies and scores."""
    for architecture in ("LlamaModel", "LlamaForSequenceClassification"):
        model = shutil.copytree(MODEL, folder / architecture)
        config = json.loads((model / "config.json").read_text())
        config |= {"architectures": [architecture], "id2label": {"0": "relevant"}}
        (model / "config.json").write_text(json.dumps(config))
        with _serving(model=model, max_model_len=256) as client:
            description = client.get("/openapi.json").json()
            paths = {p: v for p, v in description["paths"].items() if p.endswith(_POOLING)}
            yield from _replies("pooled", client, {"paths": paths})


@contextmanager
def _serving(**settings: object) -> Iterator[httpx.Client]:
    with (
        launch_engine(_SERVED | settings) as server,
        httpx.Client(base_url=server.address.url, timeout=120, trust_env=False) as client,
    ):
        yield client


def _streams(client: httpx.Client, description: Json) -> Iterator[Fact]:
    """Each route's fullest reply, whole and in chunks."""
    for path, fields in _FULLEST.items():
        body = _body(description["paths"][path]["post"])["example"] | fields
        yield from key_facts(
            f"reply {path}", client.post(path, json=body).raise_for_status().json()
        )
        body |= {"stream": True}
        if "max_tokens" in body:
            body |= {"stream_options": {"include_usage": True}}
        for line in client.post(path, json=body).raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "response" in chunk:
                    chunk["response"] = None  # It is the whole reply, whose keys are listed.
                event = f" {chunk['type']}" if "type" in chunk else ""
                yield from key_facts(f"chunk {path}{event}", chunk)


def _replies(kind: str, client: httpx.Client, description: Json) -> Iterator[Fact]:
    """To each route's own example, where the model can answer it."""
    for path, methods in description["paths"].items():
        if body := _body(methods.get("post", {})):
            reply = client.post(path, json=body["example"])
        elif "get" in methods and path != "/openapi.json":
            reply = client.get(path)
        else:
            continue
        if reply.is_success and reply.headers["content-type"].startswith("application/json"):
            yield from key_facts(f"{kind} {path}", reply.json())


def route_facts(description: Json) -> Iterator[Fact]:
    """From an OpenAPI description."""
    schemas = description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method in methods.keys() & {"get", "post", "put", "patch", "delete"}:
            subject = f"route {method.upper()} {path}"
            yield subject, []
            for each in methods[method].get("parameters", ()):
                if each["in"] == "query":
                    yield f"{subject} ?{each['name']}", marks(required=each.get("required"))
            if body := _body(methods[method]):
                yield from _fields(subject, body["schema"], schemas)


def _body(operation: Json) -> Any:
    return operation.get("requestBody", {}).get("content", {}).get("application/json")


def _fields(subject: str, schema: Json, schemas: Json) -> Iterator[Fact]:
    schema = _resolved(schema, schemas)
    if name := schema.get("$ref", "").rpartition("/")[2]:  # An object may hold others of its kind.
        schemas = schemas | {name: {"type": schema.get("type", "null")}}
    traits = [schema["type"]] if schema.get("type", "null") != "null" else []
    traits += [f"default={schema['default']!r}"] if schema.get("default") is not None else []
    values = [] if subject.endswith(" model") else _values(schema)  # Those are one server's names.
    yield subject, traits + list(map(repr, values))
    union = (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
    members = [_resolved(each, schemas) for each in union]
    objects = [each for each in members if "properties" in each]
    for member in members:
        # Each further shape of object is apart, so that a new one may require fields of its own.
        shape = f" {{{_tag(member)}}}" if member in objects[1:] else ""
        yield from _fields(subject + shape, member, schemas)
    if schema.get("items"):
        yield from _fields(f"{subject} []", schema["items"], schemas)
    for name, field in schema.get("properties", {}).items():
        yield f"{subject} {name}", marks(required=name in schema.get("required", ()))
        yield from _fields(f"{subject} {name}", field, schemas)


def _resolved(schema: Json, schemas: Json) -> Json:
    return {**schemas.get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}


def _values(schema: Json) -> list[object]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _tag(schema: Json) -> object:
    """What tells an object from the others that may stand in its place."""
    return [*_values(schema["properties"].get("type", {})), *schema.get("required", ()), ""][0]
