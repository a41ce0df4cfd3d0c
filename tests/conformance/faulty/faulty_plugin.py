"""A platform that does everything itself, correctly, until `--faulty-fault` names a fault."""

from dataclasses import dataclass

from engine.plugin import (
    AttentionBackend,
    Detection,
    DeviceInfo,
    EngineError,
    Placement,
    Platform,
    hookimpl,
    setting,
)


@dataclass(frozen=True)
class Options:
    fault: str = setting("none", help="The fault to have.")


class Faulty(Platform):
    name = "faulty"
    options = Options

    def detect(self):
        return Detection("absent", "a test", devices=(DeviceInfo("host"),), on_request=True)

    def configure(self, config, detection):
        if config.workers > 1 and config.platform_options.fault == "no collectives":
            raise EngineError("It has no collectives.")
        return config

    def placement(self, detection, config, ranks):
        alone = config.platform_options.fault == "room for one worker"
        return [Placement(detection.devices[0])] * (1 if alone else ranks)

    def open(self, placement, config):
        from faulty_device import FaultyDevice

        return FaultyDevice(config.platform_options.fault)


class Missing(Faulty):
    name = "missing"
    options = None

    def detect(self):
        return Detection("absent", "no card is fitted", "Fit one.")


class Backend(AttentionBackend):
    name = "faulty"
    features = frozenset({"gqa"})
    head_sizes = (16, 64, 80)

    def create(self, spec, device):
        from faulty_device import FaultyAttention

        return FaultyAttention(spec, device.fault)


@hookimpl
def engine_platforms():
    return [Faulty(), Missing()]


@hookimpl
def engine_attention_backends():
    return [Backend()]
