"""Looking at worker processes from outside, as an operator would."""

import psutil

from engine import LLM, SamplingParams
from engine.executor.remote import RemoteExecutor
from tests.support.models import ONE_TOKEN_A_STEP

PROMPTS = [[3, 4, 5] * 30, [7, 8], [9] * 40, list(range(20, 170))]
POISON = [11, 299, 12]
CRASHING_PLUGIN = f"""
import ctypes, resource
from engine.plugin import hookimpl

@hookimpl(wrapper=True)
def engine_create_worker():
    worker = yield
    submit = worker.submit
    def crash(plan):
        if str({POISON})[1:-1] in str(plan.token_ids.tolist()):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        return submit(plan)
    worker.submit = crash
    return worker
"""


def write_crashing_plugin(folder):
    """With the folder on its path, a process dies when its worker is given `POISON`."""
    (folder / "crashing.py").write_text(CRASHING_PLUGIN)
    (info := folder / "crashing-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: crashing\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[engine.plugins.v1]\ncrashing = crashing\n")


def tiny(model, kind=LLM, **settings):
    return kind(
        model, **{"skip_tokenizer_init": True, "dtype": "float32"} | ONE_TOKEN_A_STEP | settings
    )


def greedy(llm, prompts=PROMPTS, tokens=24):
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    return [output.outputs[0].token_ids for output in llm.generate(prompts, params)]


def workers(parent=None, module="engine.executor.worker_process"):
    """The running worker processes of this process, or of another, oldest first."""
    found = []
    for child in psutil.Process(parent).children():
        try:
            if module in child.cmdline():
                found.append(child)
        except psutil.Error:
            pass
    return sorted(found, key=lambda child: child.pid)


def around_plans(monkeypatch, before=lambda plan: None, after=lambda plan: None):
    """Act whenever a whole plan is sent to worker processes."""
    send = RemoteExecutor._send

    def watched(executor, message):
        if not (isinstance(message, tuple) and message[0] == "submit"):
            return send(executor, message)
        before(message[1])
        send(executor, message)
        after(message[1])

    monkeypatch.setattr(RemoteExecutor, "_send", watched)


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
