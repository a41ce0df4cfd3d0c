"""The models of a command that takes any number of them, each with its own settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from engine.discovery import Plugins, build_config, check_settings, settings_of
from engine.discovery.speculative import SpeculativeConfig
from engine.plugin import Config, EngineError
from engine.server.settings import ModelSettings

Values = Mapping[str, object]

_OF_ONE_MODEL = ("revision", "served_model_name", "lora_modules", "chat_template", "mmproj")


@dataclass(frozen=True)
class ModelList:
    named: list[tuple[Config, ModelSettings]]
    shared: tuple[Config, ModelSettings]
    """What was set for all of them. Its model is ""."""


def build_model_list(
    plugins: Plugins,
    names: Sequence[str],
    file: Values,
    sections: Mapping[str, Values],
    flags: Values,
) -> ModelList:
    """Flags win over a model's section of the file, and that over the rest of the file."""
    config, settings = _build(plugins, {**file, **flags, "model": "-"})
    if len(names) != 1:
        given = [name for name in _OF_ONE_MODEL if flags.get(name, file.get(name))]
        if (speculation := SpeculativeConfig.requested(config)) and speculation.draft_model:
            given.append("speculative_config")
        if given:
            raise EngineError(
                f"--{given[0].replace('_', '-')} suits only one model. With several, set it for "
                "that model, under `models` in a --config file."
            )
    named = [_build(plugins, {**file, **own_values(x, sections), **flags}) for x in names]
    return ModelList(named, (replace(config, model=""), settings))


def own_values(name: str, sections: Mapping[str, Values]) -> Values:
    """A section is called by the name that requests give, which may also be the model's."""
    values = {"model": name, **sections.get(name, {})}
    return values if values["model"] == name else {"served_model_name": (name,), **values}


def _build(plugins: Plugins, values: Values) -> tuple[Config, ModelSettings]:
    names = {field.name for field in fields(ModelSettings)}
    ours = check_settings(settings_of(ModelSettings), {k: values[k] for k in names & set(values)})
    engines = {name: value for name, value in values.items() if name not in names}
    return build_config(plugins, engines), ModelSettings(**ours)
