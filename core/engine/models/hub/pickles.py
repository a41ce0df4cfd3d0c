"""Weights that are stored only as PyTorch's pickles, which engine does not open."""

import shlex
from collections.abc import Iterable
from fnmatch import fnmatchcase

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import model_spec
from engine.plugin import EngineError

_CLASSES = {
    "generate": "AutoModelForCausalLM",
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
}


def refuse_pickles(checkpoint: Checkpoint, files: Iterable[str], repo: str | None = None) -> None:
    """For a model that has no safetensors weights. `files` are its folder's, or its repo's."""
    if not any(fnmatchcase(file, "pytorch_model*.bin") for file in files):
        return
    name = _CLASSES[model_spec(checkpoint).task]
    if "vision_config" in checkpoint.hf_config:
        name = "AutoModelForImageTextToText"
    code = f"import sys, transformers as t; t.{name}.from_pretrained(d := sys.argv[1])"
    folder = repo.rpartition("/")[2] if repo else str(checkpoint.folder)
    commands = [["python", "-c", f"{code}.save_pretrained(d)", folder]]
    if repo:
        revision = checkpoint.folder.name
        commands.insert(0, ["hf", "download", repo, "--revision", revision, "--local-dir", folder])
    raise EngineError(
        f"{repo or folder} has its weights only as pytorch_model.bin, and engine reads safetensors "
        f"and GGUF. With transformers installed, convert them, and then give the folder {folder}:"
        + "".join(f"\n  {shlex.join(command)}" for command in commands)
    )
