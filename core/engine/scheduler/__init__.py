"""Decides what each step computes. It deals in token ids and NumPy arrays, and needs no torch."""

from engine.scheduler.sampling import Sampling
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Constraint, FinishReason, ImageSpan, Scored, Sequence
from engine.scheduler.speculation import choose_speculation

__all__ = [
    "Constraint",
    "FinishReason",
    "ImageSpan",
    "Sampling",
    "Scheduler",
    "Scored",
    "Sequence",
    "choose_speculation",
]
