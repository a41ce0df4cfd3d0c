import pytest

from engine import LLM
from engine.frontend import ModelTokenizer
from engine.models.checkpoints.checkpoint import Checkpoint
from tests.support.models import SMALL, real_folder


@pytest.fixture(scope="package")
def tokenizer():
    return ModelTokenizer(Checkpoint(real_folder()))


@pytest.fixture(scope="package")
def hf_tokenizer():
    # Not AutoTokenizer, whose GPT-2 class drops the file's rule for splitting digits.
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(real_folder())


@pytest.fixture(scope="module")
def small():
    with LLM(SMALL, max_model_len=1024) as llm:
        yield llm
