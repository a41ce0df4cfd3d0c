"""Detection and defaults."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, cast

from engine.plugin import (
    Config,
    Detection,
    DeviceInfo,
    EngineError,
    Placement,
    Platform,
    host_resources,
    setting,
)
from engine_cpu.priority import ATTENTION

if TYPE_CHECKING:
    from engine.plugin import Device


@dataclass(frozen=True)
class CpuOptions:
    threads: int | None = setting(
        None, help="Compute threads. Default: one for each CPU that it is bound to.", ge=1, le=1024
    )
    bind: str = setting(
        "auto",
        help="Each worker's CPUs, such as 0-3|4-7. auto: a NUMA node each. none: leave it to the "
        "system.",
    )
    reserve: int | None = setting(
        None, help="Cores that auto leaves to the front end. Default: 1 of 16 or more.", ge=0
    )
    isa: Literal[
        "auto",
        "avx512_bf16",
        "avx512_vnni",
        "avx512",
        "avx_vnni",
        "avx2",
        "neon_dotprod",
        "portable",
    ] = setting("auto", help="The kernels' instruction set. auto: the best that the CPU has.")


class CpuPlatform(Platform):
    name = "cpu"
    priority = 0
    options = CpuOptions

    def detect(self) -> Detection:
        from engine_cpu import _native, host
        from engine_cpu.hints import accelerator_hints

        name, memory, cpus = host.cpu_name(), host_resources(), host.allowed_cpus()
        threads = host.thread_count(cpus)
        details = {
            "allowed_cpus": len(cpus),
            "threads": threads,
            "free_memory_bytes": memory.free_bytes,
            "instruction_sets": [kernels.name for kernels in _native.kernel_sets()],
        }
        device = DeviceInfo(name, memory_bytes=memory.memory_bytes, details=details)
        reason = f"{name}, {threads} usable core{'s' * (threads > 1)}"
        return Detection("usable", reason, devices=(device,), hints=accelerator_hints())

    def configure(self, config: Config, detection: Detection) -> Config:
        # Larger steps are no faster on a CPU, and make running streams wait longer.
        return replace(
            config,
            max_num_batched_tokens=config.max_num_batched_tokens or 512,
            max_num_seqs=config.max_num_seqs or 64,
        )

    def placement(self, detection: Detection, config: Config, ranks: int) -> list[Placement]:
        from engine_cpu import host
        from engine_cpu.topology import Topology

        options: CpuOptions = config.platform_options or CpuOptions()
        allowed, bind, device = host.allowed_cpus(), options.bind.lower(), detection.devices[0]
        share = {"threads": max(host.thread_count(allowed) // ranks, 1)}
        unbound = [Placement(replace(device, details={**device.details, **share}))] * ranks
        if bind == "none" or (bind == "auto" and sys.platform != "linux"):
            return unbound
        if sys.platform != "linux":
            raise EngineError("Only Linux can bind a worker to CPUs. Leave out --cpu-bind.")
        topology = Topology.read(allowed)
        if bind != "auto":
            bindings = topology.follow(bind, ranks)
        else:
            bindings = topology.share_out(ranks, options.reserve)
            taken = {cpu for binding in bindings for cpu in binding.cpus}
            if topology.quota and topology.quota < max(host.core_count(allowed), len(taken)):
                # It gets time, not cores. The first few may well be those that its neighbours use.
                return unbound
        return [Placement(device, cores=b.cpus, memory_nodes=b.nodes) for b in bindings]

    def attention_priorities(self) -> Mapping[str, Sequence[str]]:
        return {"every kind": ATTENTION}

    def open(self, placement: Placement, config: Config) -> Device:
        from engine_cpu.device import CpuDevice

        options: CpuOptions = config.platform_options or CpuOptions()
        threads = len(placement.cores) or cast(int, placement.device.details["threads"])
        return CpuDevice(options.isa, options.threads or threads)
