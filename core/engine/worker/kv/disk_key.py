"""All that a page's bits depend on, beside its tokens. A thing is in it unless it is known not to
matter. The salt, the API key, the adapter's number and the images are in the tokens' hash."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, entry_points, version

import torch

from engine.graph.digests import settings_that_matter, source_digest
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.lora.peft_files import CONFIG, WEIGHTS, find_adapters
from engine.plugin import Config, Device, Placement
from engine.plugin.hookspecs import ENTRY_POINT_GROUP
from engine.worker.peers import Rendezvous
from engine.worker.setup import Setup

# The files stand for the first two. The others say who computes a token, and with whom.
_IRRELEVANT = (
    *("model", "revision", "data_parallel_size", "distributed_executor_backend", "max_num_seqs"),
    "mamba_cache_mode",
)


def stamp_files(config: Config, checkpoints: Sequence[Checkpoint]) -> str:
    """Reading the weights again would take too long. But no program can change a file, or put
    another in its place, and keep the time at which its inode last changed."""
    paths = [each.folder / name for each in find_adapters(config) for name in (CONFIG, WEIGHTS)]
    for checkpoint in checkpoints:
        folder = checkpoint.folder
        paths += [*folder.glob("*processor_config.json"), *folder.glob("*quant*.json")]
        paths += [*checkpoint.weight_files(), *checkpoint.encoder_files()]
    stamps = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            stamps.append(
                (str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            )
    configs = [json.dumps(each.hf_config, sort_keys=True, default=str) for each in checkpoints]
    return _digest([sorted(stamps), configs])


def factors_of(
    config: Config, setup: Setup, device: Device, placement: Placement, rendezvous: Rendezvous
) -> dict[str, str]:
    """All but the files. Every worker of a copy calls it: what one computes, the others read."""
    cache = setup.cache
    plugins = [entry for entry in entry_points(group=ENTRY_POINT_GROUP) if entry.dist]
    kinds = [type(device), type(setup.ops), *(type(group.attention) for group in cache.groups)]
    modules = [base.__module__ for kind in kinds for base in kind.__mro__]
    packages = {name.partition(".")[0] for name in (*modules, *(each.module for each in plugins))}
    own = {
        "device": f"{placement.device.name}; {device.describe()}; {device.timing_key()}",
        "dtype": f"{setup.dtype} in {setup.ops.dtype}, {setup.format}",
        "attention": " ".join(
            f"{g.choice.backend.name}({g.choice.backend.timing_key(g.choice.spec, device)})"
            for g in cache.groups
        ),
        "torch": f"{torch.__version__} {torch.backends.fp32_precision}",  # type: ignore[attr-defined]
        "transformers": _version("transformers"),
        **{f"plugin.{each.dist.name}": each.dist.version for each in plugins if each.dist},
        **{
            f"source.{name}": source_digest(sys.modules.get(name), ("*.py", "*.so"))
            for name in sorted(packages - sys.stdlib_module_names)
        },
    }
    layout = [(g.addressing, g.offset, g.attention.block_bytes) for g in cache.groups]
    settings = dict(settings_that_matter(config, "config"))
    for name in _IRRELEVANT:
        del settings[f"config.{name}"]
    return {
        **own,
        **settings,
        "rank": str(rendezvous.rank),
        "peers": _digest(rendezvous.gather("disk", _digest(own))),
        "layout": f"{cache.page_tokens} tokens {_digest(layout)} {sys.byteorder}",
    }


def _version(name: str) -> str:
    with suppress(PackageNotFoundError):
        return version(name)
    return ""


def _digest(value: Iterable[object]) -> str:
    return sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:32]
