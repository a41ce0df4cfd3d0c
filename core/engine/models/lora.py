from engine.models.lora_adapters.attaching import *  # noqa: F403
