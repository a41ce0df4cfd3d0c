"""Models that embed and classify, for tests."""

import json
import shutil
from pathlib import Path

from tests.support.models import real_folder

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

TEXTS = [
    "A Short one.",
    "Café owners in Zürich 北京 were delighted 🙂, and said so [MASK] at some length.",
    "",
    "The film drags on, and on, and never finds a reason to exist. " * 3,
    "  padded\r\nwith\tspace ",
]
MODERN = {"num_hidden_layers": 3, "local_attention": 10, "pad_token_id": 0}
MODERN |= dict.fromkeys(("bos_token_id", "cls_token_id"), 101)
MODERN |= dict.fromkeys(("eos_token_id", "sep_token_id"), 102)
"""For a tiny ModernBERT with MiniLM's tokenizer."""
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_tiny(folder, architecture, **config):
    """Have transformers write a random model of this class, with MiniLM's tokenizer."""
    import torch
    import transformers

    kind = getattr(transformers, architecture)
    values = _SIZES | {"vocab_size": 30522, "max_position_embeddings": 66, "initializer_range": 0.2}
    values["hidden_dim" if "Distil" in architecture else "intermediate_size"] = 48
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = kind(kind.config_class(**values | config))
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms start at 1 and biases at 0, which would hide faults.
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real_folder(EMBEDDER) / name, Path(folder) / name)
    return Path(folder)


def write_modules(folder, **modules):
    """Write sentence-transformers' files by hand: each module's config, by its class."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules.items(), 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / f"{index}_{kind}").mkdir()
        (folder / f"{index}_{kind}" / "config.json").write_text(json.dumps(config))
    entries = [{"idx": index, "name": str(index), **each} for index, each in enumerate(listed)]
    (folder / "modules.json").write_text(json.dumps(entries))
    return folder


def embeddings(outputs):
    return [output.outputs.embedding for output in outputs]
