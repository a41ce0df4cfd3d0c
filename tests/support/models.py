"""Models for tests, and transformers as their independent reference."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.support.tiny_tokenizer import CHATML, VOCAB_SIZE, save_tiny_tokenizer

# Trained weights that every machine can download. Neither has a chat template.
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"

# Trained to chat. Some mirrors of the hub refuse these, so a test calls `real_folder` before it
# names one, and uses one only if no other model will do.
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

ONE_TOKEN_A_STEP = {"speculative_config": {"method": "none"}}  # For tests that count steps.

TINY = {
    "vocab_size": 300,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
}


def real_folder(name=SMALL):
    """The folder of a hub model, downloaded if need be. Skips the test if it is a chat model and
    the hub refuses it. Any other failure fails the test."""
    found = _download(name)
    if isinstance(found, int):
        pytest.skip(f"needs {name}, whose download the hub refuses (HTTP {found})")
    return found


def is_refused(name):
    """Whether the hub refuses this chat model. If not, it is now on disk."""
    return isinstance(_download(name), int)


@cache
def _download(name):
    """The model's folder, or the status with which a chat model was refused."""
    from engine.models.hub.finding import find_checkpoint
    from engine.plugin import Config, EngineError

    try:
        return find_checkpoint(Config(name)).folder
    except EngineError as error:
        if name in (SMALL, MEDIUM, SMOLVLM) and (status := _http_status(error)) in (403, 404):
            return status
        raise


def _http_status(error):
    while error and getattr(error, "response", None) is None:
        error = error.__cause__
    return error and error.response.status_code


def save_chat_gpt2(folder):
    """GPT-2 with a ChatML template. It takes chats, and writes English but no sensible answer."""
    for file in real_folder(GPT2).iterdir():
        (Path(folder) / file.name).symlink_to(file)
    (Path(folder) / "chat_template.jinja").write_text(CHATML)
    return Path(folder)


def save_tiny_llama(folder, *, tokenizer=False, max_shard_size="1GB", **config):
    """Have transformers write a random float32 Llama. With `tokenizer`, it gets the tiny
    tokenizer, its ChatML template and its vocabulary size."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    defaults = TINY | ({"vocab_size": VOCAB_SIZE, "tie_word_embeddings": True} if tokenizer else {})
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**defaults | config))
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms start at 1 and biases at 0, which would hide faults.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    if tokenizer:
        save_tiny_tokenizer(folder)
    return Path(folder)


def load_reference(model, dtype="float32"):
    """The model as transformers runs it."""
    from transformers import AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    folder = model if Path(model).is_dir() else real_folder(model)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
    for layer in reference.modules():
        if isinstance(layer, Conv1D):  # GPT-2's [in, out] layout is very slow in emulated bfloat16.
            layer.weight.data = layer.weight.data.T.contiguous().T
    return reference


def reference_logprobs(reference, token_ids):
    """[tokens, vocabulary]: row i is the distribution of the token after `token_ids[i]`."""
    import torch

    with torch.no_grad():
        logits = reference(torch.from_numpy(np.array([token_ids], np.int64))).logits[0]
    return logits.float().log_softmax(-1).numpy()
