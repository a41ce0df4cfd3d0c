import json
import shutil
from contextlib import contextmanager

import openai
import pytest
from starlette.testclient import TestClient

from engine import AsyncLLM
from engine.server.app import Application
from engine.server.models.served import OneModel
from engine.server.service import Service
from engine.server.settings import ServerSettings
from tests.support.chat import QWEN_INFILL, THINKER
from tests.support.dialects import staged
from tests.support.models import SMALL, real_folder
from tests.support.server import serve

KV = ("--kv-cache-memory-bytes", "256M")


@pytest.fixture(scope="session")
def real(chat_gpt2):
    """A server of GPT-2, given a ChatML template. It continues text, but cannot follow a chat."""
    with serve(chat_gpt2, "--served-model-name", "m", *KV) as server:
        yield server


@pytest.fixture(scope="session")
def assistant():
    """A server of a model that was trained to chat. Its tests are skipped if that is refused."""
    flags = ("--served-model-name", "m", "--max-model-len", 2048, *KV)
    with serve(real_folder(SMALL), *flags) as server:
        yield server


@pytest.fixture(scope="session")
def client(real):
    with real.client() as client:
        yield client


@pytest.fixture(scope="session")
def assistant_client(assistant):
    with assistant.client() as client:
        yield client


def with_tokens(model, folder, plain, special=()):
    """A copy of a tiny model, in which these take the places of spare added tokens."""
    shutil.copytree(model, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for added, word in zip(tokenizer["added_tokens"][3:], [*plain, *special], strict=False):
        vocabulary[word] = vocabulary.pop(added["content"])
        added |= {"content": word, "special": word in special}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture(scope="session")
def marked_llama(tiny_chat_llama, tmp_path_factory):
    """A tiny model with tokens of its own for markers: Qwen's are plain, the others' special."""
    plain = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    special = ["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
    return with_tokens(tiny_chat_llama, tmp_path_factory.mktemp("marked") / "model", plain, special)


@pytest.fixture(scope="session")
def coder(tiny_chat_llama, tmp_path_factory):
    """As in Qwen's tokenizers, the markers are added tokens that are not special."""
    return with_tokens(tiny_chat_llama, tmp_path_factory.mktemp("coder") / "model", QWEN_INFILL)


@pytest.fixture
def in_process(tmp_path):
    """Serves a folder from this process, without a socket. Gives an `openai` client and the LLM."""

    @contextmanager
    def start(folder, template=None, server=None, **settings):
        if template is not None:
            settings["chat_template"] = str(tmp_path / "template.jinja")
            (tmp_path / "template.jinja").write_bytes(template.encode())
        server = ServerSettings(**server or {})
        with (
            AsyncLLM(folder, kv_cache_memory_bytes="16M", **settings) as llm,
            TestClient(Application(OneModel(Service(llm, "m", server)), server)) as http,
        ):
            options = {"api_key": "unused", "max_retries": 0, "http_client": http}
            yield openai.OpenAI(base_url="http://testserver/v1", **options), llm

    return start


@pytest.fixture(scope="session")
def stage(marked_llama, tmp_path_factory):
    """A server, with a key, of a model that reasons and calls tools as a test tells it to."""
    template = tmp_path_factory.mktemp("stage") / "template.jinja"
    template.write_text(THINKER)
    server = {"max_body_bytes": 100_000, "allowed_origins": ("https://chat.example",)}
    with staged(marked_llama, server, chat_template=str(template), max_model_len=1024) as stage:
        yield stage
