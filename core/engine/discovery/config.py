"""From what the user gave to a checked `Config`."""

from collections.abc import Mapping
from dataclasses import fields, replace

from engine.discovery.plugins import Plugins
from engine.discovery.settings import (
    Setting,
    check_settings,
    is_needless,
    options_of,
    settings_of,
    suggestion,
)
from engine.plugin import Config, EngineError, Platform


def engine_settings(plugins: Plugins) -> list[Setting]:
    """`Config`'s settings, then every platform's options."""
    return settings_of(Config) + platform_settings(plugins)


def platform_settings(plugins: Plugins) -> list[Setting]:
    return [option for platform in plugins.platforms.values() for option in options_of(platform)]


def build_config(plugins: Plugins, settings: Mapping[str, object]) -> Config:
    """Check names, types and bounds. A platform's option `x` is given as `NAME_x`.

    Which platform will be selected is not known yet, so `platform_options` holds the options by
    platform, as plain dicts, until `resolve_options`.
    """
    known = {setting.name: setting for setting in engine_settings(plugins)}
    kept = {k: value for k, value in settings.items() if k in known or not is_needless(k, value)}
    values = check_settings(known.values(), kept)
    if "model" not in values:
        raise EngineError("No model was given. Name a Hugging Face model, or a folder with one.")
    for name in ("platform", "attention_backend"):
        if values.get(name):
            values[name] = values[name].lower().replace("-", "_")
    if (backend := values.get("attention_backend")) and backend not in plugins.attention_backends:
        raise EngineError(
            f"There is no attention backend {backend!r}. "
            + (suggestion(backend, plugins.attention_backends) or "See `engine backends`.")
        )
    by_platform = {}
    for name, platform in plugins.platforms.items():
        given = [option.name for option in options_of(platform) if option.name in values]
        if given:
            by_platform[name] = {key.removeprefix(f"{name}_"): values.pop(key) for key in given}
    families = tuple(family for plugin in plugins.installed for family in plugin.models)
    return Config(**values, platform_options=by_platform or None, model_families=families)


def given_settings(config: Config) -> dict[str, object]:
    """The settings that `build_config` would turn into this config."""
    values = {
        field.name: getattr(config, field.name)
        for field in fields(config)
        if getattr(config, field.name) != field.default
    }
    values.pop("model_families", None)
    for platform, options in values.pop("platform_options", {}).items():
        values |= {f"{platform}_{name}": value for name, value in options.items()}
    return values


def resolve_options(platform: Platform, config: Config) -> Config:
    """Make `platform_options` the selected platform's own dataclass, or None if it has none."""
    if platform.options and isinstance(config.platform_options, platform.options):
        return config
    by_platform = config.platform_options or {}
    for name, given in by_platform.items():
        if name != platform.name:
            flag = f"--{name}-{next(iter(given))}".replace("_", "-")
            raise EngineError(
                f"{flag} is an option of the platform {name}, but {platform.name} was selected. "
                f"Leave it out, or pass --platform {name}."
            )
    if platform.options is None:
        return replace(config, platform_options=None)
    try:
        options = platform.options(**by_platform.get(platform.name, {}))
    except ValueError as error:
        raise EngineError(f"The platform {platform.name} refuses its options: {error}") from error
    return replace(config, platform_options=options)
