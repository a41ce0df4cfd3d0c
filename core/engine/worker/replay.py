"""How a model's steps will run: eagerly, in the device's graphs, or compiled."""

import logging
from dataclasses import replace

from engine.plugin import Config, Device, EngineError, GraphWrapper, Limits, Ops
from engine.worker.runner import Runnable, Runner

logger = logging.getLogger("engine")

_NEED_COMPILE = ("compile_backend", "compile_sizes", "compile_ranges_endpoints", "graph_mode")


class Replays:
    def __init__(self, config: Config, device: Device, limits: Limits, rank: int) -> None:
        self._eager = config.enforce_eager
        self._device = device
        self._rank = rank
        self._compiler = None
        if config.compile:
            from engine.graph.compile.part_compiler import PartCompiler

            self._compiler = PartCompiler(config, device, limits)
        elif rank == 0:
            for name in _NEED_COMPILE:
                if getattr(config, name) not in ("auto", ()):
                    logger.warning("--%s has no effect without --compile.", name.replace("_", "-"))

    def choose(
        self, ops: Ops, part: str, runnable: Runnable, limits: Limits, recordable: bool = True
    ) -> tuple[Runnable, GraphWrapper]:
        """What to run in place of `runnable`, and what captures its steps."""
        attentions = list(runnable.attentions)
        several = len(runnable.outputs) > 1
        if self._compiler and several:
            raise EngineError(
                "A step with several outputs cannot be compiled. Leave out --compile."
            )
        if self._compiler:
            from engine.graph.compile.model_part import ModelPart

            inputs = Runner(self._device, ops, runnable, limits).inputs()
            model_part = ModelPart(
                part, self._rank, runnable.model, recordable, ops, inputs, attentions, limits
            )
            if compiled := self._compiler.compile(model_part):
                return replace(runnable, model=compiled.model), compiled.wrapper
        if self._eager or not recordable:
            return runnable, GraphWrapper()
        wrapper = self._device.graph_wrapper(ops, attentions)
        return runnable, GraphWrapper() if several and not wrapper.several_outputs else wrapper

    def notes(self) -> dict[str, str]:
        return {"compile": self._compiler.describe()} if self._compiler else {}
