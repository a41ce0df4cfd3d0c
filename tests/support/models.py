"""Models for tests, and transformers as their independent reference."""

import shutil
from pathlib import Path

import numpy as np

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"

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
    """The folder of a hub model, downloaded if need be."""
    from engine.models.checkpoints.finding import find_checkpoint
    from engine.plugin import Config

    return find_checkpoint(Config(name)).folder


def save_tiny_llama(folder, *, tokenizer=False, max_shard_size="1GB", **config):
    """Have transformers write a random float32 Llama. With `tokenizer`, it gets SmolLM2's
    tokenizer, template and vocabulary size."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    defaults = TINY | ({"vocab_size": 49152, "tie_word_embeddings": True} if tokenizer else {})
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(**defaults | config))
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms start at 1 and biases at 0, which would hide faults.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(real_folder() / name, Path(folder) / name)
    return Path(folder)


def load_reference(model, dtype="float32"):
    """The model as transformers runs it."""
    from transformers import AutoModelForCausalLM

    folder = model if Path(model).is_dir() else real_folder(model)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def reference_logprobs(reference, token_ids):
    """[tokens, vocabulary]: row i is the distribution of the token after `token_ids[i]`."""
    import torch

    with torch.no_grad():
        logits = reference(torch.from_numpy(np.array([token_ids], np.int64))).logits[0]
    return logits.float().log_softmax(-1).numpy()
