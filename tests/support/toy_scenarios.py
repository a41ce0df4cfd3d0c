"""The real GPU device, graph wrapper, runner and scheduler on the toy device.

These functions run in a child process, and return what they saw.
"""

import gc
import os
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from engine.discovery.speculative import SpeculativeConfig
from engine.models.hub.finding import find_checkpoint
from engine.plugin import (
    Attention,
    AttentionBackend,
    Bucket,
    Config,
    DeviceInfo,
    EngineError,
    Group,
    Placement,
    Platform,
    Step,
    StepPlan,
)
from engine.scheduler import Scheduler, Sequence
from engine.worker.worker import ModelWorker
from engine_attention import engine_attention_backends
from engine_attention.hardware import identify
from engine_triton import TRITON_ATTENTION, Abilities, GpuPlatform, Runtime
from engine_triton.device import GpuDevice
from tests.support.toy_device import Graph, install_triton

MIB = 2**20


def open_toy(config=None, *, total=1024 * MIB, used_by_others=0, unified=False):
    gc.collect()
    torch.toy.total, torch.toy.used_by_others = total, used_by_others
    info = DeviceInfo("Toy", details={"architecture": "toy", "unified_memory": unified})
    triton = bool(config and config.attention_backend in ("triton", "triton_mla"))
    if triton:
        install_triton()
    lists = TRITON_ATTENTION if triton else {"standard": ("dense", "reference")}
    can = Abilities(("float32",), None, triton, lists)
    return GpuDevice(Runtime("toy", "toy", "toyccl", Graph), info, can, config or Config(""))


class _NewVendor(GpuPlatform):
    """No more than the reference asks for."""

    name = "toy"

    def detect(self):
        return self.verdict([DeviceInfo("Toy")], [])

    def abilities(self, device):
        return Abilities(("float32",), None, True, TRITON_ATTENTION)

    def pin(self, devices):
        return {}

    def runtime(self):
        return Runtime("toy", "toy", "toyccl", Graph)


def open_new_vendor():
    """What its device calls itself, and the vendor that the shared kernels take it for."""
    platform = _NewVendor()
    found = platform.detect()
    config = platform.configure(Config(""), found)
    with closing(platform.open(platform.placement(found, config, 1)[0], config)) as device:
        return device.describe(), identify(device.torch_device).vendor


class _ToyPlatform(Platform):
    name = "toy"

    def detect(self):
        raise NotImplementedError

    def open(self, placement, config):
        return open_toy(config)


