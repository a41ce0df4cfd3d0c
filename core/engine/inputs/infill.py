"""Fill-in-the-middle: a prompt that asks for the text between a prefix and a suffix."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from engine.inputs.control_tokens import Quoter, control_tokens
from engine.inputs.errors import RequestError
from engine.inputs.tokenizer import ModelTokenizer

_ROLES = ("prefix", "suffix", "middle")
_BAR, _SPACE = "\uff5c", "\u2581"
# The tokens of each family of code models, in the order of `_ROLES`.
_FAMILIES = (
    *(
        tuple(pattern.format(role) for role in _ROLES)
        for pattern in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>", "<|{}|>")
    ),
    tuple(f"<{_BAR}fim{_SPACE}{word}{_BAR}>" for word in ("begin", "hole", "end")),
    *((f"{lead}<PRE>", f"{lead}<SUF>", f"{lead}<MID>") for lead in (_SPACE, "")),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
)
_SUFFIX_FIRST = "[PREFIX]"  # Codestral reads the suffix, then the prefix, and goes on from there.
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_REPOSITORIES = ("<|repo_name|>", "<repo_name>", "<reponame>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<EOT>", f"{_SPACE}<EOT>")


class Infill:
    """It may be used from any thread. The tokens are looked for when they are first needed."""

    def __init__(self, tokenizer: ModelTokenizer, declared: Mapping[str, str]) -> None:
        """`declared` has the tokens that a GGUF file names, by role."""
        self._tokenizer = tokenizer
        self._declared = declared

    def prompt(self, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()) -> str:
        """`files` are the names and texts of others to show first. All of it stays plain text."""
        if self._markers is None:
            raise RequestError(
                "The model has no fill-in-the-middle tokens, so it cannot write towards a suffix. "
                "Send only a `prompt` to /v1/completions, or serve a code model such as "
                "Qwen2.5-Coder.",
                "suffix",
            )
        before, after, middle = self._markers
        head, tail = before + self._quote(prefix), after + self._quote(suffix)
        gap = tail + head if before == _SUFFIX_FIRST else head + tail + middle
        return self._context(files) + gap if files else gap

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """Besides EOS, a model ends the middle by padding it, or by starting another file."""
        declared = self._declared.values()
        texts = {*(self._markers or ()), *declared, *_FILE_SEPARATORS, *_REPOSITORIES, *_ENDS}
        return sorted(id for id, text in self._tokenizer.added_tokens.items() if text in texts)

    def _context(self, files: Sequence[tuple[str, str]]) -> str:
        separator = self._first(self._declared.get("file"), *_FILE_SEPARATORS)
        if separator is None:
            return self._quote("".join(f"{text}\n\n" for _, text in files))
        repository = self._first(self._declared.get("repository"), *_REPOSITORIES)
        listed = (separator + self._quote(f"{name}\n{text}") for name, text in files)
        opening = f"{repository}project\n" if repository else ""
        return f"{opening}{''.join(listed)}{separator}untitled\n"

    @cached_property
    def _markers(self) -> tuple[str, ...] | None:
        declared = tuple(self._declared.get(role, "") for role in _ROLES)
        return next((each for each in (declared, *_FAMILIES) if all(map(self._has, each))), None)

    @cached_property
    def _quote(self) -> Callable[[str], str]:
        own = {id: self._tokenizer.added_tokens[id] for id in self.stop_token_ids}
        return Quoter(self._tokenizer, control_tokens(self._tokenizer, "") | own)

    def _first(self, *texts: str | None) -> str | None:
        return next((text for text in texts if text and self._has(text)), None)

    def _has(self, text: str) -> bool:
        """Whether this text in a prompt becomes one added token."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return len(ids) == 1 and self._tokenizer.added_tokens.get(ids[0]) == text
