"""Every stateless op against the reference in float32. The attention check has the others."""

from collections.abc import Iterator
from functools import partial
from itertools import chain

import torch

from engine.plugin import COMPOSITES, Device
from engine_conformance.case import Case, Failed
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.op_arguments import OpArguments
from engine_conformance.op_calls import OpCalls, stateless_ops
from engine_conformance.packing import check_pack, checkpoint_cases


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    return checked.for_each_variant(_cases)


def _cases(checked: CheckedPlatform, device: Device, variant: Variant) -> Iterator[Case]:
    ops, quick, failed = device.ops(variant.dtype), checked.settings.quick, list[str]()
    yield Case("pack", str(variant), partial(check_pack, ops, variant))
    for op in stateless_ops(variant):
        calls = OpCalls(ops, op, variant, failed)
        yield Case(op, str(variant), partial(_op, device, calls, variant, quick))
    if not variant.quantization:
        yield from checkpoint_cases(ops, variant, quick, failed)


def _op(device: Device, calls: OpCalls, variant: Variant, quick: bool) -> str:
    ops, op = calls.ops, calls.op
    native = op in ops.native()
    made_of = "" if native else "core's, in primitives" if op in COMPOSITES else "core's reference"
    tried = OpArguments(ops.dtype, getattr(torch, variant.dtype), thorough=native and not quick)
    routes = op == "linear" and "float32" in device.dtypes and not variant.quantization
    listed = chain(tried.of(op), tried.routers() if routes else ())
    most = 1 if quick else None
    try:
        calls.check(
            ((a, each) for a in listed for each in calls.layouts(a)[:most]), calls.run_eagerly
        )
    except Failed as failure:
        raise Failed(f"{failure} [{op} is {made_of}]" if made_of else str(failure)) from failure
    return made_of
