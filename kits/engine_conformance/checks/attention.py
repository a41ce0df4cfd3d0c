"""Each attention backend on the device's priority list, against dense attention; and each
feature that it lists, against the reference backend.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from engine.plugin import AttentionBackend, AttentionSpec, Device, DType, EngineError, Limits
from engine.worker.attention.choice import refusal
from engine_conformance.case import Case, Declined, Failed, NotRun, explain
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.feature_run import FeatureRun, feature_specs
from engine_conformance.hazard_run import HAZARDS, HazardRun

# Heads, KV heads, head size, the block size that a user insists on, and whether to go past 512.
_SHAPES = (
    (6, 2, 64, None, True),
    (4, 4, 16, None, False),
    (4, 2, 80, None, True),
    (9, 1, 128, None, True),
    (2, 2, 64, 8, False),
)
_REFERENCE = "reference"


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    return checked.for_each_variant(_cases, quantised=False)


def _cases(checked: CheckedPlatform, device: Device, variant: Variant) -> Iterator[Case]:
    forced, backends = checked.request.attention_backend, checked.backends
    plain = _specs(variant.dtype, checked.settings.quick)
    fp8 = {replace(spec, kv_dtype="fp8"): long for spec, long in [*plain.items()][:3]}
    for label, specs in ((str(variant), plain), (f"{variant}+fp8 KV", fp8)):
        listed = (name for spec in specs for name in device.attention_priority(spec))
        for name in [forced] if forced else dict.fromkeys(listed):
            yield Case(name, label, partial(_backend, checked, device, name, specs))
    for feature, spec in feature_specs(variant.dtype).items():
        candidates = [forced] if forced else device.attention_priority(spec)
        for name in sorted((backends.keys() & candidates) - {_REFERENCE}):
            if feature in backends[name].features:
                run = partial(_feature, checked, device, backends[name], spec)
                yield Case(f"{name}: {feature}", str(variant), run)


def _specs(dtype: DType, quick: bool) -> dict[AttentionSpec, bool]:
    """Each with whether to run the long script."""
    # The scale is not the usual one, so a kernel that works it out for itself is caught.
    specs = {}
    for heads, kv_heads, size, block, long in _SHAPES[: 2 if quick else None]:
        scale = 0.8 * size**-0.5
        spec = AttentionSpec(2, heads, kv_heads, size, scale, dtype, dtype, block_size=block)
        specs[spec] = long and not quick
    return specs


def _backend(
    checked: CheckedPlatform, device: Device, name: str, specs: dict[AttentionSpec, bool]
) -> str:
    if name not in checked.backends:
        raise NotRun("it is not installed")
    backend, refusals = checked.backends[name], {}
    for spec, long in specs.items():
        reason = refusal(backend, spec, device)
        if not reason and spec.block_size not in (None, backend.create(spec, device).block_size):
            reason = "it keeps its own block size"
        if reason:
            refusals[_title(spec)] = reason
            continue
        run = partial(HazardRun, device, backend, spec, mixed=_mixes(backend, spec, device))
        try:
            run(long=long).run()
        except Exception as error:
            raise Failed(f"{_title(spec)}: {explain(error)}. {_diagnose(run)}") from error
    if len(refusals) == len(specs):
        raise Declined("; ".join(dict.fromkeys(refusals.values())))
    try:
        run(long=False).rehearse()
    except Exception as error:
        raise Failed(
            f"on a cache of one block (see Attention.allocate): {explain(error)}"
        ) from error
    return "; ".join(f"declines {title}: {reason}" for title, reason in refusals.items())


def _feature(
    checked: CheckedPlatform, device: Device, backend: AttentionBackend, spec: AttentionSpec
) -> None:
    if reason := refusal(backend, spec, device):
        raise Declined(reason)
    mixed = _mixes(backend, spec, device)
    FeatureRun(device, backend, checked.backends[_REFERENCE], spec, mixed).run()


def _mixes(backend: AttentionBackend, spec: AttentionSpec, device: Device) -> bool:
    """Whether the device lets the scheduler put prefills and decodes in one step."""
    try:
        wrapper = device.graph_wrapper(device.ops(spec.dtype), [backend.create(spec, device)])
    except EngineError:
        return True  # It can run this backend only eagerly, and then nothing is constrained.
    return wrapper.constrain(Limits(160, 6, 6, 1024)).mixed_batches


def _diagnose(run: "partial[HazardRun]") -> str:
    """Find the hazards without which the short script passes."""

    def passes(*lifted: str) -> bool:
        try:
            run(long=False, hazards=[hazard for hazard in HAZARDS if hazard not in lifted]).run()
        except Exception:
            return False
        return True

    if passes():
        return "It passes with short sequences."
    if causes := [hazard for hazard in HAZARDS if passes(hazard)]:
        return f"It passes without {', or without '.join(causes)}."
    if passes(*HAZARDS):
        return "It passes only when several hazards are lifted at once."
    return "It fails even on one plain token at a time."


def _title(spec: AttentionSpec) -> str:
    blocks = f" in blocks of {spec.block_size}" if spec.block_size else ""
    return f"{spec.num_heads}/{spec.num_kv_heads} heads of {spec.head_size}{blocks}"
