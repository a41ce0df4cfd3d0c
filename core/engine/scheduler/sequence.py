"""One stream of tokens, from its prompt to its end."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, Protocol

from numpy import ndarray

from engine.plugin import EngineError
from engine.plugin.plan import SHORT_ROPE
from engine.scheduler.block_pool import block_hash, root_hash
from engine.scheduler.sampling import LogitEditor, Sampling, mix, uniform

FinishReason = Literal["stop", "length", "abort", "error"]


class Scored(NamedTuple):
    """A token's logprob, and the likeliest tokens at its position."""

    token: int
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class ImageSpan(NamedTuple):
    """The run of a prompt's tokens that stands for one input of the vision encoder."""

    start: int
    length: int
    digest: bytes
    pixels: ndarray
    whole: bool = False
    """Its tokens see each other, so neither a step nor a prefix hit may end among them."""


def stretch(values: ndarray, start: int, stop: int) -> ndarray:
    """A token input at these positions, which may lie past its end."""
    return values.take(range(start, stop), mode="clip")


class Constraint(Protocol):
    """Limits which tokens may come next. An `EngineError` from it fails its sequence."""

    mask: ndarray
    """A row of `TokenMasks.bits`."""

    def advance(self, token: int) -> bool:
        """Take a token and start to renew `mask`. True if no more may follow."""

    def ready(self) -> bool:
        """Whether `mask` has been renewed. It may wait, but only for a moment."""


