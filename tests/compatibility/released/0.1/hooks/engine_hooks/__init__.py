"""A plugin as a vendor could write it for 0.1, which uses every hook."""

from dataclasses import dataclass, replace

from engine.plugin import (
    AttentionBackend,
    Detection,
    DeviceInfo,
    EngineError,
    ModelFamily,
    Platform,
    WorkerWrapper,
    hookimpl,
    setting,
)


@dataclass(frozen=True)
class Options:
    lanes: int = setting(4, help="How many lanes.", ge=1, le=8)


class HooksPlatform(Platform):
    name = "hooks"
    priority = -20
    options = Options

    def detect(self):
        return Detection("usable", "It runs on the host.", devices=(DeviceInfo("host", "id-0"),))

    def configure(self, config, detection):
        if config.kv_cache_dtype == "fp8":
            raise EngineError("It has no fp8.")
        return replace(config, max_num_seqs=config.max_num_seqs or 8)

    def attention_priorities(self):
        return {"standard": ["gathering"]}

    def open(self, placement, config):
        from engine_hooks.device import HooksDevice

        return HooksDevice()


class GatheringBackend(AttentionBackend):
    name = "gathering"
    features = frozenset({"gqa"})
    dtypes = ("float32",)

    def refusal(self, spec, device):
        return None if device.torch_device.type == "cpu" else "it runs on the host only"

    def create(self, spec, device):
        from engine_hooks.device import GatheringAttention

        return GatheringAttention(spec)


class NotingWorker(WorkerWrapper):
    def __init__(self, worker, note):
        super().__init__(worker)
        self._note = note

    def start(self):
        capacity = super().start()
        return replace(capacity, notes={**capacity.notes, "hooks": self._note})

    def submit(self, plan):
        assert len(plan.query_starts) == len(plan.seq_lens) + 1
        return super().submit(plan)


def as_llama(config):
    width = config.pop("width")
    return {**config, "hidden_size": width}


@hookimpl
def engine_platforms():
    return [HooksPlatform()]


@hookimpl
def engine_attention_backends():
    return [GatheringBackend()]


@hookimpl
def engine_models():
    return [ModelFamily("HooksForCausalLM", like="LlamaForCausalLM", config=as_llama)]


@hookimpl(wrapper=True)
def engine_create_worker(platform, config, rank):
    worker = yield
    if platform.name != "hooks":
        return worker
    return NotingWorker(worker, f"rank {rank} has {config.platform_options.lanes} lanes")
