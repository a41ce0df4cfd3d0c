from engine.models.weights.formats import *  # noqa: F403
