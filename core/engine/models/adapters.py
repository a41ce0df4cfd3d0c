from engine.models.lora_adapters.peft_files import *  # noqa: F403
