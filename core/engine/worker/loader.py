"""From an opened device to runners: load the weights, allocate the KV cache, capture the steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from engine.models.builder.parts import describe_tier
from engine.models.builder.shard import Shard
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.reader import random_tensors, stored_tensors
from engine.models.decoder.pooling import PoolingModel
from engine.models.decoder.vision import VisionModel
from engine.models.weights.loading import load_weights
from engine.plugin import (
    AttentionBackend,
    Capacity,
    Config,
    Device,
    EngineError,
    GraphWrapper,
    Limits,
    StepPlan,
)
from engine.plugin.sizes import size
from engine.worker.attention.selector import AttentionSelector
from engine.worker.images import ImageEncoder, ImageFeed
from engine.worker.memory import check_setup, describe_cache, predictor_crowds, size_cache
from engine.worker.peers import Peers, Rendezvous
from engine.worker.pooler import Pooler
from engine.worker.prediction import EarlierHidden
from engine.worker.replay import Replays
from engine.worker.rope_rows import AxisPositions, RopeRows
from engine.worker.runner import Runnable, Runner
from engine.worker.sampler import kept_edits
from engine.worker.setup import BuiltModel, Setup, build_setup, formats_of


class Loader:
    """It outlives sleep, so a worker wakes with the same backends, cache size and compiled code."""

    _replays: Replays
    _limits: Limits

    def __init__(
        self,
        config: Config,
        checkpoints: Sequence[Checkpoint],
        backends: Mapping[str, AttentionBackend],
        rank: int,
        rendezvous: Rendezvous,
        device: Device,
    ) -> None:
        self._config = config
        self._device = device
        self._rank = rank
        self._shard = Shard.of_rank(config, rank)
        self._peers = Peers(device, self._shard, rendezvous)
        choose = AttentionSelector(rendezvous.least).choose
        self._checkpoints = checkpoints
        self._build = partial(
            build_setup, device=device, backends=backends, shard=self._shard, choose_backend=choose
        )
        self._pages = 0  # Until the first `runners`.
        self._predicts = True  # The first `load` settles it.
        self._notes: dict[str, str] = {}

    def load(self) -> Setup:
        """Build the models and read their weights."""
        config, loaded = self._config, False  # Whether the predictor is.
        if self._pages:  # The files may have been replaced during sleep.
            self._checkpoints = [checkpoint.reopened() for checkpoint in self._checkpoints]
        build = partial(self._build, config, self._checkpoints)
        setup, free = build(may_predict=self._predicts), self._peers.free_memory()
        if not self._pages:
            if config.speculative_config is None:
                loaded = self._try_predictor(setup, free)
                # A worker that replaces another gets the answer that the first did.
                if not self._peers.least(loaded) and setup.predicts:
                    setup, loaded = build(may_predict=False), False
            self._predicts = setup.predicts
            self._replays = Replays(config, self._device, setup.limits, self._rank)
        elif self._predicts and not setup.predicts:
            raise EngineError(
                "The checkpoint no longer has its layer for multi-token prediction. Put that "
                """back, or start again with --speculative-config '{"method": "ngram"}'."""
            )
        check_setup(config, setup, free)
        forms = [self._load(setup, built) for built in setup.models[: 1 if loaded else None]]
        dummy = config.load_format == "dummy"
        self._notes["weights"] = f"{size(setup.loaded_bytes())} of {forms[0]}" + " (random)" * dummy
        if (served := setup.models[0].parts).tier != "native":
            self._notes["model code"] = describe_tier(served.tier, served.untraced)
        return setup

    def runners(self, setup: Setup) -> list[Runner]:
        """Allocate the KV cache and capture the steps: one runner for each of the models."""
        device, cache = self._device, setup.cache
        runnables = [self._runnable(setup, built) for built in setup.models]
        if setup.predicts:
            width = setup.models[-1].spec.hidden_size
            feed = EarlierHidden(device, setup.ops, setup.limits.max_tokens, width)
            runnables[1] = runnables[1][0].fed_by(feed), runnables[1][1]
            runnables = [(replace(each, keep=feed.keep), own) for each, own in runnables]
        served, wrapper = runnables[0]
        widest = wrapper.constrain(setup.limits)

        def run_eagerly(plan: StepPlan) -> None:
            runner = Runner(device, setup.ops, served, widest)
            runner.finish(plan, runner.forward(plan)).result()

        if not self._pages:
            self._pages, self._limits = size_cache(
                self._config, self._peers, cache, widest, run_eagerly, device.shares_memory
            )
        cache.allocate(self._pages)
        runners = []
        for runnable, own in runnables:
            runners.append(Runner(device, setup.ops, runnable, self._limits))
            runners[-1].capture(own)
        self._notes |= {
            "kernels": f"{device.describe()}; {wrapper.describe()}",
            "attention": cache.describe(),
            "KV cache": describe_cache(setup, self._pages, widest, self._limits),
            **self._replays.notes(),
        }
        return runners

    def capacity(self, setup: Setup, host_blocks: int) -> Capacity:
        return Capacity(
            limits=self._limits,
            block_size=setup.cache.page_tokens,
            num_blocks=self._pages,
            weight_bytes=setup.loaded_bytes(),
            block_bytes=setup.cache.page_bytes,
            steps_in_flight=2 if self._device.asynchronous else 1,
            notes=self._notes,
            tables=setup.cache.tables,
            host_blocks=host_blocks,
            stages=self._shard.pipeline.size,
            rope_switch=setup.models[0].parts.rope_switch,
            kept_edits=kept_edits(self._device),
            batch_invariant=self._is_invariant(setup),
            guess_states=setup.cache.in_order,
            predicts=setup.predicts,
        )

    def _load(self, setup: Setup, built: BuiltModel) -> str:
        """Returns what form its weights are in."""
        formats, parts, files = (
            formats_of(self._config, built, setup.ops),
            built.parts,
            built.tensors,
        )
        self._peers.connect(parts)
        names = parts.names | (parts.lender or parts).names
        dummy = self._config.load_format == "dummy"
        with random_tensors(files.checkpoint) if dummy else stored_tensors(files, names) as read:
            form = load_weights(parts, read, setup.ops, formats)
        if built.lora:
            load_weights(built.lora.parts, built.lora.tensors(), setup.ops, formats)
        return form

    def _try_predictor(self, setup: Setup, free: int) -> bool:
        """Load a predictor that nobody asked for, if it will be used and costs nothing needed."""
        if not (setup.predicts and setup.cache.in_order and self._is_invariant(setup)):
            return False
        if predictor_crowds(self._config, setup, free):
            self._notes["multi-token prediction"] = "off (the context needs its memory)"
            return False
        try:
            self._load(setup, setup.models[-1])
        except EngineError as error:
            self._notes["multi-token prediction"] = f"off ({error})"
            return False
        return True

    def _is_invariant(self, setup: Setup) -> bool:
        # Compiled code and models that run from Python bring kernels of their own.
        native = not self._config.compile and all(built.recordable for built in setup.models)
        invariant = native and self._device.batch_invariant and self._peers.batch_invariant
        return invariant and all(each.choice.backend.batch_invariant for each in setup.cache.groups)

    def _runnable(self, setup: Setup, built: BuiltModel) -> tuple[Runnable, GraphWrapper]:
        """A model with its attentions, feeds and finish, and what captures its steps."""
        device, ops, tokens = self._device, setup.ops, setup.limits.max_tokens
        model, parts = built.model, built.parts
        groups = (group for group in setup.cache.groups if group.model is parts)
        attentions = {group.attention: group.addressing for group in groups}
        runnable = Runnable(model, attentions, sorted(parts.inputs), outputs=parts.outputs)
        if isinstance(model, PoolingModel) and parts.shard.last:
            pooler = Pooler(device, ops, model, setup.dtype)
            runnable = replace(runnable, finish=pooler)
            self._notes["task"] = pooler.describe()
        elif isinstance(model, VisionModel) and (choice := setup.tower):
            attention = choice.backend.create(choice.spec, device)
            wrap = partial(self._replays.choose, ops, "encoder")
            encoder = ImageEncoder(device, ops, model, attention, wrap, parts.context)
            runnable = runnable.fed_by(ImageFeed(device, ops, model.spec, encoder, tokens))
            self._notes["image attention"] = choice.describe()
            self._notes["image encoder"] = encoder.description
        if parts.rope_switch:
            runnable = runnable.fed_by(RopeRows(device, parts, tokens))
        if parts.position_axes > 1:
            runnable = runnable.fed_by(AxisPositions(device, tokens))
        runnable = self._peers.in_pipeline(setup, built, runnable)
        name = "backbone" if built is setup.models[0] else "draft"
        recordable = built.recordable
        return self._replays.choose(ops, name, runnable, setup.limits, recordable)
