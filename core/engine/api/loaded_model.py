"""A model that has been started: what stands behind an `LLM` or an `AsyncLLM`."""

import logging
import weakref
from dataclasses import replace

from engine.api.processor import InputProcessor, check_small_files
from engine.discovery import Plugins
from engine.executor import ResolvedModel, resolve_model
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.chat_template import ChatTemplate, check_variables, load_chat_template
from engine.inputs.context_limit import ContextLimit
from engine.inputs.errors import RequestError, needs_tokenizer
from engine.inputs.infill import Infill
from engine.inputs.sampling_defaults import SamplingDefaults
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.added_tokens import INFILL_TOKENS
from engine.models.families.vision import why_text_only
from engine.models.lora.peft_files import adapter_paths
from engine.models.registry import architecture, model_spec
from engine.plugin import Config
from engine.runtime.client import EngineClient
from engine.runtime.loop_process import Sharing


class LoadedModel:
    """`processor` makes requests and `client` runs them, until it is closed or this is dropped."""

    def __init__(
        self,
        config: Config,
        plugins: Plugins | None,
        serving: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        """`serving`: this process will also answer HTTP. `sharing`: it has other models too."""
        self.sampling_defaults = SamplingDefaults.read(config)
        check_variables(config.default_chat_template_kwargs or {}, "default_chat_template_kwargs")
        model = resolve_model(config, plugins)
        if model.awaits_download:
            check_small_files(self.sampling_defaults, model.checkpoints[0])
        self.selection, mode = model.selection, model.config.loop_mode
        if sharing:
            mode = "process"
        elif mode == "auto":
            mode = model.selection.platform.loop_mode if serving else "thread"
        self.client = EngineClient(model, (sharing or Sharing()) if mode == "process" else None)
        weakref.finalize(self, self.client.close)  # Also runs when the interpreter exits.
        try:
            self._load_inputs(model, config.max_model_len)
        except BaseException:
            self.client.close()
            raise
        if mode == "process":
            self.notes["loop"] = "in a process of its own"
        for topic, note in self.notes.items():
            logging.getLogger("engine").info("%s: %s", topic, note)

    def _load_inputs(self, model: ResolvedModel, asked_length: int | None) -> None:
        self.capacity, block_bytes, self.max_model_len, self.notes = self.client.report
        served = self.capacity.limits.max_model_len
        self.config = config = replace(model.config, max_model_len=served)
        self.adapters = list(adapter_paths(config))
        self.checkpoint = checkpoint = model.downloaded_checkpoint()
        self.vocab_size = model_spec(checkpoint).vocab_size
        longest = min(model_spec(each).context for each in model.checkpoints)
        limit = ContextLimit(self.max_model_len, longest, asked_length, self.capacity, block_bytes)
        self.tokenizer = tokenizer = (
            None if config.skip_tokenizer_init else ModelTokenizer(checkpoint)
        )
        defaults = self.sampling_defaults
        self.processor = InputProcessor(checkpoint, tokenizer, limit, config, defaults)
        if defaults.values or not defaults.from_model:
            values = self.processor.defaults.items()
            self.notes["sampling"] = ", ".join(f"{name} {value}" for name, value in values)
        if why := why_text_only(checkpoint, architecture(checkpoint.hf_config)):
            self.notes["images"] = f"none, since {why}"
        self.chat_template: ChatTemplate | None = None
        self._infill: Infill | None = None
        self._chat_prompts: ChatPrompts | None = None
        if tokenizer is None:
            return
        declared = checkpoint.read_json("tokenizer_config.json").get(INFILL_TOKENS, {})
        self._infill = Infill(tokenizer, declared)
        if template := load_chat_template(checkpoint, tokenizer.named_tokens, config.chat_template):
            images = self.processor.images is not None
            variables = config.default_chat_template_kwargs
            self.chat_template = template
            self._chat_prompts = ChatPrompts(template, tokenizer, images, variables)

    def chat_prompts(self) -> ChatPrompts:
        self.processor.require("generate")
        if self.tokenizer is None:
            raise needs_tokenizer("messages")
        if self._chat_prompts is None:
            raise RequestError(
                "The model has no chat template. Give one with --chat-template, or send a plain "
                "prompt. If its makers ship only code for chats, as DeepSeek does, llama.cpp has a "
                "template in models/templates.",
                "messages",
            )
        return self._chat_prompts

    def infill(self) -> Infill:
        self.processor.require("generate")
        if self._infill is None:
            raise needs_tokenizer("suffix")
        return self._infill
