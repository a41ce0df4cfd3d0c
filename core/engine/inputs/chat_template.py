"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.inputs.errors import RequestError, check_unicode
from engine.inputs.messages import Chat, parts_of
from engine.plugin import EngineError

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint

_END_MARK = "END_OF_THE_FINAL_MESSAGE "  # Its space shows whether the template trims.
_RESERVED = {"messages", "tools", "add_generation_prompt"}


class ChatTemplate:
    """A model's template and, if it has one, its separate template for requests with tools."""

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], tool_source: str | None = None
    ) -> None:
        from jinja2 import TemplateSyntaxError

        from engine.inputs.jinja_sandbox import SandboxedTemplate

        self._named_tokens = named_tokens
        self.source = tool_source or source
        """The text of the template that requests with tools get."""
        try:
            self._plain = SandboxedTemplate(source)
            self._with_tools = SandboxedTemplate(tool_source) if tool_source else self._plain
        except TemplateSyntaxError as error:
            raise EngineError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Mend it, or give another file with --chat-template."
            ) from error
        self.variables = self._plain.variables | self._with_tools.variables
        self.supports_tools = "tools" in self._with_tools.variables
        self.takes_parts = "'image'" in source or '"image"' in source
        self.every_source = source + (tool_source or "")
        self.removed = list(dict.fromkeys(self._plain.removed + self._with_tools.removed))
        """What it may cut out of a message's text."""

    def render(
        self,
        chat: Chat,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        as_parts: bool = False,
    ) -> str:
        """With `continue_final_message`, the text ends inside the last message. With `as_parts`,
        the template gets every content as a list of parts."""
        if continue_final_message:
            chat = [*chat[:-1], _with_end_mark(chat[-1])]
        if as_parts:
            chat = [m | {"content": parts_of(m["content"])} if "content" in m else m for m in chat]
        extra = chat_template_kwargs or {}
        if not isinstance(extra, Mapping):
            raise RequestError("`chat_template_kwargs` must be a mapping.", "chat_template_kwargs")
        check_variables(extra, "chat_template_kwargs")
        if tools and not self.supports_tools:
            raise RequestError(
                "The chat template has no place for tools. Describe them in a message, or give "
                "another template with --chat-template.",
                "tools",
            )
        variables = {"documents": None, **self._named_tokens, **extra}
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        template = self._with_tools if tools else self._plain
        try:
            text = template.render(variables | {"messages": chat, "tools": tools or None})
        except Exception as error:  # A template can raise anything.
            reason = str(error).encode(errors="replace").decode()
            raise RequestError(
                f"The chat template refused these messages: {reason}", "messages"
            ) from error
        check_unicode(text, "messages")
        return _cut_at_mark(text) if continue_final_message else text


def check_variables(variables: Mapping[str, Any], param: str) -> None:
    if clash := _RESERVED.intersection(variables):
        raise RequestError(
            f"`{param}` cannot set `{min(clash)}`; it is an argument of its own.", param
        )


def load_chat_template(
    checkpoint: Checkpoint, named_tokens: Mapping[str, str], override: str | None
) -> ChatTemplate | None:
    """The user's file, else the model's template files, else its tokenizer_config.json's."""
    if override is not None:
        source = _read(Path(override).expanduser()).lstrip()
        # Blank lines before the first tag and after the last are the editor's, not the prompt's.
        trimmed = source.rstrip()
        return ChatTemplate(trimmed if trimmed.endswith("}") else source, named_tokens)
    files = {
        "default": checkpoint.folder / "chat_template.jinja",
        "tool_use": checkpoint.folder / "additional_chat_templates" / "tool_use.jinja",
    }
    sources = {name: _read(file) for name, file in files.items() if file.exists()}
    if not sources:
        places = map(checkpoint.read_json, ("chat_template.json", "tokenizer_config.json"))
        stored = next(filter(None, (place.get("chat_template") for place in places)), None)
        if isinstance(stored, list):
            sources = dict(map(_named_template, stored))
        elif isinstance(stored, str):
            sources = {"default": stored}
    if "default" not in sources:
        return None
    return ChatTemplate(sources["default"], named_tokens, sources.get("tool_use"))


def _named_template(entry: object) -> tuple[str, str]:
    match entry:
        case {"name": str(name), "template": str(source)}:
            return name, source
    raise EngineError(
        "Each entry of `chat_template` in tokenizer_config.json needs a name and a template. "
        "Mend the file, or give a template with --chat-template."
    )


def _read(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise EngineError(
            f"The chat template cannot be read ({error}). --chat-template takes the path of a "
            "Jinja file saved as UTF-8."
        ) from error
    if "messages" not in source:
        raise EngineError(f"{path} never uses `messages`, so it is not a chat template.")
    return source


def _with_end_mark(message: dict[str, Any]) -> dict[str, Any]:
    match message.get("content"):
        case str(text):
            return message | {"content": text + _END_MARK}
        case [*parts, {"text": str(text)} as last]:
            return message | {"content": [*parts, {**last, "text": text + _END_MARK}]}
    raise RequestError("The final message has no text to continue.", "messages")


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise RequestError(
            "The chat template drops the final message's text, so it cannot be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
