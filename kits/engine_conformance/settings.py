"""The flags of `engine plugin check`: which part of the kit to run."""

from dataclasses import dataclass
from typing import Literal, get_args

from engine.plugin import DType, Quantization, setting

Check = Literal["detection", "ops", "sampling", "attention", "replay", "collectives", "model"]
CHECKS: tuple[Check, ...] = get_args(Check)


@dataclass(frozen=True)
class CheckSettings:
    """An empty selection means everything."""

    only: tuple[Check, ...] = setting((), help="Run this check alone. May be repeated.")
    dtype: tuple[DType, ...] = setting((), help="Check this dtype alone. May be repeated.")
    quantization: tuple[Literal["none", Quantization], ...] = setting(
        (), help="Check this quantisation alone. May be repeated."
    )
    attention_backend: str | None = setting(
        None, help="Check this backend. Default: each one on the device's priority list."
    )
    quick: bool = setting(False, help="Fewer and smaller cases, for emulators and interpreters.")
