"""What the scheduler has done since start-up."""

from dataclasses import dataclass


@dataclass(slots=True)
class Counts:
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    """How often a sequence's step had proposed tokens to check."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    saved_blocks: int = 0
    restored_blocks: int = 0
    disk_saved_blocks: int = 0
    disk_restored_blocks: int = 0
