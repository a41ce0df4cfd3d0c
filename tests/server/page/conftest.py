"""The chat page in headless Chromium, at a desktop's width and a phone's."""

import json
import shutil

import pytest

from tests.support import pooling
from tests.support.dialects import KEY
from tests.support.images import save_tiny_vlm
from tests.support.page import SCREENS, ChatPage
from tests.support.server import serve

NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        pytest.skip("needs Chromium on PATH (apt install chromium)")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(params=SCREENS)
def context(request, browser):
    with browser.new_context(
        **SCREENS[request.param],
        http_credentials={"username": "anyone", "password": KEY},
        permissions=["clipboard-read", "clipboard-write"],
    ) as context:
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        yield context
        assert errors == []


@pytest.fixture(scope="module")
def several(tiny_chat_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    models = {
        "embedder": pooling.save_tiny(folder / "embedder", "BertModel"),
        "reader": tiny_chat_llama,
        "seer": save_tiny_vlm(folder / "seer", "idefics3"),
    }
    entries = {name: {"model": str(path)} for name, path in models.items()}
    entries["seer"]["limit-mm-per-prompt"] = {"image": 1}
    (folder / "config.json").write_text(json.dumps({"models": entries}))
    with serve("--config", folder / "config.json", "--kv-cache-memory-bytes", "16M") as server:
        yield server


@pytest.fixture
def says(stage):
    """Sets the model's next answers, which come with no reasoning."""
    return lambda *answers: stage.says(*(f"</think>\n\n{answer}" for answer in answers))


@pytest.fixture
def chat(context, stage):
    stage.says()
    return ChatPage(context, stage.url)
