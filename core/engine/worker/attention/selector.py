"""Taking the fastest of the attention backends that work, on a device that wants them timed."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace

from engine.plugin import AttentionBackend, AttentionSpec, Device, EngineError, TuningFile
from engine.worker.attention.choice import AttentionChoice, choose_attention, failure, refusal
from engine.worker.attention.timing import BATCHES, AttentionTiming, time_backend

_VERSION = 1  # Of the files, and of the batches that are timed.
_SECONDS = 30.0  # For a whole start. A backend that has begun its turn finishes it.
_WORTH_A_CHANGE = 0.97  # A smaller gain over a backend that the device lists earlier is noise.
_UNTIMED = AttentionTiming(0, 0)
_UNUSABLE = 1 << 62

_Backends = Mapping[str, AttentionBackend]


class AttentionSelector:
    """One worker's. It outlives sleep, so that a worker wakes with the same backends.

    `least` is `Rendezvous.least`. Every worker meets the model's kinds of layer in the same
    order, and asks it the same questions about each, whatever it has installed or stored.
    """

    def __init__(
        self, least: Callable[[int], int] = int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._least, self._clock, self._left = least, clock, _SECONDS
        self._winners: dict[AttentionSpec, tuple[str, str]] = {}

    def choose(
        self, backends: _Backends, spec: AttentionSpec, device: Device, forced: str | None = None
    ) -> AttentionChoice:
        """`choose_attention`, unless a backend further down the device's list is faster."""
        first = choose_attention(backends, spec, device, forced)
        dense = spec.kind in ("standard", "mla") and not spec.top_k
        if forced or not dense or device.timing_key() is None:
            return first
        layers = replace(spec, num_heads=0, num_kv_heads=0, block_size=None)  # Alike on all ranks.
        if layers not in self._winners:
            self._winners[layers] = self._fastest(backends, first, device)
        name, measured = self._winners[layers]
        if name == first.backend.name:
            return replace(first, measured=measured)
        if reason := failure(backends[name], spec, device):  # Other layers' block size, say.
            return replace(first, refusals={**first.refusals, name: reason})
        return replace(first, backend=backends[name], measured=measured)

    def _fastest(
        self, backends: _Backends, first: AttentionChoice, device: Device
    ) -> tuple[str, str]:
        """The winner, and what was measured."""
        spec, notes = first.spec, dict[str, str]()
        keys = _candidates(backends, first, device, notes)
        own, file, stored = {first.backend.name: _UNTIMED}, None, None
        if len(keys) > 1:
            key = {"device": device.timing_key(), "backends": keys, "spec": asdict(spec)}
            file = TuningFile("attention", _VERSION, key)
            stored = _read(file)
            own = self._measure({n: backends[n] for n in keys}, spec, device, stored, notes) or own

        # The slowest worker sets the pace, and a backend that any of them cannot use is out.
        names, agreed = sorted(backends), {}
        for name in names:
            mine = own.get(name, AttentionTiming(_UNUSABLE, _UNUSABLE))
            if _UNUSABLE not in (
                slowest := AttentionTiming(*(-self._least(-each) for each in mine))
            ):
                agreed[name] = slowest
            elif name in own:
                notes[name] = "another worker cannot use it"
        if not agreed:
            raise EngineError(
                f"This worker would use the attention backend {' or '.join(own)}, and another "
                "cannot. Install the same libraries on every node, or pass --attention-backend."
            )
        winner, *later = (name for name in own if name in agreed)
        for name in later:
            winner = name if agreed[name].cost < _WORTH_A_CHANGE * agreed[winner].cost else winner
        winner = names[self._least(names.index(winner))]  # Their devices' lists may differ.

        if _UNTIMED not in own.values():
            notes = {name: each.describe() for name, each in agreed.items()} | notes
            if file and not stored:
                file.write({name: agreed.get(name, each) for name, each in own.items()})
            when = "at an earlier start" if stored else "now"
            return winner, f"timed {when} on {BATCHES}: {_listed(notes)}"
        return winner, f"not timed: {_listed(notes)}" if notes else ""

    def _measure(
        self,
        candidates: _Backends,
        spec: AttentionSpec,
        device: Device,
        stored: Mapping[str, AttentionTiming] | None,
        notes: dict[str, str],
    ) -> dict[str, AttentionTiming]:
        """Nothing, if the first cannot be timed. `notes` gets the reason for each one left out."""
        timings, start = dict[str, AttentionTiming](), self._clock()
        for place, (name, backend) in enumerate(candidates.items()):
            if stored and name not in stored:
                notes[name] = "left out then"
            elif place and not stored and self._clock() - start >= self._left:
                notes[name] = f"left out after {_SECONDS:g} s of timing"
            elif place and (reason := failure(backend, spec, device)):
                notes[name] = reason
            else:
                try:
                    timing = stored[name] if stored else time_backend(backend, spec, device)
                except Exception as error:  # Memory may run out, and a library fail in any way.
                    notes[name] = f"timing it raised {type(error).__name__}: {error}"
                else:
                    if timing:
                        timings[name] = timing
                    else:
                        notes[name] = "it cannot be captured in a graph"
            if not timings:
                break
        self._left -= self._clock() - start
        return timings


def _candidates(
    backends: _Backends, first: AttentionChoice, device: Device, notes: dict[str, str]
) -> dict[str, str]:
    """The timing keys of the first backend that works, and of those behind it that accept."""
    spec, order = first.spec, list(device.attention_priority(first.spec))
    if (own := first.backend.timing_key(spec, device)) is None:
        return {}
    keys = {first.backend.name: own}
    for name in order[order.index(first.backend.name) + 1 :]:
        with suppress(Exception):  # A broken library stops only a start that needs it.
            if name not in backends or refusal(backends[name], spec, device):
                continue
            if backends[name].compiles_slowly():
                notes[name] = "it would take minutes to compile"
            elif (key := backends[name].timing_key(spec, device)) is not None:
                keys[name] = key
    return keys


def _listed(notes: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {note}" for name, note in notes.items())


def _read(file: TuningFile) -> dict[str, AttentionTiming]:
    """Nothing, if any entry is damaged."""
    with suppress(ValueError, TypeError, OverflowError):
        timings = {name: AttentionTiming(*map(int, each)) for name, each in file.read().items()}
        if all(0 < n < _UNUSABLE for timing in timings.values() for n in timing):
            return timings
    return {}
