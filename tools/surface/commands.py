"""Every command's arguments and flags, and the settings that they share with the config file."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING
from typing import Any

from engine.cli.app import COMMANDS, find_command
from engine.discovery import Plugins, Setting, engine_settings, load_plugins, settings_of
from engine.discovery.speculative import SpeculativeConfig
from engine.discovery.vllm import NEEDLESS, SPELLINGS
from engine.server.settings import ServerSettings
from tools.surface.facts import Fact, marks


def setting_facts(plugins: Plugins) -> Iterator[Fact]:
    """A setting is a flag and a key of the config file. The engine's are `LLM`'s arguments too."""
    yield from _settings("setting", engine_settings(plugins), "engine")
    yield from _settings("setting", settings_of(ServerSettings), "server")
    yield from _settings("setting speculative_config", settings_of(SpeculativeConfig), "key")


def _settings(whole: str, settings: Iterable[Setting], group: str) -> Iterator[Fact]:
    for each in settings:
        default = "required" if each.default is MISSING else f"default={each.default!r}"
        several = marks(several=each.collection)
        traits = [group, each.kind.__name__, *several, default, *map(repr, each.choices)]
        yield f"{whole} {each.name}", traits
    yield whole, []


def command_facts() -> Iterator[Fact]:
    plugins = load_plugins()
    shared = {setting.flag for setting in engine_settings(plugins)}
    yield from parameter_facts("command engine", find_command([], plugins).params, shared)
    for words in COMMANDS:
        command = find_command(words.split(), plugins)
        yield from parameter_facts(f"command engine {words}", command.params, shared)
    yield from ((f"vllm-flag {theirs}", [f"means {ours}"]) for theirs, ours in SPELLINGS.items())
    yield from ((f"vllm-setting {name}", ["accepted"]) for name in NEEDLESS)


def parameter_facts(subject: str, parameters: list[Any], shared: set[str]) -> Iterator[Fact]:
    """A command that has all the `shared` flags leaves them to `setting_facts`."""
    if not shared <= {flag for each in parameters for flag in each.opts}:
        shared = set()
    yield subject, ["takes the engine's settings"] if shared else []
    arguments = [each for each in parameters if each.param_type_name == "argument"]
    for position, each in enumerate(arguments, 1):
        traits = _choices(each) or [each.metavar or each.name]
        yield f"{subject} <{position}>", traits + marks(required=each.required)
    for each in parameters:
        if each not in arguments and shared.isdisjoint(each.opts):
            yield from (
                (f"{subject} {flag}", _traits(each)) for flag in each.opts + each.secondary_opts
            )


def _traits(option: Any) -> list[str]:
    """`Setting.parse` checks the values, so the choices and the default are only in the help."""
    traits = ["switch" if option.is_flag else "value"]
    traits += marks(required=option.required, several=option.multiple)
    traits += [f"default={text}" for text in re.findall(r"\[default: (.*)]", option.help or "")]
    return traits + _choices(option)


def _choices(parameter: Any) -> list[str]:
    choices = (parameter.metavar or "").split("|")
    return list(map(repr, choices)) if len(choices) > 1 else []
