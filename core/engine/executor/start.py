"""From a config to an executor for each copy of the model."""

import logging
import os
from dataclasses import replace
from importlib.util import find_spec

from engine.discovery import Plugins, load_plugins
from engine.discovery.settings import Setting
from engine.executor.checkpoints import find_checkpoints
from engine.executor.device_choice import place, select
from engine.executor.executor import Executor, LocalExecutor, ResolvedModel
from engine.executor.preflight import preflight
from engine.executor.remote import ProcessLauncher, RemoteExecutor
from engine.executor.revisions import pinned
from engine.models.hub.finding import locate_checkpoint
from engine.models.lora.peft_files import find_adapters
from engine.plugin import Config, EngineError

DISK_CACHE_VARIABLE = "ENGINE_DISK_CACHE"


def resolve_model(config: Config, plugins: Plugins | None = None) -> ResolvedModel:
    """Select the platform and find the files. What they rule out is refused without torch."""
    if config.distributed_executor_backend == "uni" and config.workers > 1:
        raise EngineError(
            f"--distributed-executor-backend uni runs one worker, but the parallel sizes multiply "
            f"to {config.workers}. Leave the flag out."
        )
    if config.distributed_executor_backend == "ray" and not find_spec("ray"):
        raise EngineError(
            "Ray is not installed. Run `pip install ray`, or install engine's `ray` extra."
        )
    if config.enable_expert_parallel and config.tensor_parallel_size == 1:
        logging.getLogger("engine").warning(
            "--enable-expert-parallel has no effect without --tensor-parallel-size: each copy of "
            "the model holds every expert."
        )
    plugins = plugins or load_plugins()
    selection, config = select(plugins, _settle_disk_cache(config))
    checkpoints, adapters = find_checkpoints(config, locate_checkpoint), find_adapters(config)
    config = pinned(config, checkpoints, adapters)
    model = ResolvedModel(config, plugins, selection, checkpoints, adapters)
    if model.awaits_download and not config.skip_tokenizer_init:
        checkpoints[0].tokenizer()
    return model


def _settle_disk_cache(config: Config) -> Config:
    if config.disk_cache and not config.enable_prefix_caching:
        raise EngineError(
            "--disk-cache stores the prefix cache, which --no-enable-prefix-caching turns off. "
            "Leave one of them out."
        )
    given = os.environ.get(DISK_CACHE_VARIABLE, "").strip()
    if config.disk_cache is not None or not given:
        return config
    try:
        wanted = Setting("disk_cache", bool, None, "", {}).parse(given)
    except EngineError:
        raise EngineError(f"{DISK_CACHE_VARIABLE} is {given!r}. Set it to true or false.") from None
    return replace(config, disk_cache=wanted)


def start_executors(model: ResolvedModel) -> list[Executor]:
    config = model.config
    if config.distributed_executor_backend == "ray":
        from engine.executor.ray_cluster import RayLauncher

        return RemoteExecutor.start_all(model, RayLauncher(model))
    if config.distributed_executor_backend == "mp" or config.workers > 1:
        return RemoteExecutor.start_all(model, ProcessLauncher(model))
    placement = place(model.selection, config, 1)[0]
    os.environ.update(placement.environment)
    if model.awaits_download:
        preflight(model.plugins, model.selection.platform, config, placement, model.checkpoints)
        model = replace(model, checkpoints=find_checkpoints(config))
    return [LocalExecutor(model, placement)]


def start_executor(config: Config) -> Executor:
    """One copy, whatever --data-parallel-size is."""
    return start_executors(resolve_model(replace(config, data_parallel_size=1)))[0]
