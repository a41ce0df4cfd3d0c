"""The factors of the cache's key. A thing is in it unless it is known not to matter."""

import platform
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points

import torch

from engine.graph.compile.contents import contents_of, is_standard
from engine.graph.compile.model_part import ModelPart
from engine.graph.digests import settings_that_matter, source_digest
from engine.plugin import Compiler, Config
from engine.plugin.hookspecs import ENTRY_POINT_GROUP


def factors_of(config: Config, part: ModelPart, compiler: Compiler, device: str) -> dict[str, str]:
    ops, limits = part.ops, part.limits
    code = contents_of((type(ops), type(compiler), tuple(compiler.passes()), tuple(ops.fusions)))
    inputs = {name: (t.dtype, *t.shape[1:]) for name, t in sorted(part.inputs.items())}
    plugins = (entry.dist for entry in entry_points(group=ENTRY_POINT_GROUP) if entry.dist)
    modules = part.contents.modules | code.modules | {"engine.plugin", __name__}
    packages = sorted(set(_packages(modules)))
    return {
        "part": part.name,
        "rank": str(part.rank),
        **dict(settings_that_matter(config, "config")),
        "model": part.contents.digest,
        "inputs": f"{inputs} up to {limits.max_tokens} tokens, {limits.max_logit_rows} logit rows",
        "passes": " ".join([*(each.__name__ for each in compiler.passes()), code.digest]),
        "compiler": compiler.name,
        **{f"compiler.{name}": str(value) for name, value in compiler.factors().items()},
        "device": f"{device}; {ops.dtype} on {ops.device}",
        "device ops": " ".join(sorted(ops.native() - compiler.inlined)),
        "host": " ".join([platform.machine(), *platform.libc_ver(), sys.implementation.cache_tag]),
        "torch": f"{torch.__version__} {torch.version.git_version}",
        "torch matmul precision": torch.backends.fp32_precision,  # type: ignore[attr-defined]
        **{f"plugin.{dist.name}": dist.version for dist in plugins},
        **{f"source.{name}": source_digest(sys.modules.get(name)) for name in packages},
    }


def _packages(modules: Iterable[str]) -> Iterator[str]:
    """A function may use anything in its package, so all of that counts as its source."""
    for module in modules:
        top, *rest = module.split(".")
        if top == "engine":
            yield ".".join([top, *rest[:1]])
        elif top != "torch" and not is_standard(top):
            yield top if getattr(sys.modules.get(top), "__path__", None) else module
