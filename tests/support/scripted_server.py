"""A server on a socket whose model says what the test tells it to.

The engine, its grammars and its prefix cache are real: a tiny random model reads each prompt, and
is then held to the next reply of the script.
"""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import openai
import uvicorn

from engine import AsyncLLM, StructuredOutputsParams
from engine.server.app import create_app
from engine.server.service import Service
from engine.server.settings import ServerSettings
from tests.support.models import save_tiny_llama
from tests.support.server import wait_for

BLOCK = 16
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass
class Actor:
    """With no reply left in the script, the model says what it likes."""

    llm: AsyncLLM
    replies: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    def __post_init__(self):
        submit = self.llm._submit

        async def scripted(prompt, params, *others):
            if self.replies:
                # The request's own grammar must compile, though the script's then stands in for it.
                self.llm._model.admission.prepare(prompt, params, None, None)
                form = StructuredOutputsParams(choice=[self.replies.pop(0)])
                params = replace(params, structured_outputs=form)
            self.prompts.append(prompt["prompt"])
            return await submit(prompt, params, *others)

        self.llm._submit = scripted

    def will_say(self, *replies):
        self.replies[:], self.prompts[:] = replies, []

    @contextmanager
    def serving(self, **settings):
        """Gives the base URL."""
        settings = ServerSettings(**settings)
        app = create_app(Service(self.llm, "m", settings), settings)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                wait_for(lambda: server.started)
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            finally:
                server.should_exit = True
                thread.join()


@contextmanager
def scripted_model(folder, context):
    save_tiny_llama(folder, tokenizer=True, max_position_embeddings=context, num_hidden_layers=1)
    (template := folder / "template.jinja").write_text(TEMPLATE)
    options = {"chat_template": template, "block_size": BLOCK, "kv_cache_memory_bytes": "64M"}
    with AsyncLLM(folder, cpu_threads=1, **options) as llm:
        yield Actor(llm)


def client_of(url, key="unused"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=http)
