from engine.models.step.decoder import *  # noqa: F403
