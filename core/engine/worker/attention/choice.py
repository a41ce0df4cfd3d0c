"""Choosing an attention backend: the first on the device's list that accepts and then works."""

from collections.abc import Mapping
from dataclasses import dataclass

from engine.plugin import AttentionBackend, AttentionSpec, Device, EngineError
from engine.worker.attention.trial import trial_failure


@dataclass(frozen=True)
class AttentionChoice:
    spec: AttentionSpec
    backend: AttentionBackend
    refusals: Mapping[str, str]
    """Why each backend ahead of it was passed over."""
    measured: str = ""
    """What timing it against others showed."""

    def describe(self) -> str:
        passed = "; ".join(f"{name}: {reason}" for name, reason in self.refusals.items())
        notes = (f" ({note})" for note in (passed and f"not {passed}", self.measured) if note)
        return self.backend.name + "".join(notes)


def refusal(backend: AttentionBackend, spec: AttentionSpec, device: Device) -> str | None:
    """Why a backend declines a spec, by what it declares or by what it says."""
    if missing := spec.features - backend.features:
        return f"it lacks the feature {', '.join(sorted(missing))}"
    if spec.dtype not in backend.dtypes:
        return f"it takes {' or '.join(backend.dtypes)}, not {spec.dtype}"
    if backend.head_sizes is not None and spec.head_size not in backend.head_sizes:
        return f"it does not take head size {spec.head_size}"
    return backend.refusal(spec, device)


def failure(backend: AttentionBackend, spec: AttentionSpec, device: Device) -> str | None:
    """Its refusal, or else what went wrong in its trial run."""
    try:
        return refusal(backend, spec, device) or trial_failure(backend, spec, device)
    except Exception as error:  # A vendor's library may fail in any way: try the next.
        return f"its trial run raised {type(error).__name__}: {error}"


def choose_attention(
    backends: Mapping[str, AttentionBackend],
    spec: AttentionSpec,
    device: Device,
    forced: str | None = None,
) -> AttentionChoice:
    if forced and forced not in backends:
        raise EngineError(
            f"There is no attention backend {forced!r}. "
            f"Give --attention-backend one of: {', '.join(sorted(backends))}."
        )
    # These are not what the flag asks about.
    beside = spec.recurrent or spec.kind in ("indexer", "compressor")
    if forced and beside and spec.kind not in backends[forced].features:
        forced = None
    refusals: dict[str, str] = {}
    for name in [forced] if forced else device.attention_priority(spec):
        backend = backends.get(name)
        reason = failure(backend, spec, device) if backend else "it is not installed"
        if reason is None:
            return AttentionChoice(spec, backends[name], refusals)
        refusals[name] = reason
    reasons = "".join(f"\n  {name}: {reason}" for name, reason in refusals.items())
    if forced:
        raise EngineError(
            f"The attention backend that was asked for cannot serve this model:{reasons}\n"
            "Leave out --attention-backend to take the best one that can."
        )
    raise EngineError(
        f"No attention backend can serve this model:{reasons}\n"
        "Change --dtype, --kv-cache-dtype or --block-size, or install a backend that can."
    )
