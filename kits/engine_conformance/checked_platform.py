"""The platform under test, and the dtypes and weight formats to try on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from engine.executor.device_choice import DeviceChoice
from engine.plugin import AttentionBackend, Config, DType, Quantization, WeightFormat
from engine_conformance.case import Case, Declined, known_case
from engine_conformance.settings import CheckSettings

if TYPE_CHECKING:
    from engine.plugin import Device


@dataclass(frozen=True)
class Variant:
    dtype: DType
    quantization: Quantization | None = None

    @property
    def format(self) -> WeightFormat:
        return self.quantization or self.dtype

    def __str__(self) -> str:
        return f"{self.dtype}+{self.quantization}" if self.quantization else self.dtype


@dataclass(frozen=True)
class CheckedPlatform:
    request: Config
    """As the user would give it, before the platform's defaults."""
    choice: DeviceChoice
    backends: Mapping[str, AttentionBackend]
    settings: CheckSettings

    def open(self) -> closing[Device]:
        return closing(self.choice.open())

    def for_each_variant(
        self,
        cases: Callable[[CheckedPlatform, Device, Variant], Iterable[Case]],
        *,
        quantised: bool = True,
    ) -> Iterator[Case]:
        """The cases of each variant asked for, and a refusal for each that the device lacks."""
        formats = self.settings.quantization or ("none", *get_args(Quantization))
        with self.open() as device:
            for dtype in self.settings.dtype or get_args(DType):
                if dtype not in device.dtypes:
                    yield known_case("dtype", dtype, Declined("not in Device.dtypes"))
                    continue
                for format in formats if quantised else ("none",):
                    variant = Variant(dtype, None if format == "none" else format)
                    if variant.quantization in (None, *device.ops(dtype).quantizations):
                        yield from cases(self, device, variant)
                    else:
                        lack = Declined("not in Ops.quantizations")
                        yield known_case("weights", str(variant), lack)
