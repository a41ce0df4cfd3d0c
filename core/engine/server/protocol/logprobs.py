"""Log-probabilities as OpenAI's chats give them, and others after those."""

from collections.abc import Sequence

from engine.api import Logprob
from engine.server.protocol.json_text import Json

Scores = dict[int, Logprob]  # The token itself first, then the likeliest.

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def finite(score: Logprob) -> float:
    return max(score.logprob, _IMPOSSIBLE)


def token_text(token: int, raw: bytes | None) -> str:
    if raw is None:
        return f"token_id:{token}"
    try:
        return raw.decode()
    except UnicodeDecodeError:  # Part of a character, spelt as OpenAI spells it.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def likeliest(scores: Scores) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: item[1].rank or len(scores) + 1)


def _entry(token: int, score: Logprob) -> Json:
    raw = score.bytes
    return {"token": token_text(token, raw), "logprob": finite(score), "bytes": list(raw or b"")}


def chat_logprobs(positions: Sequence[Scores], top: int) -> list[Json]:
    return [
        _entry(*next(iter(scores.items())))
        | {"top_logprobs": [_entry(*item) for item in likeliest(scores)[:top]]}
        for scores in positions
    ]
