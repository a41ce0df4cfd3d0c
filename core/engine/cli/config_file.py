"""`--config FILE`: a YAML mapping from the names of flags to their values, and `models`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from engine.discovery.settings import Setting, is_needless, suggestion
from engine.plugin import EngineError
from engine.server.settings import ModelSettings, ServerSettings

FORMAT_VERSION = 1
"""The optional key `version`."""

MAX_BYTES = 64 * 1024
MAX_DEPTH = 8
MODELS = "models"

Entries = list[tuple[yaml.Node, yaml.Node]]

# Models share one device's memory, and one port.
_OF_THE_SERVER = {"platform", "gpu_memory_utilization"} | (
    {field.name for field in fields(ServerSettings)} - {x.name for x in fields(ModelSettings)}
)


def read_config_file(path: Path, settings: Iterable[Setting]) -> dict[str, Any]:
    """Return the file's settings, checked and in their own types. Under `MODELS`, if the file has
    that key, are each model's own, by its name."""
    return _read(path, _entries(path), {setting.name: setting for setting in settings}, top=True)


def _read(path: Path, entries: Entries, known: dict[str, Setting], top: bool) -> dict[str, Any]:
    values: dict[str, object] = {}
    lines: dict[str, int] = {}
    # The version first: it explains a later release's keys.
    for key, node in sorted(entries, key=lambda entry: _name(entry[0]) != "version"):
        line, name = key.start_mark.line + 1, _name(key)
        if top and name == MODELS and MODELS not in values:
            values[MODELS] = _read_models(path, node, known)
            continue
        try:
            if name == MODELS:
                raise EngineError("`models` may stand only once, and not inside a model.")
            if not name:
                raise EngineError("A key must be the name of a flag.")
            if name == "version":
                _check_version(node)
                continue
            if name not in known and is_needless(name, None if _is_null(node) else node.value):
                continue
            setting, negated = _find(key, known)
            if not top and setting.name in _OF_THE_SERVER:
                raise EngineError(f"{key.value!r} holds for all models. Move it out of `models`.")
            if setting.name in lines:
                raise EngineError(
                    f"{key.value!r} is already set on line {lines[setting.name]}. Keep one of them."
                )
            value = setting.parse(_value(node, setting))
        except EngineError as error:
            raise EngineError(f"{path}, line {line}: {error}") from None
        values[setting.name], lines[setting.name] = (not value if negated else value), line
    return values


def _read_models(path: Path, node: yaml.Node, known: dict[str, Setting]) -> dict[str, Any]:
    """A mapping from names to settings, or a list of names and of such mappings."""
    entries: Entries = []
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if isinstance(item, yaml.MappingNode):
            entries += item.value
        elif not _is_null(item):
            entries.append((item, yaml.MappingNode("", [])))
    models = {}
    for key, own in entries:
        name = key.value.strip() if isinstance(key, yaml.ScalarNode) else ""
        place = f"{path}, line {key.start_mark.line + 1}"
        if name in models:
            raise EngineError(f"{place}: There is a model {name!r} already. Keep one of them.")
        if not name or not (_is_null(own) or isinstance(own, yaml.MappingNode)):
            raise EngineError(
                f"{place}: Under `models`, write each model's name and a colon, and indent its "
                "settings on the lines below."
            )
        models[name] = _read(path, [] if _is_null(own) else own.value, known, top=False)
    return models


def _entries(path: Path) -> Entries:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise EngineError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise EngineError(f"{path} is over {MAX_BYTES // 1024} KiB, too large for a config file.")
    try:
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise EngineError(f"{path} is nested too deeply for a config file.")
        # Nodes, not objects: they keep line numbers and repeated keys, and leave `007` as text.
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise EngineError(
            f"{path}, line {line}: This is not YAML: {error.problem}. Check that this line and the "
            "one above are `name: value`, with an ordinary space after the colon."
        ) from None
    except (ValueError, OverflowError):
        raise EngineError(f"{path} has a bad \\U escape. Put the value in single quotes.") from None
    except yaml.YAMLError:
        raise EngineError(f"{path} is not readable text. Save it as UTF-8.") from None
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise EngineError(f"{path} must hold lines of `name: value`, such as `dtype: float32`.")
    return list(root.value)


def _name(key: yaml.Node) -> str:
    text = key.value if isinstance(key, yaml.ScalarNode) else ""
    return str(text).strip().lower().lstrip("-").replace("-", "_")


def _check_version(node: yaml.Node) -> None:
    if str(node.value).strip().removesuffix(".0") != str(FORMAT_VERSION):
        raise EngineError(
            f"This engine reads config files of version {FORMAT_VERSION} only. Write `version: "
            f"{FORMAT_VERSION}`, or update the engine if the file was written for a later one."
        )


def _find(node: yaml.Node, known: dict[str, Setting]) -> tuple[Setting, bool]:
    """The setting that a key names, and whether the key is its `no-` form."""
    key, name = node.value, _name(node)
    if name in known:
        return known[name], False
    if (positive := known.get(name.removeprefix("no_"))) and positive.kind is bool:
        return positive, True
    spelt = known if "_" in key else [name.replace("_", "-") for name in known]
    advice = suggestion(key.lower(), spelt) or "The keys are the flags that --help lists."
    raise EngineError(f"There is no setting {key!r}. {advice}")


def _value(node: yaml.Node, setting: Setting) -> object:
    if isinstance(node, yaml.ScalarNode):
        return None if _is_null(node) else node.value
    if setting.kind is dict and isinstance(node, yaml.MappingNode):
        with suppress(yaml.YAMLError, ValueError):
            return yaml.constructor.SafeConstructor().construct_document(node)
    elif setting.collection and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise EngineError(f"{setting.name} must be {setting.accepts}, not a list or a mapping.")


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
