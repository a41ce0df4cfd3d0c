"""`engine completion`, and the `engine __complete` that its scripts call on each Tab.

Users may save a script, so that call cannot change. It takes the words after `engine`, the last
being the unfinished one, and prints a line for each candidate: the word, a tab and its help. With
no candidate, the shell offers files. Typer's own scripts miss `--flag=value` in bash, and import
rich and pydantic on each Tab.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer

from engine.cli.terminal import dashed, flags_of, installed_plugins, printable
from engine.plugin import EngineError

_SCRIPTS = {
    "bash": r"""
_engine() {
    local word _
    COMPREPLY=()
    while IFS=$'\t' read -r word _; do
        printf -v word %q "$word"
        COMPREPLY+=("$word")
    done < <("${1/#\~/$HOME}" __complete "${COMP_WORDS[@]:1:COMP_CWORD-1}" "$2" 2>/dev/null)
}
complete -o default -F _engine engine
""",
    "zsh": r"""
#compdef engine
_engine() {
    local -a found
    local program=${${(Q)words[1]}/#\~/$HOME}
    found=(${(f)"$($program __complete "${(@)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
    if (( $#found )); then
        found=("${(@)${(@)${(@)found//:/\\:}%$'\t'}/$'\t'/:}")
        _describe engine found
    else
        compset -P '--*='
        _files
    fi
}
if [[ $funcstack[1] == _engine ]]; then _engine; else compdef _engine engine; fi
""",
    "fish": r"""
function __engine_candidates
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l last (commandline --current-token --cut-at-cursor)
    set -l program (string replace --regex '^~/' "$HOME/" -- $words[1])
    set -l found ($program __complete $words[2..] "$last" 2>/dev/null)
    if set -q found[1]
        printf '%s\n' $found
    else
        __fish_complete_path "$last"
    end
end
complete --command engine --no-files --arguments '(__engine_candidates)'
""",
}


def print_script(
    shell: Annotated[str, typer.Argument(metavar="|".join(_SCRIPTS), help="Your shell.")],
) -> None:
    """Print the script that lets Tab complete commands, flags and their values.

    \b
    In ~/.bashrc:                   eval "$(engine completion bash)"
    In ~/.zshrc, after compinit:    eval "$(engine completion zsh)"
    In ~/.config/fish/config.fish:  engine completion fish | source
    """
    if (name := shell.strip().lower().rpartition("/")[2]) not in _SCRIPTS:  # Also `$SHELL`.
        raise EngineError(f"There is no script for {shell!r}, only for {', '.join(_SCRIPTS)}.")
    print(_SCRIPTS[name].strip())


def print_candidates(words: Sequence[str], find_command: Callable[[list[str]], Any]) -> None:
    *before, last = words or [""]
    before = [word for word in before if word != "="]  # Bash makes three words of `--flag=value`.
    kept = ""
    if last.startswith("--") and "=" in last:  # The others make one.
        flag, _, last = last.partition("=")
        before, kept = [*before, flag], f"{flag}="
    for word, help in _candidates(find_command(before), before, last).items():
        if word.isprintable() and dashed(word.lower()).startswith(dashed(last.lower())):
            summary = " ".join(help.split()).partition(". ")[0].removesuffix(".")
            print(printable(f"{kept}{word}\t{summary}"))


def _candidates(command: Any, before: list[str], last: str) -> dict[str, str]:
    """What may follow these words, with its help."""
    flags = flags_of(command)
    if before and (option := flags.get(dashed(before[-1]))) and not option.is_flag:
        return dict.fromkeys(_values(option), "")
    if last.startswith("-"):
        shown = {flag: option.help for flag, option in flags.items() if not option.hidden}
        return shown | {"--help": "Show the help."}
    if commands := getattr(command, "commands", None):
        return {name: each.help for name, each in commands.items()}
    arguments = [each for each in command.params if each not in flags.values()]
    values = [value for each in arguments for value in _values(each)]
    return {} if set(values) & set(before) else dict.fromkeys(values, "")


def _values(parameter: Any) -> Iterable[str]:
    if parameter.name == "platform":
        return installed_plugins().platforms
    if parameter.name == "attention_backend":
        return installed_plugins().attention_backends
    choices = (parameter.metavar or "").split("|")
    return choices if len(choices) > 1 else ()
