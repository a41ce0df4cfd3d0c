"""Ctrl-C, as a terminal sends it: to the command and to every child in its process group."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent

import psutil
import pytest


class Command:
    """It runs in a folder that is also its TMPDIR and its caches, so that what it leaves shows."""

    def __init__(self, base, arguments, **environment):
        self.folder, self._log = base / "work", base / "log"
        self.folder.mkdir()
        environment |= dict.fromkeys(("TMPDIR", "ENGINE_CACHE_DIR", "HF_HOME"), str(self.folder))
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                # A shell's background job ignores SIGINT, and so would its children.
                ["env", "--default-signal=INT", sys.executable, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def files(self):
        """But for the locks and notes that libraries keep on purpose."""
        found = {str(path.relative_to(self.folder)) for path in self.folder.rglob("*")}
        kept = (".lock", "torchinductor_", "CACHEDIR.TAG")
        found = {name for name in found if not any(part in name for part in kept)}
        return {name for name in found if name[:3] == "tmp" or (self.folder / name).is_file()}

    def has_child(self, word):
        return any(word in " ".join(c.cmdline()) for c in self.process.children(recursive=True))

    def has_mapped(self, library):
        return library in Path(f"/proc/{self.process.pid}/maps").read_text()

    def interrupt(self, moment, number=signal.SIGINT):
        """Returns the exit status, once nothing of the command runs any more."""
        with self.process:
            try:
                until(lambda: self.process.poll() is not None or moment(self))
                assert self.process.poll() is None, self.log
                children = self.process.children(recursive=True)
                (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
                status = self.process.wait(60)
            finally:
                with suppress(psutil.NoSuchProcess):
                    self.process.kill()
        until(lambda: not any(map(runs, children)), 10)
        assert not any(w in self.log for w in ("Traceback", "Error", "Exception")), self.log
        return status


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            if condition():
                return
        time.sleep(0.02)
    pytest.fail("It never happened.")


def runs(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def case(name, words, moment, *, quick=False):
    return pytest.param(words, moment, id=name, marks=[] if quick else pytest.mark.slow)


LONG = "--ignore-eos --max-tokens 1000 --enforce-eager"
BENCH = "MODEL --input-len 8 --output-len 900 --output-json out.json"
MOMENTS = [
    case("importing torch", "serve MODEL --port 0", lambda c: c.has_mapped("libtorch"), quick=True),
    case("generating", f"complete MODEL Hi {LONG}", lambda c: "platform: " in c.log
         and c.log[-1] != "\n"),
    case("workers start", "chat MODEL -tp 2", lambda c: c.has_child("worker_process")),
    case("workers run", "chat MODEL -tp 2", lambda c: "platform: " in c.log),
    case("compiling", "complete MODEL Hi --compile", lambda c: c.has_child("cc1plus")),
    case("doctor", "doctor MODEL", lambda c: c.has_mapped("engine_cpu/")),
    case("plugin check", "plugin check cpu --only model", Command.files),
    case("ranks", "plugin check cpu --only collectives", lambda c: c.has_child("s.collectives")),
    case("latency", f"bench latency {BENCH} --num-iters 9999", lambda c: c.has_mapped("uvloop/")
         and c.has_mapped("engine_cpu/")),
    case("the limit", f"bench sweep {BENCH}", lambda c: c.has_child("bench.child"), quick=True),
    case("startup", "bench startup MODEL", lambda c: c.has_child("engine serve")),
]  # fmt: skip


@pytest.mark.parametrize(("words", "moment"), MOMENTS)
def test_ctrl_c_leaves_no_traceback_child_or_file(words, moment, tiny_chat_llama, tmp_path):
    arguments = [tiny_chat_llama if word == "MODEL" else word for word in words.split()]
    command = Command(tmp_path, ["-m", "engine", *arguments])
    assert command.interrupt(moment) == -signal.SIGINT
    assert command.files() == set()


@pytest.mark.slow
def test_a_terminated_batch_keeps_whole_results(tiny_chat_llama, tmp_path):
    number = signal.SIGTERM
    body = {"prompt": "Hi", "max_tokens": 100, "ignore_eos": True}
    lines = ({"custom_id": n, "url": "/v1/completions", "body": body} for n in range(5000))
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    words = ["-m", "engine", "run-batch", tiny_chat_llama, "-i", "../in", "-o", "out"]
    command = Command(tmp_path, [*words, "--max-num-seqs=4"])
    assert command.interrupt(lambda c: (c.folder / "out").stat().st_size, number) == -number
    results = list(map(json.loads, (command.folder / "out").read_text().splitlines()))
    assert 0 < len(results) < 5000
    assert {result["response"]["status_code"] for result in results} == {200}


@pytest.mark.slow
def test_an_interrupted_sweep_keeps_its_finished_runs(tiny_chat_llama, tmp_path):
    flags = "--request-rate 1000,0.001 --num-prompts 2 --output-len 2 --output-json out.json"
    command = Command(tmp_path, ["-m", "engine", "bench", "sweep", tiny_chat_llama, *flags.split()])
    assert command.interrupt(lambda c: "Run 1 of 2" in c.log) == -signal.SIGINT
    assert command.files() == {"out.json"}
    assert len(json.loads((command.folder / "out.json").read_text())["runs"]) == 1


@pytest.mark.slow
def test_a_server_that_is_ready_drains_and_succeeds(tiny_chat_llama, tmp_path):
    command = Command(tmp_path, ["-m", "engine", "serve", tiny_chat_llama, "--port=0"])
    assert command.interrupt(lambda c: "Ready." in c.log) == 0


@pytest.fixture
def stalling_hub(tiny_chat_llama):
    """The URL of a hub whose weights never finish, and the event of their having begun."""
    begun, over, commit = threading.Event(), threading.Event(), "a" * 40
    small = {n: (tiny_chat_llama / n).read_bytes() for n in ("config.json", "tokenizer.json")}
    sizes = {name: len(body) for name, body in small.items()} | {"model.safetensors": 2**30}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            body = small.get(name, b"x" * 2**16)
            if "/tree/" in self.path:
                files = [
                    {"type": "file", "path": n, "size": s, "oid": "b" * 40}
                    for n, s in sizes.items()
                ]
                body = json.dumps(files).encode()
            elif "/api/" in self.path:
                files = [{"rfilename": name} for name in sizes]
                body = json.dumps({"id": "a/b", "sha": commit, "siblings": files}).encode()
            self.send_response(200)
            self.send_header("Content-Length", sizes.get(name, len(body)))
            self.send_header("ETag", sha1(name.encode()).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())
            if self.path.endswith(".safetensors"):
                begun.set()
                over.wait()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}", begun
        over.set()
        server.shutdown()


@pytest.mark.slow
def test_an_interrupted_download_leaves_no_part_of_the_weights(stalling_hub, tmp_path):
    url, begun = stalling_hub
    hub = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path / "work")}
    command = Command(tmp_path, ["-m", "engine", "complete", "a/b", "Hi"], **hub)
    assert command.interrupt(lambda _: begun.is_set()) == -signal.SIGINT
    assert any("config.json" in name for name in command.files())
    assert not any("safetensors" in name for name in command.files())


SCRIPTS = {
    "an import finishes first": """
        Path("../slow.py").write_text("import __main__ as m; m.ready(); m.time.sleep(0.5)")
        sys.path.append("..")
        try:
            import slow
            time.sleep(600)
        finally:
            print("slow" in sys.modules and "whole")
    """,
    "a file is written to its end": """
        with signals.uninterrupted():
            ready(), time.sleep(1), print("whole")
        time.sleep(600)
    """,
    "an event loop's callback finishes first, even after a second Ctrl-C": """
        import asyncio
        signals._LOOP_SECONDS = 600
        async def main():
            ready(), time.sleep(1), os.kill(os.getpid(), 2), time.sleep(0.1), print("whole")
            await asyncio.sleep(600)
        asyncio.run(main())
    """,
    "a blocked event loop is interrupted all the same": """
        import asyncio
        signals._LOOP_SECONDS = 0.1
        async def main():
            try:
                ready(), time.sleep(600)
            finally:
                print("whole")
        asyncio.run(main())
    """,
    "an interrupt that a finaliser drops comes again": """
        class Slow:
            def __del__(self): ready(), time.sleep(600)
        try:
            Slow()
            time.sleep(600)
        finally:
            print("whole")
    """,
    "a second Ctrl-C spares the cleaning up": """
        try:
            ready(), time.sleep(600)
        finally:
            os.kill(os.getpid(), 2), time.sleep(0.1), print("whole")
    """,
    "the time for cleaning up outlasts a block with handlers of its own": """
        signals._CLEAN_UP_SECONDS = 0.2
        with suppress(KeyboardInterrupt), signals.own_handlers():
            ready(), time.sleep(600)
        print("whole"), time.sleep(600)
    """,
    "a command that will not stop is ended, with its child": """
        signals._CLEAN_UP_SECONDS = 0.2
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        with suppress(KeyboardInterrupt):
            ready(), time.sleep(600)
        print("whole"), time.sleep(600)
    """,
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_hard_moments(name, tmp_path):
    opening = """
        import os, subprocess, sys, time
        from contextlib import suppress
        from pathlib import Path
        from engine.cli import signals
        signals.end_cleanly_on_signals()
        def ready(): print("ready", flush=True)
    """
    command = Command(tmp_path, ["-c", dedent(opening) + dedent(SCRIPTS[name])])
    assert command.interrupt(lambda c: "ready" in c.log) == -signal.SIGINT
    assert command.log.split() == ["ready", "whole"]


def test_a_child_that_the_command_did_not_start_is_spared():
    code = (
        "import engine.cli.signals as s, os; s.end_cleanly_on_signals(); os.kill(os.getpid(), 15)"
    )
    script = 'exec "$0" -c "$1" > >(cat; echo spared)'
    result = subprocess.run(["bash", "-c", script, sys.executable, code], capture_output=True)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, b"spared\n")
