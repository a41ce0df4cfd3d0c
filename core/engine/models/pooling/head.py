from engine.models.pooling.spec import *  # noqa: F403
