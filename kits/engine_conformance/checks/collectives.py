"""Collectives between two ranks. Each runs this module as a program."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.distributed import FileStore, PrefixStore  # type: ignore[attr-defined]

from engine.discovery import load_plugins
from engine.executor.device_choice import configure
from engine.plugin import Communicator, Config, Device, EngineError, Group, Placement
from engine_conformance.case import Case, Declined, Failed, NotRun, expect, explain
from engine_conformance.checked_platform import CheckedPlatform
from engine_conformance.comparison import expect_close
from engine_conformance.guards import Guarded

_RANKS = 2
_TIME_LIMIT = 120


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    yield Case("all_reduce and all_gather", "", partial(_run_ranks, checked))


def _run_ranks(checked: CheckedPlatform) -> str:
    """The ranks are configured and placed as --tensor-parallel-size would have them."""
    selection = checked.choice.selection
    try:
        config = configure(selection, replace(checked.request, tensor_parallel_size=_RANKS))
        placements = selection.platform.placement(selection.detection, config, _RANKS)[:_RANKS]
    except EngineError as error:
        raise Declined(str(error)) from error
    if len(placements) < _RANKS:
        raise NotRun(
            f"it needs places for {_RANKS} workers, and the platform has {len(placements)}"
        )
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder, ranks = Path(name), []
        for rank, placement in enumerate(placements):
            job = selection.platform.name, config, placement, checked.settings.dtype
            (folder / f"{rank}.job").write_bytes(pickle.dumps(job))
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name, str(rank)],
                env=environment | dict(placement.environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append(process)

        deadline = time.monotonic() + _TIME_LIMIT
        while (statuses := [process.poll() for process in ranks]) != [0] * _RANKS:
            if any(statuses):
                raise Failed(_complaint(folder, statuses))
            expect(time.monotonic() < deadline, f"the ranks hang: not done in {_TIME_LIMIT} s")
            time.sleep(0.05)
    return f"{_RANKS} ranks; send and receive in a second group"


def _complaint(folder: Path, statuses: list[int | None]) -> str:
    # The first complaint is the cause. Later ones are from ranks that lost their peer.
    if (folder / "complaint").exists():
        return (folder / "complaint").read_text(encoding="utf-8")
    rank = next(rank for rank, status in enumerate(statuses) if status)
    output = (folder / f"{rank}.log").read_text(encoding="utf-8", errors="replace").strip()
    return f"rank {rank} ended with status {statuses[rank]}: {output[-300:]}"


def _rank(
    folder: Path,
    rank: int,
    name: str,
    config: Config,
    placement: Placement,
    dtypes: tuple[str, ...],
) -> None:
    with closing(load_plugins().platforms[name].open(placement, config)) as device:
        store = FileStore(str(folder / "store"), _RANKS)
        # A worker is in several groups at once, and has another rank in each.
        communicator = device.communicator(Group(rank, _RANKS, PrefixStore("a", store)))
        pipeline = device.communicator(Group(1 - rank, _RANKS, PrefixStore("b", store)))
        random = torch.Generator().manual_seed(0)
        for dtype in (each for each in device.dtypes if not dtypes or each in dtypes):
            for shape in ((1, 1), (3, 77), (4, 64), (133, 577)):
                # Small integers, whose sums are exact in every dtype.
                parts = torch.randint(-60, 60, (_RANKS, *shape), generator=random)
                parts = parts.to(device.ops(dtype).dtype)
                wanted = {"all_reduce": parts.sum(dim=0), "all_gather": torch.cat([*parts], dim=-1)}
                for op, want in wanted.items():
                    mine = Guarded(parts[rank], device.torch_device, "strided")
                    got = getattr(communicator, op)(mine.tensor)
                    call = f"{op} of {dtype}{list(shape)} on rank {rank}"
                    expect(got.dtype == want.dtype, f"{call} gives {got.dtype}")
                    expect_close(call, got, want, 0)
                    expect(mine.intact(), f"{call} writes to its input")
                _hand_over(pipeline, parts, device)
            # Inexact sums, over which ranks would draw different tokens if they disagreed.
            x = torch.randn(_RANKS, 5, 64, generator=random)[rank].to(device.ops(dtype).dtype)
            totals = communicator.all_gather(communicator.all_reduce(x.to(device.torch_device)))
            expect(torch.equal(*totals.chunk(2, -1)), f"the ranks' all_reduce of {dtype} differs")
        communicator.close()
        pipeline.close()


def _hand_over(pipeline: Communicator, parts: Tensor, device: Device) -> None:
    """Two tensors in a row, from a buffer that the sender reuses at once."""
    buffer = torch.zeros_like(parts[0], device=device.torch_device)
    for part in parts:
        if pipeline.group.rank == 0:
            pipeline.send(buffer.copy_(part), 1)
            buffer.zero_()
        else:
            pipeline.receive(buffer, 0)
            expect_close(f"receive of {part.dtype}{list(part.shape)}", buffer, part, 0)


def _main(folder: Path, rank: int) -> None:
    try:
        _rank(folder, rank, *pickle.loads((folder / f"{rank}.job").read_bytes()))
    except Exception as error:
        (folder / f"{rank}.complaint").write_text(explain(error), encoding="utf-8")
        if not (folder / "complaint").exists():
            (folder / f"{rank}.complaint").replace(folder / "complaint")
        os._exit(1)  # A clean exit may wait for the other rank.


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
