"""Give a command flags made from dataclasses of settings, and `--config FILE`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NewType, get_type_hints

import typer

from engine.cli.model_list import ModelList, build_model_list, own_values
from engine.discovery import (
    Plugins,
    Setting,
    build_config,
    check_settings,
    engine_settings,
    platform_settings,
    settings_of,
)
from engine.plugin import Config, EngineError
from engine.server.settings import ModelSettings, ServerSettings

OptionalModel = NewType("OptionalModel", Config)
PlatformOptions = NewType("PlatformOptions", dict[str, Any])
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_WITH_MODEL = (Config, OptionalModel, ModelList)


def with_settings(
    command: Callable[..., None], plugins: Callable[[], Plugins]
) -> Callable[..., None]:
    """Fill a command's parameters according to their types. The others are left to typer.

    - `Config` brings the argument MODEL, the engine's flags, every platform's, and `--config`.
    - `OptionalModel` is a `Config` whose model may be "".
    - `ModelList` is the same for any number of models.
    - `PlatformOptions` brings the platforms' flags alone, and receives those that were given.
    - Any other dataclass brings a flag for each of its `setting` fields.
    - `Plugins` receives the loaded plugins.

    The result's `settings` are those of each such parameter, by its type.
    """
    hints = get_type_hints(command, include_extras=True)
    plain: list[inspect.Parameter] = []
    groups: dict[Any, list[Setting]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(kind := hints[name]) and kind not in _WITH_MODEL:
            groups[kind] = settings_of(hints[name])
        elif kind not in (*_WITH_MODEL, PlatformOptions, Plugins):
            plain.append(parameter.replace(annotation=kind, kind=parameter.KEYWORD_ONLY))
    # The command's own names win over a platform's options, so that no plugin can disable it.
    taken = {parameter.name for parameter in (*plain, _CONFIG_FILE)} | {"model_argument"}
    taken |= {setting.name for group in groups.values() for setting in group}
    parameters = list(plain)
    for kind in hints.values():
        if kind in (*_WITH_MODEL, PlatformOptions):
            available = (engine_settings if kind in _WITH_MODEL else platform_settings)(plugins())
            groups[kind] = [setting for setting in available if setting.name not in taken]
        if kind in _WITH_MODEL:
            parameters = [_model_argument(groups[kind][0], kind), *plain, _CONFIG_FILE]
    settings = [setting for group in groups.values() for setting in group]
    parameters += map(_option, settings)

    def run(**flags: Any) -> None:
        arguments = {parameter.name: flags.pop(parameter.name) for parameter in plain}
        if arguments.get("prompt", "") is None and (flags["model"] or flags["config_file"]):
            arguments["prompt"] = flags.pop("model_argument")  # The only argument was not MODEL.
        file, sections = _read_file(flags.pop("config_file", None), settings)
        names = _models(flags, file, sections)
        typed = {name: value for name, value in flags.items() if value is not None}
        given = file | ({} if ModelList in groups else _one_model(names, sections)) | typed
        for name, kind in hints.items():
            if kind is Plugins:
                arguments[name] = plugins()
            elif kind is ModelList:
                own = {each.name for each in (*groups[kind], *settings_of(ModelSettings))}
                file_own, typed_own = ({k: x[k] for k in x if k in own} for x in (file, typed))
                arguments[name] = build_model_list(plugins(), names, file_own, sections, typed_own)
            elif kind in groups:
                values = {s.name: given[s.name] for s in groups[kind] if s.name in given}
                arguments[name] = _build(kind, groups[kind], values, plugins)
        command(**arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.settings = groups  # type: ignore[attr-defined]
    return run


def _read_file(path: Path | None, settings: list[Setting]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its settings, and those of each model that it has a section for."""
    if path is None:
        return {}, {}
    from engine.cli.config_file import MODELS, read_config_file

    # A server's file also does for the other commands, which check its keys and skip them.
    file = read_config_file(path, [*settings_of(ServerSettings), *settings])
    return file, file.pop(MODELS, {})


def _models(flags: dict[str, Any], file: dict[str, Any], sections: dict[str, Any]) -> list[str]:
    """Take the models' names out of the flags and the file. Those that were typed win."""
    typed, flag = flags.pop("model_argument", None), flags.pop("model", None)
    names = [typed] if isinstance(typed, str) else list(typed or ())
    for name in names:
        if name.lower().endswith((".yaml", ".yml")) and Path(name).is_file():
            raise EngineError(f"{name} is not a model. For a file of settings, use --config.")
        if flag not in (None, name):
            raise EngineError(f"Two models were given: {name!r} and {flag!r}. Keep one.")
    in_file = [*filter(None, [file.pop("model", None)]), *sections]
    return list(dict.fromkeys(names or (in_file if flag is None else [flag])))


def _one_model(names: list[str], sections: dict[str, Any]) -> dict[str, object]:
    if len(names) > 1:
        raise EngineError(f"This command takes one model. Name one of these: {', '.join(names)}.")
    return dict(own_values(names[0], sections)) if names else {}


def _build(
    kind: Any, settings: list[Setting], given: Mapping[str, object], plugins: Callable[[], Plugins]
) -> object:
    if kind is OptionalModel and "model" not in given:
        return replace(build_config(plugins(), {**given, "model": "-"}), model="")
    if kind in _WITH_MODEL:
        return build_config(plugins(), given)
    values = check_settings(settings, given)
    return values if kind is PlatformOptions else kind(**values)


def _parameter(name: str, kind: Any, info: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )


def _model_argument(model: Setting, kind: Any) -> inspect.Parameter:
    argument = typer.Argument(metavar="MODEL", help=model.help)
    return _parameter("model_argument", list[str] if kind is ModelList else str, argument)


def _option(setting: Setting) -> inspect.Parameter:
    """Its value is None unless given, and is left as text for `Setting.parse`."""
    help = setting.help
    if show_default(setting) and setting.default is not False:
        help += f"  [default: {show_default(setting)}]"
    if setting.kind is bool and not setting.collection:
        both = f"{setting.flag}/--no-{setting.flag[2:]}"
        return _parameter(setting.name, bool, typer.Option(both, help=help, show_default=False))
    metavars = {int: "SIZE" if setting.is_size else "N", float: "X", Path: "PATH", dict: "JSON"}
    metavar = "|".join(map(str, setting.choices)) or metavars.get(setting.kind, "TEXT")
    hidden = setting.name == "model"  # It is the argument; `--model` is vLLM's other spelling.
    option = typer.Option(setting.flag, help=help, metavar=metavar, hidden=hidden)
    return _parameter(setting.name, list[str] if setting.collection else str, option)


def show_default(setting: Setting) -> str:
    """The default as a user would type it, or "" if there is none."""
    default = setting.default
    if default is MISSING or default is None:
        return ""
    if setting.collection:
        return ", ".join(map(str, default))
    return str(default).lower() if setting.kind is bool else str(default)


_CONFIG_FILE = _parameter(
    "config_file",
    Path,
    typer.Option("--config", metavar="FILE", help="A YAML file of these settings. Flags win."),
)
