"""A server on a socket whose model says what a test tells it to, and each API's client for it."""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace

import httpx
import uvicorn

from engine import AsyncLLM, StructuredOutputsParams
from engine.server.app import Application
from engine.server.models.served import OneModel
from engine.server.service import Service
from engine.server.settings import ServerSettings
from tests.support.server import wait_for

KEY = "sesame"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Stage:
    """The engine and its cache are real: a grammar holds the model to the next text in `lines`."""

    def __init__(self, llm, service, url):
        self.llm, self.service, self.url = llm, service, url
        self.lines, self.prompts, self.params = [], [], []
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        submit = llm._submit

        async def scripted(prompt, params, *more):
            self.params.append(params)
            if self.lines:
                form = StructuredOutputsParams(choice=[self.lines.pop(0)])
                params = replace(params, structured_outputs=form)
            stream = await submit(prompt, params, *more)
            self.prompts.append(llm.get_tokenizer().decode(stream.prompt_token_ids))
            return stream

        llm._submit = scripted

    def says(self, *lines):
        self.lines[:] = lines

    def anthropic(self, key=KEY):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "http_client": http, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key=key, **options)

    def ollama(self, key=KEY):
        import ollama

        return ollama.Client(self.url, headers={"authorization": f"Bearer {key}"}, trust_env=False)

    def openai(self):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        options = {"max_retries": 0, "http_client": http, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, **options)


@contextmanager
def staged(folder, server=None, **settings):
    server = ServerSettings(**{"api_key": KEY} | (server or {}))
    with (
        AsyncLLM(folder, **{"kv_cache_memory_bytes": "16M"} | settings) as llm,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        service = Service(llm, "m", server, server.max_queued_requests)
        options = {"lifespan": "off", "log_config": None, "timeout_graceful_shutdown": 1}
        running = uvicorn.Server(uvicorn.Config(Application(OneModel(service), server), **options))
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        stage = Stage(llm, service, f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread.start()
        try:
            wait_for(lambda: running.started)
            with stage.http:
                yield stage
        finally:
            running.should_exit = True
            thread.join()
