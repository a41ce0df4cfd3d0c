import os
import pty
import select
import shutil
import subprocess
import sysconfig
import time

import pytest

from engine.cli import main


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("c", "chat complete completion cache"),
        ("--v", "--version"),
        ("bench s", "serve sweep startup"),
        ("run_batch --inp", "--input-file"),
        ("serve m --no-enable-p", "--no-enable-prefix-caching"),
        ("serve --mod", "--model-impl"),
        ("serve --tuned-", "--tuned-lanes --tuned-mode --tuned-pool-bytes --tuned-fused"),
        ("serve --tuned-mode t", "Turbo"),
        ("bench latency --dtype=f", "--dtype=float32 --dtype=float16"),
        ("chat --dtype = b", "bfloat16"),
        ("doctor --platform t", "tuned"),
        ("doctor --attention-backend ref", "reference"),
        ("plugin check --quick t", "tuned"),
        ("plugin check tuned ", ""),
        ("completion ", "bash zsh fish"),
        ("serve --config ", ""),
        ("nonsense x", ""),
    ],
)
def test_candidates(install, capfd, typed, offered):
    install("tuned", "no_import")
    with pytest.raises(SystemExit, match="0"):
        main(["__complete", *typed.split(" ")])
    assert [line.split("\t")[0] for line in capfd.readouterr().out.splitlines()] == offered.split()


# Each starts with no user's files, and then runs the line that `engine completion --help` gives.
SHELLS = {
    "bash": ("--norc --noprofile -i", 'eval "$(engine completion bash)"'),
    "zsh": ("-f -i", 'autoload compinit; compinit -uD; eval "$(engine completion zsh)"'),
    "fish": ("--no-config --private -i", "engine completion fish | source"),
}
LINES = {
    "engine plu\tch\tcp\t": "plugin check cpu",
    "engine serve --cpu-bi\tauto --dtype=bf\t": "serve --cpu-bind auto --dtype=bfloat16",
    "~/engine doctor --conf\tmy\t": "doctor --config my file.yaml",
    "engine odd a\t": "odd a:b $(c);d",
}


@pytest.mark.parametrize(
    "shell", ["bash", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zsh", "fish"))]
)
def test_tab_completes_in_the_real_shell(shell, tmp_path):
    if not (shutil.which(shell) and shutil.which("setsid")):
        pytest.skip(f"needs {shell} and setsid")
    # This `engine` passes completion on to the real one, and only notes any other command.
    real = os.path.join(sysconfig.get_path("scripts"), "engine")
    (tmp_path / "engine").write_text(
        '#!/bin/sh\n[ "$1 $2" = "__complete odd" ] && exec printf "%s\\t\\n" \'a:b $(c);d\'\n'
        f'case $1 in *complet*) exec "{real}" "$@";; esac\necho "$@" >> ran\n'
    )
    (tmp_path / "engine").chmod(0o755)
    (tmp_path / "my file.yaml").touch()
    (tmp_path / "ran").touch()
    flags, setup = SHELLS[shell]
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", shell, *flags.split()],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TERM": "dumb"},
    ) as process:
        os.write(ours, "\n".join([setup, *LINES, "exit\n"]).encode())
        seen, deadline = b"", time.monotonic() + 120
        while process.poll() is None and time.monotonic() < deadline:
            if select.select([ours], [], [], 0.1)[0]:
                seen += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    os.close(theirs)
    assert (tmp_path / "ran").read_text().splitlines() == list(LINES.values()), seen.decode()