class _DenseAttention(Attention):
    """Every token attends to its whole table under a mask, so no length is read on the host."""

    capturable, block_size = True, 4

    def __init__(self, spec, device):
        self.spec, self._device = spec, device
        self.block_bytes = 2 * spec.num_layers * 4 * spec.num_kv_heads * spec.head_size * 4

    def allocate(self, num_blocks):
        spec, slots = self.spec, num_blocks * 4 + 1  # Padding goes to the last slot.
        shape = spec.num_layers, 2, slots, spec.num_kv_heads, spec.head_size
        self._cache = torch.zeros(shape, device=self._device)

    def write(self, layer, keys, values):
        slots = self.batch.device.slots.long() % self._cache.shape[2]
        self._cache[layer].index_copy_(1, slots, torch.stack([keys, values]))

    def forward(self, layer, queries):
        batch, group = self.batch.device, self.spec.num_heads // self.spec.num_kv_heads
        rows, ends = torch.arange(len(queries), device=self._device), batch.query_starts[1:]
        owners = (rows[:, None] >= ends).sum(1).clamp(max=len(ends) - 1)
        positions = (batch.seq_lens - ends)[owners] + rows
        places = torch.arange(batch.block_tables.shape[1] * 4, device=self._device)
        slots = batch.block_tables[owners][:, places // 4] * 4 + places % 4
        keys, values = self._cache[layer][:, slots].repeat_interleave(group, dim=3)
        scores = (queries[:, None] * keys).sum(-1) * self.spec.scale  # [tokens, places, heads]
        scores = scores.masked_fill((places > positions[:, None])[..., None], -1e30)
        return (scores.softmax(1)[..., None] * values).sum(1)


class _DenseBackend(AttentionBackend):
    name, features = "dense", frozenset({"gqa"})

    def create(self, spec, device):
        return _DenseAttention(spec, device.torch_device)


def sequence_of(prompt, sampling, constraint=None):
    return Sequence(prompt, sampling, constraint=constraint)


def generate(folder, requests, settings, sleeps=()):
    """`sleeps` are the levels that the worker sleeps at, and wakes from, before it serves."""
    config = Config(str(folder), max_model_len=48, max_num_seqs=4, max_num_batched_tokens=16)
    config = replace(config, gpu_memory_utilization=0.02, **settings)
    backends = {each.name: each for each in (_DenseBackend(), *engine_attention_backends())}
    placement = Placement(DeviceInfo("Toy"))
    worker = ModelWorker(_ToyPlatform(), config, placement, [find_checkpoint(config)], backends)
    with closing(worker):
        capacity, toy = worker.start(), torch.toy
        asleep = []
        for level in sleeps:
            awake = toy.allocated
            worker.sleep(level)
            asleep.append(toy.allocated / awake)
            worker.wake()
        guessing = {"speculation": SpeculativeConfig.requested(config)}
        scheduler = Scheduler(capacity, worker.submit, submit_early=worker.submit_early, **guessing)
        if speculator := scheduler._speculator:  # Whatever the steps take.
            speculator._threshold = lambda seqs: 0.3
        sequences = [sequence_of(*request) for request in requests]
        for sequence in sequences:
            scheduler.add(sequence)
        toy.replays, syncs, ahead = 0, [], 0
        while scheduler.busy:
            before = toy.syncs
            scheduler.step()
            syncs.append(toy.syncs - before)
            ahead += bool(toy.queue)
    return {
        "tokens": [sequence.output_ids for sequence in sequences],
        "logprobs": [[scored.logprob for scored in s.logprobs] for s in sequences],
        "syncs": syncs,
        "guesses": (scheduler.counts.accepted_tokens, scheduler.counts.draft_tokens),
        "steps_ahead": ahead,
        "replays": toy.replays,
        "notes": capacity.notes,
        "memory_asleep": asleep,
    }


def keep_code_in(folder):
    os.environ["ENGINE_CACHE_DIR"] = str(folder)


def syncs_of(expression):
    """How often a line of torch waits, given `x` on the device."""
    x, before = torch.ones(3, device="toy"), torch.toy.syncs
    eval(expression, {"torch": torch, "x": x})
    return torch.toy.syncs - before


def transfers():
    """Two uploads from one array into one tensor, each fetched, with nothing run in between."""
    device, source = open_toy(), np.arange(3, dtype=np.int32)
    target, before = torch.zeros(3, dtype=torch.int32, device="toy"), torch.toy.syncs
    fetches = []
    for _ in range(2):
        device.upload(source, target)
        source += 10
        fetches.append(device.fetch(target))
    syncs, first = torch.toy.syncs - before, fetches[0].result().tolist()
    return syncs, first, len(torch.toy.queue), fetches[1].result().tolist()


def budget_mib(weights, work, used_by_others=0, **settings):
    device = open_toy(Config("", **settings), total=512 * MIB, used_by_others=used_by_others * MIB)

    def take(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="toy")

    held = take(weights)
    budget = device.cache_budget(lambda: take(work))
    del held
    return round(budget / MIB)


def unified_budget_mib(available):
    """On a GPU that shares the host's memory, nearly all of which the driver reports as taken."""
    with patch("engine_triton.device.system_memory", {"MemAvailable": available * MIB}.get):
        device = open_toy(total=1000 * MIB, used_by_others=900 * MIB, unified=True)
        return round(device.cache_budget(lambda: None) / MIB)


def budget_mib_without_a_count(unified):
    """On a driver that cannot say how much memory is free. The words are torch.xpu's."""
    error = RuntimeError("The device (Toy) doesn't support querying the available free memory.")
    with patch.object(torch.toy, "mem_get_info", side_effect=error):
        if unified:
            return unified_budget_mib(600)
        return budget_mib(20, 8, gpu_memory_utilization=0.25)


def close_after_a_fault():
    """What the caller sees when a fault has left the device refusing every call."""
    fault = RuntimeError("an illegal memory access was encountered")
    with patch.object(torch.toy, "synchronize", side_effect=fault), closing(open_toy()):
        raise EngineError("the first error")


def capture(expression):
    """Capture a step for 4 and 2 rows, and replay both on new inputs."""
    device = open_toy()
    ops = device.ops("float32")
    wrapper, x = device.graph_wrapper(ops, []), torch.zeros(4, device="toy")

    def function(ops, x):
        return eval(expression, {"x": x})

    replays = []
    for n in 4, 2:
        bucket = Bucket(n, n, n, 1, 8)
        wrapper.capture(Step(lambda ops: x.int(), {}, {}, x, compiled=True), bucket)
        step = Step(function, {"x": x[:n]}, {"x": "tokens"}, x, compiled=True)
        replays.append(wrapper.capture(step, bucket))
    device.upload(np.arange(4, dtype=np.float32), x)
    outputs = [replay() for replay in replays[::-1]]
    shared = outputs[0].allocation is outputs[1].allocation
    return [replay().tolist() for replay in replays], shared


def communicate():
    open_toy().communicator(Group(0, 1, torch.distributed.HashStore()))


def launches(folder, settings):
    """For a prompt beside a decode, a decode, and a step that checks guesses: the launches in
    graphs, how many graphs hold them, the launches outside, and the host's waits."""
    config = Config(str(folder), max_model_len=32, max_num_seqs=2, max_num_batched_tokens=8)
    config = replace(config, kv_cache_memory_bytes=2**20, attention_backend="triton", **settings)
    backends = {each.name: each for each in engine_attention_backends()}
    placement, toy, seen = Placement(DeviceInfo("Toy")), torch.toy, {}
    worker = ModelWorker(_ToyPlatform(), config, placement, [find_checkpoint(config)], backends)
    steps = {"mixed": ([1, 5], [0, 5]), "decode": ([1, 1], [0, 1]), "guesses": ([3], [0, 1, 2])}
    with closing(worker):
        capacity = worker.start()
        for name, (lengths, rows) in steps.items():
            starts = np.cumsum([0, *lengths], dtype=np.int32)
            tables = (np.zeros((len(lengths), 2), np.int32),) * len(capacity.tables)
            ids, lens = np.ones(starts[-1], np.int32), np.array(lengths, np.int32) + 4
            toy.replays, toy.replayed, toy.queued, toy.syncs = 0, 0, 0, 0
            pending = worker.submit(StepPlan(ids, starts, lens, tables, np.array(rows, np.int32)))
            toy.queue.clear()  # They are counted, and need not run.
            toy.queue.append(lambda: None)  # But the host must find the device still busy.
            pending.result()
            seen[name] = toy.replayed, toy.replays, toy.queued - toy.replayed, toy.syncs
    return seen
