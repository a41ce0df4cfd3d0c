"""The program of the loop's own process. `loop_process.py` is the other end.

It is sent a config and the selected platform, and replies with a `StartReport`. Then it is sent
"add", "finish" and "call", of which the last gets a `CallReply`. Whenever a loop
publishes, it sends a `LoopOutput`. Both ends know a sequence by a number.
"""

import gc
import logging
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from typing import Any, NamedTuple

from engine.discovery import Selection, load_plugins
from engine.executor import ResolvedModel, WorkerLostError
from engine.executor.checkpoints import find_checkpoints
from engine.executor.child_process import Channel, HungUpError
from engine.executor.worker_process import installed_platform
from engine.grammar.constraints import ConstraintCompiler
from engine.inputs.errors import RequestError
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.hub.finding import locate_checkpoint
from engine.models.lora.peft_files import find_adapters
from engine.plugin import EngineError
from engine.runtime.loop import Loop
from engine.runtime.mailbox import SequenceGroup
from engine.runtime.router import start_loops
from engine.runtime.stats import LoopStats
from engine.scheduler import Constraint, Sequence

GROWING = ("tokens", "logprobs", "prompt_logprobs")
"""The results of a sequence of which only the new items are sent."""
FINAL = ("cached_tokens", "admitted_at", "pooled", "error", "finish_reason")

SentGroup = tuple[dict[int, Sequence], bytes | None]
"""Sequences without their constraints, by number, and the pickle of a `ConstraintSpec`."""


class LoopOutput(NamedTuple):
    updates: list[list[Any]]
    """For each sequence that has changed: its number, `GROWING` and `FINAL`."""
    stats: LoopStats
    alone: list[int]
    """The suspects of a crash that have yet to run by themselves. The last is running."""


class CallReply(NamedTuple):
    value: Any = None
    error: EngineError | None = None


@dataclass(slots=True)
class _Progress:
    number: int
    sent: list[int]  # The lengths of `GROWING` that the parent has.


def serve(parent: Channel) -> None:
    config, platform, detection, reason, turns = parent.receive()
    logger = logging.getLogger("engine")
    logger.addHandler(_ToParent(parent))  # type: ignore[arg-type]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    plugins = load_plugins()
    selection = Selection(installed_platform(plugins, platform), detection, reason)
    checkpoints = find_checkpoints(config, locate_checkpoint)
    model = ResolvedModel(config, plugins, selection, checkpoints, find_adapters(config))
    _LoopServer(model, parent, turns).run()


class _ToParent(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.send(record)  # type: ignore[attr-defined]


class _LoopServer:
    def __init__(self, model: ResolvedModel, parent: Channel, turns: int | None) -> None:
        self._parent = parent
        self._seqs: dict[int, Sequence] = {}
        self._progress: dict[Sequence, _Progress] = {}
        self._sending = threading.Lock()  # So that the last stats to be sent are the newest.
        self._compiler = ThreadPoolExecutor(1, "grammar")
        with self._sending:
            self._loop, report = start_loops(model, self._send, turns)
            self._copies = [self._loop] if isinstance(self._loop, Loop) else self._loop.loops
        checkpoint = model.downloaded_checkpoint()
        tokenizer = None if model.config.skip_tokenizer_init else ModelTokenizer(checkpoint)
        self._constraints = ConstraintCompiler(checkpoint, tokenizer)
        gc.freeze()  # Or each full collection walks all of torch.
        self._send([])
        parent.send(CallReply(report))

    def run(self) -> None:
        with suppress(HungUpError):
            while True:
                self._handle(self._parent.receive())
        self._loop.stop()
        self._loop.join()

    def _handle(self, message: tuple[Any, ...]) -> None:
        match message:
            case "add", groups, alone:
                self._register(groups)
                if any(spec for _, spec in groups) and not alone:  # Nothing waits for a grammar.
                    self._compiler.submit(self._add, groups, alone)
                else:
                    self._add(groups, alone)
            case "finish", numbers, reason:
                seqs = [seq for number in numbers if (seq := self._seqs.get(number))]
                self._loop.finish(seqs, reason)
                self._compiler.submit(self._loop.finish, seqs, reason)  # It may be there still.
            case "call", method, *arguments:
                try:
                    self._parent.send(CallReply(self._loop.call(method, *arguments)))
                except EngineError as error:
                    self._parent.send(CallReply(error=EngineError(str(error))))

    def _register(self, groups: list[SentGroup]) -> None:
        for seqs, _ in groups:
            self._seqs |= seqs
            for number, seq in seqs.items():
                seq.group = sys.intern(str(seq.group))  # Groups are told apart by identity.
                sent = [len(getattr(seq, name)) for name in GROWING]
                self._progress[seq] = _Progress(number, sent)

    def _add(self, groups: list[SentGroup], alone: set[int]) -> None:
        ready = []
        for seqs, spec in groups:
            try:
                constraint = self._constraints.compile(pickle.loads(spec)) if spec else None
                for seq in seqs.values():
                    _replay(seq, constraint and constraint.copy())
                suspects = tuple(seqs[number] for number in alone & seqs.keys())
                ready.append(SequenceGroup(list(seqs.values()), None, suspects))
            except Exception as error:
                failure = error if isinstance(error, EngineError) else unsendable(error)
                for seq in seqs.values():
                    seq.error, seq.finish_reason = failure, "error"
                self._compiler.submit(self._send, list(seqs.values()))
        self._loop.add(ready)

    def _send(self, changed: list[Sequence]) -> None:
        with self._sending:
            if self._loop.stopped:  # The parent starts another process, which takes them over.
                return self._parent.send(WorkerLostError(self._loop.stopped))
            updates = [self._update(seq) for seq in changed]
            alone = [each for loop in self._copies for each in loop.scheduler.alone]
            numbers = [known.number for seq in alone if (known := self._progress.get(seq))]
            self._parent.send(LoopOutput(updates, self._loop.stats(), numbers))

    def _update(self, seq: Sequence) -> list[Any]:
        progress = self._progress[seq]
        update: list[Any] = [progress.number]
        for index, name in enumerate(GROWING):
            update.append(items := getattr(seq, name)[progress.sent[index] :])
            progress.sent[index] += len(items)
        if seq.finish_reason is not None:
            del self._progress[seq], self._seqs[progress.number]
        return update + [getattr(seq, name) for name in FINAL]


def _replay(seq: Sequence, constraint: Constraint | None) -> None:
    """Bring its penalties and constraint up to the tokens that a lost process gave it."""
    seq.constraint, generated = constraint, seq.output_ids
    del seq.tokens[seq.prompt_len :]
    for token in generated:
        seq.append(token)
        while constraint and not constraint.ready():
            time.sleep(0.001)
    seq.rewind()


def unsendable(error: Exception) -> RequestError:
    return RequestError(
        f"`structured_outputs` cannot be passed to the loop's process ({error}). Build it from "
        "plain dicts, lists and strings.",
        "structured_outputs",
    )
