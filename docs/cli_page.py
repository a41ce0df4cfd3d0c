"""The command reference and the tables of vLLM's flags, from what the command line really takes."""

import inspect
from collections.abc import Iterator

from engine.cli import llama_flags
from engine.cli.app import COMMANDS, Command, find_command
from engine.cli.flags import OptionalModel, PlatformOptions, show_default
from engine.cli.model_list import ModelList
from engine.discovery import Plugins, Setting, options_of, settings_of, vllm
from engine.plugin import Config

Rows = list[list[str]]

_HEADING = ["Flag", "Takes", "Default", "Meaning"]
_ENGINES = "[the engine's flags](#the-engines-flags)"
_PLATFORMS = "[the platforms' flags](#the-platforms-flags)"
_SHARED: dict[object, list[str]] = {Config: [_ENGINES, _PLATFORMS], PlatformOptions: [_PLATFORMS]}
_SHARED[OptionalModel] = _SHARED[ModelList] = _SHARED[Config]


def cli_page(plugins: Plugins) -> Iterator[str | Rows]:
    yield "## Commands"
    links = [
        [f"[`engine {w}`](#engine-{w.replace(' ', '-')})", s] for w, (_, s) in COMMANDS.items()
    ]
    yield [["Command", "Does"], *links]
    yield "## The engine's flags"
    yield "Every command that takes a `MODEL` has these, and `--config FILE`."
    yield [_HEADING, *map(_setting_row, settings_of(Config))]
    yield "## The platforms' flags"
    platforms = (platform for _, platform in sorted(plugins.platforms.items()))
    yield [_HEADING, *(_setting_row(option) for each in platforms for option in options_of(each))]
    shown: Rows = []
    for words in COMMANDS:
        yield from _section(words, find_command(words.split(), plugins), shown)


def _section(words: str, command: Command, shown: Rows) -> Iterator[str | Rows]:
    """A flag that is already in `shown` is only named. The others are added to it."""
    groups: dict[object, list[Setting]] = command.callback.settings
    settings = {setting.name for group in groups.values() for setting in group}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p not in arguments and p.name not in settings]
    rows = [_option_row(option) for option in options if "--config" not in option.opts]
    rows += [
        _setting_row(s) for kind, group in groups.items() if kind not in _SHARED for s in group
    ]
    repeated = [row for row in rows if row in shown and row[0] != "`--json`"]
    shown += (rows := [row for row in rows if row not in repeated])

    names = [argument.metavar or argument.name.upper() for argument in arguments]
    if OptionalModel in groups:
        names[0] = f"[{names[0]}]"
    elif ModelList in groups:
        names[0] = f"[{names[0]} ...]"
    yield f"## `engine {words}`"
    yield f"```text\n{' '.join(['engine', words, *names])}\n```"
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        verbatim = paragraph.startswith("\b")  # Click's mark for text that is not to be refilled.
        yield f"```text{paragraph[1:]}\n```" if verbatim else paragraph
    described = (a for a in arguments if a.help and a.metavar != "MODEL")
    rows = [[f"`{a.metavar}`", "text", "", a.help] for a in described] + rows
    if rows:
        yield [_HEADING, *rows]
    if shared := [link for kind in groups for link in _SHARED.get(kind, ())]:
        yield f"It also takes {' and '.join(shared)}."
    if repeated:
        yield f"These mean the same as above: {', '.join(row[0] for row in repeated)}."


def _setting_row(setting: Setting) -> list[str]:
    repeats = setting.collection and "repeated" not in setting.help
    takes = setting.accepts + ("; may be repeated" if repeats else "")
    return [f"`{setting.flag}`", takes, show_default(setting), setting.help]


def _option_row(option: Command) -> list[str]:
    takes = "" if option.is_flag else option.metavar.lower()
    spellings = ", ".join(f"`{flag}`" for flag in option.opts)
    return [spellings, takes, "required" if option.required else "", option.help]


def vllm_page() -> Iterator[str | Rows]:
    yield "### Other spellings that work"
    yield [["vLLM's", "Ours"], *([f"`{a}`", f"`{b}`"] for a, b in vllm.SPELLINGS.items())]
    yield "### Accepted with a note, and without effect"
    yield [["vLLM's", "Why"], *([_flag(name), why] for name, why in vllm.NEEDLESS.items())]
    yield "### Refused, with advice"
    flags: dict[str, list[str]] = {}
    for name, advice in vllm.INSTEAD.items():
        if _flag(name).strip("`") not in vllm.SPELLINGS:  # As a flag, that one works.
            flags.setdefault(advice, []).append(_flag(name))
    yield [["vLLM's", "What to do"], *([", ".join(each), what] for what, each in flags.items())]
    yield "### llama-server's flags"
    yield [["llama-server's", "Here"], *_llama_server_rows()]


def _llama_server_rows() -> Iterator[list[str]]:
    override = "`{}` in `--override-generation-config`".format
    meanings = {
        llama_flags.REPOSITORY: "MODEL, as `REPO:QUANT`. With no quantisation named, "
        f"`{llama_flags.USUAL_QUANTIZATION}`",
        llama_flags.FILE: "That file of the repository",
        **{key: f"`{ours}`" for key, ours in llama_flags.SPELLINGS.items()},
        **{key: override(name) for key, name in llama_flags.SAMPLING.items()},
        **{key: f"No effect. {why}" for key, why in llama_flags.NEEDLESS.items()},
        **{key: f"Refused. {advice}" for key, advice in llama_flags.INSTEAD.items()},
    }
    for key, meaning in meanings.items():
        yield [", ".join(f"`{flag}`" for flag in key.removesuffix(" N").split()), meaning]


def _flag(setting: str) -> str:
    name, _, value = setting.partition("=")
    return f"`{' '.join(filter(None, ['--' + name.replace('_', '-'), value]))}`"
