from engine.models.checkpoints.reader import *  # noqa: F403
