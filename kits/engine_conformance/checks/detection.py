"""What the platform says of itself, and the device's copies."""

from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import get_args

import numpy as np
import torch

from engine.plugin import COMPOSITES, PRIMITIVES, Device, DType
from engine.plugin.ops import SAMPLING_OPS
from engine_conformance.case import Case, expect
from engine_conformance.checked_platform import CheckedPlatform


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    yield Case("detect", "", partial(_detect, checked))
    with checked.open() as device:
        yield Case("open", "", partial(_declarations, device))
        yield Case("upload and fetch", "", partial(_copies, device))


def _detect(checked: CheckedPlatform) -> str:
    platform, found = checked.choice.selection.platform, checked.choice.selection.detection
    expect(found.reason.strip(), "the Detection gives no reason")
    expect(all(device.name for device in found.devices), "a DeviceInfo has no name")
    uuids = [device.uuid for device in found.devices if device.uuid]
    expect(len(set(uuids)) == len(uuids), "two devices have the same uuid")
    placed = len(platform.placement(found, checked.choice.config, 1))
    expect(placed == 1, f"placement gives {placed} places for one rank")
    return f"{found.status}: {found.reason}"


def _declarations(device: Device) -> str:
    known = get_args(DType)
    expect(device.dtypes and set(device.dtypes) <= set(known), f"dtypes must be among {known}")
    free = device.free_memory()
    expect(
        isinstance(free, Integral) and free > 0, f"free_memory is {free!r}, not a count of bytes"
    )
    for dtype in device.dtypes:
        ops = device.ops(dtype)
        held = ops.dtype in (getattr(torch, dtype), torch.float32)
        expect(held, f"ops({dtype!r}).dtype is {ops.dtype}, which cannot hold {dtype}")
        unknown = ops.native() - {*PRIMITIVES, *COMPOSITES, *SAMPLING_OPS}
        expect(not unknown, f"Ops.native lists {', '.join(sorted(unknown))}, which is no op")
    return device.describe()


def _copies(device: Device) -> None:
    for dtype in (torch.int32, torch.float32):
        # Many copies at once, from one array, as a runner that plans ahead makes them.
        source = torch.arange(1000, dtype=dtype).numpy()
        expected, pending = [], []
        for _ in range(8):
            target = torch.zeros(1000, dtype=dtype, device=device.torch_device)
            device.upload(source, target)
            expected.append(source.copy())
            source += 1000
            pending.append(device.fetch(target))
        for want, copy in zip(expected, pending, strict=True):
            got = copy.result()
            expect(got.dtype == want.dtype, f"fetch turns {want.dtype} into {got.dtype}")
            expect(np.array_equal(got, want), "what fetch returns is not what upload was given")
