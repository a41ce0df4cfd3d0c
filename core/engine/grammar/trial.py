"""Compiling grammars in a process of their own, which dies if that is too hard.

llguidance recurses along chains of references until the stack overflows, and its own limits miss
some slow cases. Neither can be stopped from inside the process that is serving.
"""

import json
import resource
import subprocess
import sys
import threading

_CPU_SECONDS = 2
_STACK_BYTES = 2**20  # Less than any thread of the server has.
_TOO_HARD = (
    f"it takes more than {_CPU_SECONDS} s to compile, or its chains of references are too long"
)


def errors_of(grammars: list[str]) -> list[str]:
    """For each, what is wrong with it, or "". Those after one that is too hard share its fate."""
    if not grammars:
        return []
    command, given = [sys.executable, "-P", __file__], json.dumps(grammars).encode()
    trial = subprocess.run(command, input=given, capture_output=True)
    if trial.returncode >= 0:
        trial.check_returncode()
    errors = [json.loads(line) for line in trial.stdout.split(b"\n")[:-1]]
    return errors + [_TOO_HARD] * (len(grammars) - len(errors))


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    from llguidance import LLMatcher

    def compile_each() -> None:
        for grammar in json.load(sys.stdin.buffer):
            print(json.dumps(LLMatcher.validate_grammar(grammar)[:2000]), flush=True)

    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=compile_each).start()


if __name__ == "__main__":
    _main()
