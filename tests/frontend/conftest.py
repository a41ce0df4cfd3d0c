import pytest

from engine.api import ModelTokenizer
from engine.models.checkpoints.checkpoint import Checkpoint


@pytest.fixture(scope="package")
def tokenizer(tiny_chat_llama):
    return ModelTokenizer(Checkpoint(tiny_chat_llama))


@pytest.fixture(scope="package")
def hf_tokenizer(tiny_chat_llama):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(tiny_chat_llama)
