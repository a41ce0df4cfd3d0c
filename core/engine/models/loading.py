from engine.models.weights.loading import *  # noqa: F403
