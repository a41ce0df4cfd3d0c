from engine.models.decoder_families import *  # noqa: F403
