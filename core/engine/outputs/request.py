"""A request in progress. The engine thread adds to it, and its consumer reads it at leisure."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.grammar.constraints import ConstraintSpec
from engine.inputs.params import RequestOutputKind, SamplingParams
from engine.inputs.tokenizer import ModelTokenizer
from engine.outputs.detokenizer import Detokenizer
from engine.outputs.results import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from engine.plugin import EngineError
from engine.scheduler import FinishReason, Scored, Sequence


@dataclass(eq=False)
class Request:
    """No lock is needed: lists only grow, and a field that announces others is written last."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    tokenizer: ModelTokenizer | None
    choices: list["Choice"]
    arrival: float = field(default_factory=time.monotonic)
    constraint: ConstraintSpec | None = None
    error: EngineError | None = None
    on_news: Callable[[], None] = lambda: None  # For the consumer to set, and to call.

    def __post_init__(self) -> None:
        self.seqs = [choice.seq for choice in self.choices]
        self.unfinished = len(self.choices)
        self.streamed = self.params.output_kind != RequestOutputKind.FINAL_ONLY
        self._queued = time.monotonic()
        self._arrival_time = time.time() - (self._queued - self.arrival)

    def is_finished(self) -> bool:
        """For a request that is of use only whole. Raises its error."""
        reason = self.choices[0].finish_reason
        if self.error is not None:
            raise self.error
        if reason == "abort":
            raise EngineError("The request was aborted.")
        return reason is not None

    def metrics(self) -> RequestMetrics:
        """For when it has finished."""
        begun = [choice for choice in self.choices if choice.pieces]
        first = min((choice.first_token_time for choice in begun), default=None)
        admitted = (choice.seq.admitted_at for choice in self.choices)
        return RequestMetrics(
            arrival_time=self._arrival_time,
            queued_ts=self._queued,
            scheduled_ts=min(filter(None, admitted), default=None),
            first_token_ts=first,
            last_token_ts=max((choice.last_token_time for choice in begun), default=None),
            first_token_latency=None if first is None else first - self.arrival,
            num_generation_tokens=sum(len(choice.pieces) for choice in begun),
        )


class Choice:
    """A sequence and its text. It points to no request, so a finished one is freed at once."""

    def __init__(
        self,
        seq: Sequence,
        params: SamplingParams,
        tokenizer: ModelTokenizer | None,
        *,
        continues: bool = True,
    ) -> None:
        """A text that `continues` another keeps the space that its first token starts with."""
        self.seq = seq
        self.pieces: list[str] = []  # One for each token; it announces the token and its logprobs.
        self.stop_reason: str | int | None = None
        self.stopped = False  # By a stop string.
        self.finish_reason: FinishReason | None = None
        self.first_token_time = self.last_token_time = 0.0
        self._params = params
        self._hidden = tokenizer.special_ids if tokenizer and params.skip_special_tokens else ()
        self._detokenizer = None
        if tokenizer:
            self._detokenizer = Detokenizer(
                tokenizer.stream(continues=continues),
                params.stop or (),
                params.include_stop_str_in_output,
            )

    def detokenize(self) -> None:
        """Turn the sequence's new tokens into text, as far as a stop string."""
        seq = self.seq
        while not self.stopped and (at := seq.prompt_len + len(self.pieces)) < len(seq.tokens):
            last = at + 1 == len(seq.tokens)  # A step may have given it several.
            self.pieces.append(self._text_of(seq.tokens[at], seq.finish_reason if last else None))

    def _text_of(self, token: int, reason: FinishReason | None) -> str:
        params, hidden = self._params, token in self._hidden
        if reason == "stop" and token in self.seq.sampling.stop_token_ids:
            hidden = hidden or not params.include_stop_str_in_output
            self.stop_reason = token if token in (params.stop_token_ids or ()) else None
        if self._detokenizer is None:
            return ""
        text = self._detokenizer.feed(
            None if hidden else token,
            last=reason is not None,
            may_stop=len(self.pieces) >= params.min_tokens,
        )
        if self._detokenizer.stopped_by is not None:
            self.stop_reason, self.stopped = self._detokenizer.stopped_by, True
        return text


class OutputReader:
    """Makes outputs from a request, on the consumer's thread, and remembers what it has given."""

    def __init__(self, request: Request, kind: RequestOutputKind) -> None:
        self._request = request
        self._kind = kind
        self._given = [(0, False)] * len(request.choices)  # Tokens, and the finish reason.
        self._totals = [0.0] * len(request.choices)
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in request.choices]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self.finished = False

    def read(self) -> RequestOutput | None:
        """The next output, or None if there is no news. Raises the request's error."""
        request, delta = self._request, self._kind == RequestOutputKind.DELTA
        # A finish reason is read before what it announces.
        states = [(choice.finish_reason, len(choice.pieces)) for choice in request.choices]
        if request.error is not None:
            raise request.error
        progress = [(count, reason is not None) for reason, count in states]
        finished = all(done for _, done in progress)
        if progress == self._given or (self._kind == RequestOutputKind.FINAL_ONLY and not finished):
            return None
        scoring = request.params.prompt_logprobs is not None and self._prompt_logprobs is None
        if scoring:
            if progress[0] == (0, False):  # The first choice scores the prompt, and is not done.
                return None
            self._prompt_logprobs = [None, *self._tables(request.choices[0].seq.prompt_logprobs)]
        outputs = [
            self._completion(index, count, reason, delta)
            for index, (reason, count) in enumerate(states)
            if not delta or progress[index] != self._given[index]
        ]
        self._given, self.finished = progress, finished
        return RequestOutput(
            request_id=request.request_id,
            prompt=request.prompt,
            prompt_token_ids=request.prompt_token_ids,
            prompt_logprobs=self._prompt_logprobs if scoring or not delta else None,
            outputs=outputs,
            finished=finished,
            num_cached_tokens=request.choices[0].seq.cached_tokens or 0,
            metrics=request.metrics() if finished else None,
        )

    def _completion(
        self, index: int, count: int, reason: FinishReason | None, delta: bool
    ) -> CompletionOutput:
        assert reason != "error"
        choice, given = self._request.choices[index], self._given[index][0]
        seq, start = choice.seq, given if delta else 0
        logprobs = total = None
        if seq.sampling.logprobs is not None:
            fresh = seq.logprobs[given:count]
            logprobs = self._tables(fresh)
            total = self._totals[index] = sum((s.logprob for s in fresh), self._totals[index])
            if not delta:
                logprobs = self._logprobs[index] = self._logprobs[index] + logprobs
        return CompletionOutput(
            index=index,
            text="".join(choice.pieces[start:count]),
            token_ids=seq.tokens[seq.prompt_len + start : seq.prompt_len + count],
            logprobs=logprobs,
            cumulative_logprob=total,
            finish_reason=reason,
            stop_reason=choice.stop_reason if reason else None,
        )

    def _tables(self, positions: list[Scored]) -> list[dict[int, Logprob]]:
        tables = []
        for scored in positions:
            table = {scored.token: self._logprob(scored.token, scored.logprob, None)}
            for rank, token in enumerate(scored.top_ids):
                table[token] = self._logprob(token, scored.top_logprobs[rank], rank + 1)
            tables.append(table)
        return tables

    def _logprob(self, token: int, value: float, rank: int | None) -> Logprob:
        tokenizer = self._request.tokenizer
        raw = tokenizer.token_bytes(token) if tokenizer else None
        text = None if raw is None else raw.decode(errors="replace")
        return Logprob(logprob=value, rank=rank, decoded_token=text, bytes=raw)
