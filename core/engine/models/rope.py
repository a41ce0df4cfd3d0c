from engine.models.decoder_families.rope import *  # noqa: F403
