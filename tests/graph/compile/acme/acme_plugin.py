"""A vendor's plugin with a compiler, a pass and graphs of its own, on the reference ops."""

from dataclasses import dataclass
from typing import Literal

from engine.plugin import AttentionBackend, Detection, DeviceInfo, Platform, hookimpl, setting


@dataclass(frozen=True)
class Options:
    fused: bool = setting(False, help="Have every fused op.")
    graphs: bool = setting(False, help="Capture graphs.", affects_code=False)
    captures: Literal["nothing", "decoding", "all"] = setting(
        "nothing", help="Of attention.", affects_code=False
    )


class Acme(Platform):
    name = "acme"
    priority = -10
    options = Options

    def detect(self):
        return Detection("usable", "It runs on the host.", devices=(DeviceInfo("host"),))

    def open(self, placement, config):
        from acme_device import AcmeDevice

        return AcmeDevice(config.platform_options)


class Dense(AttentionBackend):
    name = "acme"
    features = frozenset({"gqa"})

    def create(self, spec, device):
        from acme_device import DenseAttention

        return DenseAttention(spec, device.options.captures == "all")


@hookimpl
def engine_platforms():
    return [Acme()]


@hookimpl
def engine_attention_backends():
    return [Dense()]
