import os

# Triton reads this once, when torch or transformers first imports it.
os.environ.setdefault("TRITON_INTERPRET", "1")
# No test finds another's prompts, or leaves its own in the user's cache, unless it asks to.
os.environ["ENGINE_DISK_CACHE"] = "false"

import pytest
from hypothesis import settings

from tests.support.models import save_chat_gpt2, save_tiny_llama

# Some tests run make, which must not inherit the variables of `make test ARGS=...`.
for name in ("MAKEFLAGS", "ARGS", "MODEL"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random Llama with 300 tokens and no tokenizer."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat_llama(tmp_path_factory):
    """The folder of a random Llama with a byte-level tokenizer of 1,024 tokens and ChatML."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-chat"), tokenizer=True)


@pytest.fixture(scope="session")
def chat_gpt2(tmp_path_factory):
    """The folder of GPT-2, with ChatML. Its markers are plain text to GPT-2's tokenizer."""
    return save_chat_gpt2(tmp_path_factory.mktemp("chat-gpt2"))


@pytest.fixture(scope="session")
def tokenizer(tiny_chat_llama):
    from engine.inputs.tokenizer import ModelTokenizer
    from engine.models.checkpoint.checkpoint import Checkpoint

    return ModelTokenizer(Checkpoint(tiny_chat_llama))


@pytest.fixture(scope="session")
def hf_tokenizer(tiny_chat_llama):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(tiny_chat_llama)


@pytest.fixture
def untimed_guesses(monkeypatch):
    """Speculation keeps its assumed costs, so what it guesses does not depend on the clock."""
    monkeypatch.setattr("engine.scheduler.speculation.BreakEven.observe", lambda *_: None)
    monkeypatch.setattr("engine.scheduler.speculation.BreakEven.has_baseline", lambda *_: True)
