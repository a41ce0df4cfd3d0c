"""A model that has been started: what stands behind an `LLM` or an `AsyncLLM`."""

import logging
import threading
import weakref
from contextlib import suppress

from engine.api.admission import Admission, check_small_files
from engine.discovery import Plugins
from engine.executor import resolve_model, start_executors
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.chat_template import ChatTemplate, check_variables, load_chat_template
from engine.inputs.context_limit import ContextLimit
from engine.inputs.errors import RequestError, needs_tokenizer
from engine.inputs.infill import Infill
from engine.inputs.sampling_defaults import SamplingDefaults
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.added_tokens import INFILL_TOKENS
from engine.models.lora.peft_files import adapter_paths
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError
from engine.runtime.loop import EngineThread
from engine.runtime.router import Router
from engine.runtime.stats import Latencies
from engine.runtime.trace import write_traces
from engine.scheduler import Scheduler, choose_speculation


class LoadedModel:
    """`admission` makes requests and `router` runs them, until it is closed or this is dropped."""

    def __init__(self, config: Config, plugins: Plugins | None) -> None:
        self.sampling_defaults = defaults = SamplingDefaults.read(config)
        check_variables(config.default_chat_template_kwargs or {}, "default_chat_template_kwargs")
        model = resolve_model(config, plugins)
        if model.awaits_download:
            check_small_files(defaults, model.checkpoints[0])
        executors = start_executors(model)
        executor, asked = executors[0], config.max_model_len
        try:
            self.config = config = executor.config
            self.selection = model.selection
            self.capacity = executor.capacity
            self.notes = executor.notes
            self.adapters = list(adapter_paths(config))
            self.checkpoint = checkpoint = executor.checkpoint
            self.vocab_size = model_spec(checkpoint).vocab_size
            self.tokenizer: ModelTokenizer | None = None
            self.chat_template: ChatTemplate | None = None
            if not config.skip_tokenizer_init:
                self.tokenizer = ModelTokenizer(checkpoint)
                self.chat_template = load_chat_template(
                    checkpoint, self.tokenizer.named_tokens, config.chat_template
                )
            schedulers = [
                Scheduler.from_config(config, e.capacity, e.submit, e.submit_early)
                for e in executors
            ]
            if model_spec(checkpoint).task == "generate":
                self.notes["speculation"] = choose_speculation(config, self.capacity)[1]
            self.max_model_len = min(scheduler.max_model_len for scheduler in schedulers)
            block_bytes = executor.block_bytes
            longest = min(model_spec(each).context for each in model.checkpoints)
            limit = ContextLimit(self.max_model_len, longest, asked, self.capacity, block_bytes)
            self.admission = Admission(checkpoint, self.tokenizer, limit, config, defaults)
            if defaults.values or not defaults.from_model:
                values = self.admission.defaults.items()
                self.notes["sampling"] = ", ".join(f"{name} {value}" for name, value in values)
            self._infill = None
            if self.tokenizer:
                declared = checkpoint.read_json("tokenizer_config.json").get(INFILL_TOKENS, {})
                self._infill = Infill(self.tokenizer, declared)
            self._chat_prompts = None
            if self.tokenizer and self.chat_template:
                images = self.admission.images is not None
                self._chat_prompts = ChatPrompts(
                    self.chat_template, self.tokenizer, images, config.default_chat_template_kwargs
                )
        except BaseException:
            for executor in executors:
                executor.close()
            raise
        self.latencies = Latencies()
        copies = zip(schedulers, executors, strict=True)
        self.router = Router([EngineThread(*copy, self.latencies) for copy in copies])
        self._operating = threading.Lock()  # Held to sleep, wake, and start or stop a profile.
        self._profiling = False
        weakref.finalize(self, self.router.close)  # Also runs when the interpreter exits.
        for topic, note in self.notes.items():
            logging.getLogger("engine").info("%s: %s", topic, note)

    def chat_prompts(self) -> ChatPrompts:
        self.admission.require("generate")
        if self.tokenizer is None:
            raise needs_tokenizer("messages")
        if self._chat_prompts is None:
            raise RequestError(
                "The model has no chat template. Give one with --chat-template, or send a plain "
                "prompt.",
                "messages",
            )
        return self._chat_prompts

    def infill(self) -> Infill:
        self.admission.require("generate")
        if self._infill is None:
            raise needs_tokenizer("suffix")
        return self._infill

    def sleep(self, level: int) -> None:
        if level not in (1, 2) or isinstance(level, bool):
            raise RequestError(f"`level` must be 1 or 2, not {level!r}.", "level")
        with self._operating:
            self.router.everywhere(lambda engine: engine.sleep(level))

    def wake_up(self) -> None:
        with self._operating:
            self.router.everywhere(EngineThread.wake_up)

    def is_sleeping(self) -> bool:
        return self.router.asleep

    def start_profile(self) -> None:
        if self.config.profile_dir is None:
            raise EngineError("A profile needs a folder to go to. Start with --profile-dir.")
        with self._operating:
            if self._profiling:
                raise EngineError("A profile is being taken already. Stop it first.")
            try:
                self.router.everywhere(lambda engine: engine.call("start_profile"))
            except EngineError:
                with suppress(EngineError):  # Other copies have begun, and would never end.
                    self.router.everywhere(lambda engine: engine.call("stop_profile"))
                raise
            self._profiling = True

    def stop_profile(self) -> str:
        with self._operating:
            if not self._profiling or self.config.profile_dir is None:
                raise EngineError("No profile is being taken. Start one first.")
            self._profiling = False
            copies = self.router.everywhere(lambda engine: engine.call("stop_profile"))
        return write_traces(self.config.profile_dir, [spans for copy in copies for spans in copy])
