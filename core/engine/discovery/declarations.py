"""Checking what a plugin's hooks return, so that its faults show before any model is read."""

import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, is_dataclass

from engine.discovery.settings import options_of
from engine.plugin import AttentionBackend, EngineError, ModelFamily, Platform

_NAME = re.compile(r"[a-z][a-z0-9_]*")


def check_backend(backend: AttentionBackend) -> None:
    _check_name(backend)
    for name, kind in (("features", str), ("dtypes", str), ("head_sizes", int)):
        declared = getattr(backend, name)
        if name == "head_sizes" and declared is None:
            continue
        listed = isinstance(declared, Collection) and not isinstance(declared, str)
        if not (listed and all(isinstance(item, kind) for item in declared)):
            raise EngineError(
                f"{type(backend).__name__}.{name} is {declared!r}, but must be a collection of "
                f"{kind.__name__}."
            )


def check_platform(platform: Platform) -> None:
    _check_name(platform)
    title = type(platform).__name__
    if not isinstance(platform.priority, int):
        raise EngineError(f"{title}.priority is {platform.priority!r}, but must be an int.")
    if platform.options is None:
        return
    if not (isinstance(platform.options, type) and is_dataclass(platform.options)):
        raise EngineError(f"{title}.options must be a dataclass.")
    options = options_of(platform)
    if len(options) < len(fields(platform.options)) or any(o.default is MISSING for o in options):
        raise EngineError(f"Each field of {title}.options must be `setting(default, help=...)`.")


def check_family(family: ModelFamily) -> None:
    from engine.models.families import DECODERS  # `engine --help` does without it.

    name = family.architecture
    if not (isinstance(name, str) and name.isidentifier()):
        raise EngineError(
            f"ModelFamily.architecture is {name!r}, but must be a name as config.json gives it, "
            "such as 'LlamaForCausalLM'."
        )
    if family.like is None and (family.config or family.tensors):
        raise EngineError(f"The family {name} has `config` or `tensors`, so it needs `like` too.")
    if family.like not in (None, *DECODERS):
        raise EngineError(
            f"The family {name} is like {family.like!r}, which is none of {', '.join(DECODERS)}."
        )
    if not (family.config is None or callable(family.config)):
        raise EngineError(f"The `config` of the family {name} must be a function.")
    if not isinstance(family.tensors, Mapping):
        raise EngineError(f"The `tensors` of the family {name} must be a dict.")
    for pattern, replacement in family.tensors.items():
        try:
            re.sub(pattern, replacement, "")
        except (re.error, TypeError, IndexError) as error:
            raise EngineError(
                f"The family {name} cannot rename {pattern!r} to {replacement!r}: {error}."
            ) from error
    try:
        pickle.dumps(family)
    except Exception as error:
        raise EngineError(
            f"The family {name} cannot be sent to a worker ({error}). Define its `config` with "
            "`def` at the top level of a module, and give its `tensors` as a dict."
        ) from error


def _check_name(item: Platform | AttentionBackend) -> None:
    if not isinstance(name := getattr(item, "name", None), str) or not _NAME.fullmatch(name):
        raise EngineError(
            f"{type(item).__name__}.name is {name!r}, but must be lower-case letters, digits "
            "and underscores, starting with a letter."
        )
