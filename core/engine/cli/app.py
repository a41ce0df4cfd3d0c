"""The tree of commands. Only the one that is asked for is imported, so that help is quick."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from engine.cli.terminal import dashed, flags_of, installed_plugins, printable

if TYPE_CHECKING:
    from engine.discovery import Plugins

# By its words: a command's function in this package, and its summary.
COMMANDS = {
    "serve": ("serve:serve", "Serve models over the OpenAI API."),
    "chat": ("chat:chat", "Talk to a model in the terminal."),
    "complete": ("complete:complete", "Continue a prompt."),
    "run-batch": ("run_batch:run_batch", "Answer an OpenAI batch file."),
    "pull": ("models:pull", "Download models."),
    "list": ("models:list_models", "List the models that have been downloaded."),
    "ps": ("models:ps", "List the models that a server has loaded."),
    "doctor": ("doctor:doctor", "Explain what would run on this machine, and why."),
    "backends": ("backends:backends", "List the attention backends and priorities."),
    "completion": ("completion:print_script", "Print the script that lets Tab complete commands."),
    "bench latency": ("bench:latency", "Time one batch after another, without HTTP."),
    "bench throughput": ("bench:throughput", "Time many requests given at once, without HTTP."),
    "bench serve": ("bench:serve", "Put a server under load: ours, or any at --base-url."),
    "bench sweep": ("bench:sweep", "Repeat `serve` over loads and engine settings."),
    "bench startup": ("bench:startup", "Time `engine serve` from launch to first token."),
    "cache list": ("cache:list_entries", "List the entries, and check each one."),
    "cache clear": ("cache:clear", "Remove every entry."),
    "plugin new": ("plugin_new:plugin_new", "Write a new plugin that already works."),
    "plugin check": ("plugin_check:plugin_check", "Check a platform against the reference."),
}
_GROUPS = {
    "bench": "Measure speed, as a share of this machine's limit.",
    "cache": "List or clear the code that --compile has stored.",
    "plugin": "Write and check hardware plugins.",
}

Command = Any  # Click's, which only some releases of typer keep to themselves.


def run(arguments: Sequence[str]) -> NoReturn:
    """Exit with 0 when done, 1 on a refusal or a failure, and 2 if the words cannot be parsed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's emoji in an ASCII locale.
    try:
        try:
            _dispatch(arguments)
        finally:
            print(end="", flush=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space, or write to another disk."
            print(f"Error: {printable(str(error))}. {remedy}", file=sys.stderr)
        elif not isinstance(error, BrokenPipeError):  # A reader may have had enough, as `head` has.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        sys.exit(1)
    except Exception as error:
        from engine.plugin import EngineError

        if not isinstance(error, EngineError):
            raise
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
    sys.exit(0)


def _dispatch(arguments: Sequence[str]) -> None:
    if arguments and arguments[0] == "__complete":
        from engine.cli.completion import print_candidates

        print_candidates(arguments[1:], find_command)
        return
    root = build_tree(arguments)
    if "--model" in (flags := flags_of(_descend(root, arguments))):
        from engine.cli import llama_flags, vllm_flags

        arguments = vllm_flags.translate(llama_flags.translate(arguments, flags), flags)
    root.main(arguments, prog_name="engine")


def build_tree(arguments: Sequence[str] | None = None, plugins: Plugins | None = None) -> Command:
    """The root command. Given `arguments`, any command but theirs is only a name and a summary."""
    unasked = {"help": False}  # To check a group's unset --help, typer would import pydantic.
    root = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,  # Plugins' help stays text, and importing rich is slow.
        context_settings={
            "help_option_names": ["-h", "--help"],
            "max_content_width": 100,
            "token_normalize_func": dashed,
            "default_map": unasked | dict.fromkeys(_GROUPS, unasked),
        },
    )
    root.callback()(_root)
    groups = {name: typer.Typer(help=help, no_args_is_help=True) for name, help in _GROUPS.items()}
    for name, group in groups.items():
        root.add_typer(group, name=name)
    get_plugins = cache(lambda: plugins or installed_plugins())
    for words, (target, summary) in COMMANDS.items():
        group_name, _, name = words.rpartition(" ")
        add = groups.get(group_name, root).command
        if arguments is None or _words(arguments)[: len(words.split())] == words.split():
            add(name, short_help=summary)(_load(target, get_plugins))
        else:
            add(name, help=summary)(lambda: None)
    return typer.main.get_command(root)


def find_command(arguments: Sequence[str], plugins: Plugins | None = None) -> Command:
    """The command or group that these arguments name."""
    return _descend(build_tree(arguments, plugins), arguments)


def _load(target: str, plugins: Callable[[], Plugins]) -> Callable[..., None]:
    from engine.cli.flags import with_settings

    module, _, function = target.partition(":")
    return with_settings(getattr(import_module(f"engine.cli.{module}"), function), plugins)


def _descend(command: Command, arguments: Sequence[str]) -> Command:
    for word in _words(arguments):
        if word not in getattr(command, "commands", ()):
            break
        command = command.commands[word]
    return command


def _words(arguments: Sequence[str]) -> list[str]:
    return [dashed(word) for word in arguments if not word.startswith("-")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("engine", version("engine"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", is_eager=True, callback=_print_version),
    ] = False,
) -> None:
    """Serve language models on any hardware."""