class Sequence:
    """Anyone may read the results. The scheduler alone writes to a sequence once it is added."""

    def __init__(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        *,
        cache_salt: str = "",
        constraint: Constraint | None = None,
        token_inputs: Mapping[str, int | ndarray] | None = None,
        images: Iterable[ImageSpan] = (),
        pooling: bool = False,
    ) -> None:
        """A token input is a constant, or an int32 array whose last value holds from there on.
        With `pooling`, the result is the model's output at the prompt's last token."""
        self.tokens = list(prompt)
        self.prompt_len = len(self.tokens)
        self.sampling = sampling
        self.constraint = constraint
        self.token_inputs = token_inputs or {}
        self.images = tuple(images)
        self.pooling = pooling
        # Those of one request are given the same. The scheduler shares its budget between groups.
        self.group = object()
        edited = sampling.penalises or sampling.logit_bias or sampling.min_tokens
        self.editor = LogitEditor(sampling, self.tokens) if edited else None
        self.random_key = mix(sampling.seed, 0)  # So that neighbouring seeds are unrelated.
        self.filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        # Its edits or mask cannot be planned until the token before them is known.
        self.needs_last_token = sampling.penalises or constraint is not None
        self.runs_ahead = True  # Whether the model may be started on that token before then.
        scored = sampling.logprobs is not None or sampling.prompt_logprobs is not None
        self._plain_draws = not (sampling.temperature or scored or edited or constraint)
        self._note_extras()

        # Results.
        self.logprobs: list[Scored] = []
        self.prompt_logprobs: list[Scored] = []  # From the prompt's second token on.
        self.pooled: ndarray | None = None
        self.cached_tokens: int | None = None  # Set on first admission.
        self.admitted_at: float | None = None  # Likewise, from `time.monotonic()`.
        self.finish_reason: FinishReason | None = None
        self.error: EngineError | None = None

        # Progress. It counts what has been planned, whether or not that has run yet.
        self.computed = 0  # Positions that have KV.
        # Positions that will ever need KV.
        self.end = self.prompt_len + (0 if pooling else sampling.max_tokens - 1)
        # The first position whose logits are still wanted.
        self.first_row = 0 if sampling.prompt_logprobs is not None else self.prompt_len - 1
        self.switch = self.end  # Positions that it may compute before it must start again.
        self.rows_in_flight = 0
        self.last_row = 0  # Its last logit row in the latest plan.
        self.table_row = 0
        self.blocks: list[dict[int, int]] = []  # For each table, the blocks it holds, by index.
        self.room = 0  # Positions that its tables reach.
        self.cached_blocks = 0  # How far the prefix cache has been told about them.
        self.mark = -1  # Where in its prompt a step is to end, so that the state there is cached.
        self._hashes = [root_hash(cache_salt)]
        self._inner_hashes: dict[int, bytes] = {}  # By length, of prefixes that end inside a block.

        # Speculation.
        self.proposal: list[int] = []  # Guesses that a step in flight is checking.
        self.acceptance: float | None = None  # An estimate of a guess's chance.
        self.draft_lag = 0  # Computed positions that lack the draft model's KV.
        self.lookup_text = ""  # Its tokens as characters, for n-gram lookup.

    @property
    def output_ids(self) -> list[int]:
        return self.tokens[self.prompt_len :]

    @property
    def prefill_end(self) -> int:
        """How far it is computed from tokens that are known, when it is admitted."""
        return min(len(self.tokens), self.end)

    def hash_of(self, block: int, block_size: int) -> bytes:
        """The hash of a block whose tokens are all known."""
        hashes = self._hashes
        for start in range((len(hashes) - 1) * block_size, (block + 1) * block_size, block_size):
            stop = start + block_size
            extras = self._extras(start, stop) if self.has_extras else b""
            hashes.append(block_hash(hashes[-1], self.tokens[start:stop], extras))
        return hashes[block + 1]

    def hash_at(self, length: int, block_size: int) -> bytes:
        """The hash of so many of its tokens."""
        start = length - length % block_size
        parent = self.hash_of(start // block_size - 1, block_size)
        if start < length and length not in self._inner_hashes:
            extras = self._extras(start, length)
            self._inner_hashes[length] = block_hash(parent, self.tokens[start:length], extras)
        return self._inner_hashes.get(length, parent)

    def choose_rope(self, switch: int) -> None:
        """Set it on its side of `Capacity.rope_switch`. It must hold no blocks."""
        short = len(self.tokens) <= switch
        self.switch = switch if short else self.end
        if short != (SHORT_ROPE in self.token_inputs):
            others = {name: v for name, v in self.token_inputs.items() if name != SHORT_ROPE}
            self.token_inputs = others | {SHORT_ROPE: 1} if short else others
            del self._hashes[1:]
            self._inner_hashes.clear()
            self._note_extras()

    def images_in(self, start: int, stop: int) -> list[ImageSpan]:
        return [each for each in self.images if start - each.length < each.start < stop]

    def cut(self, stop: int) -> int:
        """The last position up to `stop` that splits no whole image."""
        return next((each.start for each in self.images_in(stop, stop) if each.whole), stop)

    def draw(self, position: int) -> tuple[float | ndarray, ...]:
        """The row of `StepPlan.sampling` that draws the token at a position."""
        return *self.filters, uniform(self.random_key, position)

    def rewind(self) -> None:
        """Forget what was planned: it will never run, and the KV is gone."""
        scored = len(self.prompt_logprobs)
        scoring = self.sampling.prompt_logprobs is not None and scored < self.prompt_len - 1
        self.first_row = scored if scoring else len(self.tokens) - 1
        self.computed = self.rows_in_flight = 0
        self.blocks, self.proposal = [], []

    def append(self, token: int) -> FinishReason | None:
        """Take a sampled token, and say whether that is the end."""
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            return "stop"
        if self.constraint is not None:
            try:
                if self.constraint.advance(token):
                    return "stop"
            except EngineError as error:
                self.error = error
                return "error"
        if self.editor is not None:
            self.editor.observe(token)
        return "length" if len(self.tokens) > self.end else None

    def _note_extras(self) -> None:
        self.has_extras = bool(self.token_inputs or self.images)
        # Whether a plan needs nothing of it but its tokens and blocks.
        self.plain = self._plain_draws and not self.has_extras

    def _extras(self, start: int, stop: int) -> bytes:
        """All but the tokens that the KV of these positions depends on."""
        parts: list[object] = [
            (each.start, each.length, each.digest) for each in self.images_in(start, stop)
        ]
        for name, values in sorted(self.token_inputs.items()):
            part = (
                stretch(values, start, stop).tolist() if isinstance(values, ndarray) else [values]
            )
            if any(part):
                parts.append((name, isinstance(values, ndarray), part))
        return repr(parts).encode() if parts else b""
