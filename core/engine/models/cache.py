from engine.models.step.layer_cache import *  # noqa: F403
