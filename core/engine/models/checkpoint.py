from engine.models.checkpoints.checkpoint import *  # noqa: F403
from engine.models.checkpoints.finding import find_checkpoint as find_checkpoint
