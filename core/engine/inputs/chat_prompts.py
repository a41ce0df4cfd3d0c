"""From a conversation to a prompt that has all of its text, and no structure but the template's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

from engine.inputs.chat_template import ChatTemplate
from engine.inputs.control_tokens import (
    Quoter,
    control_tokens,
    not_for_replies,
    with_quotes_restored,
)
from engine.inputs.errors import RequestError
from engine.inputs.message_rewrites import (
    EXAMPLE_TOOL,
    REWRITES,
    Rewrite,
    WriteCalls,
    calls_as_text,
    calls_in_content,
    example,
    tools_as_text,
)
from engine.inputs.messages import Chat, Message, StandIns, images_in, plain_messages
from engine.inputs.tokenizer import ModelTokenizer

Render = Callable[[Chat], str]

_WRITTEN_BY_THE_MODEL = ("content", "reasoning", "reasoning_content", "thinking")


class ChatPrompts:
    """It may be used from any thread. The template is studied when it is first needed."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: ModelTokenizer,
        images: bool,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`images` says that the model reads them. `defaults` lie under `chat_template_kwargs`."""
        self._defaults = defaults or {}
        self._template = template
        self._tokenizer = tokenizer
        self._images = images
        # One that also takes a string may want nothing else in a tool's result.
        plain = [{"role": "user", "content": "Hello"}]
        self._as_parts = (
            images and template.takes_parts and _lost(plain, [], template.render) != set()
        )
        self._needs = cache(self._find_needs)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        generic_tools: bool = False,
        write_calls: WriteCalls | None = None,
    ) -> dict[str, Any]:
        """With `generic_tools`, the template sees tools, calls and results only as text. With
        `write_calls`, it sees the calls alone as text."""
        chat, images = list(map(self._quoted, plain_messages(messages))), images_in(messages)
        if images and not (self._images and self._template.takes_parts):
            cause = "chat template has no place for images"
            cause = cause if self._images else "model reads text only"
            raise RequestError(f"The {cause}. Leave the images out.", "messages")
        tools, steps = self._quote(tools), _first_steps(write_calls)
        if generic_tools:
            steps = [calls_as_text, *([partial(tools_as_text, tools=tools)] if tools else [])]
            tools = None
        if isinstance(chat_template_kwargs, Mapping | None):  # The template refuses any other.
            chat_template_kwargs = {**self._defaults, **(chat_template_kwargs or {})}
        render = partial(
            self._template.render,
            tools=tools,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            chat_template_kwargs=self._quote(chat_template_kwargs),
            as_parts=self._as_parts,
        )
        if _lost(chat, steps, render) != set():
            more = [*steps, *(each.apply for each in self._needs(bool(tools), write_calls))]
            if lost := _lost(chat, more, render):
                raise RequestError(
                    f"The chat template would leave out message {min(lost)}, whose role is "
                    f"{chat[min(lost)]['role']!a:.40}. Give it another role or place, or give "
                    "another template with --chat-template.",
                    "messages",
                )
            if lost is not None:  # Else the template's own refusal says what is wrong.
                steps = more
        text = render(_after(steps, chat), continue_final_message=continue_final_message)
        prompt = {
            "prompt": with_quotes_restored(text),
            "add_special_tokens": False,
            "new_turn": not continue_final_message,
        }
        return prompt | {"multi_modal_data": {"image": images}} if images else prompt

    def _quoted(self, message: dict[str, Any]) -> dict[str, Any]:
        own = _WRITTEN_BY_THE_MODEL if message["role"] == "assistant" else ()
        return {
            key: self._quote_reply(value) if key in own else self._quote(value)
            for key, value in message.items()
        }

    @cached_property
    def _controls(self) -> dict[int, str]:
        return control_tokens(self._tokenizer, self._template.every_source)

    @cached_property
    def _quote(self) -> Quoter:
        return Quoter(self._tokenizer, self._controls, self._template.removed)

    @cached_property
    def _quote_reply(self) -> Quoter:
        """Leaves the tokens that the model may have written, but none that ends or opens a turn."""

        def tokens(turns: str) -> Counter[int]:
            with suppress(RequestError):
                tools = "call" in turns and self._template.supports_tools
                chat = _after([each.apply for each in self._needs(tools, None)], example(turns))
                return Counter(self._tokenizer.encode(self._render_example(tools, chat), False))
            return Counter()

        result = tokens("user call tool assistant user") - tokens("user call")
        between = {*tokens("user"), *tokens("system user assistant user"), *result}
        kept_out = not_for_replies(self._tokenizer, self._controls, between)
        return Quoter(self._tokenizer, kept_out, self._template.removed)

    def _render_example(self, with_tools: bool, chat: Chat) -> str:
        return self._template.render(
            chat,
            tools=[EXAMPLE_TOOL] if with_tools else None,
            add_generation_prompt=chat[-1]["role"] != "assistant",
            as_parts=self._as_parts,
        )

    def _find_needs(self, with_tools: bool, write_calls: WriteCalls | None) -> list[Rewrite]:
        """The rewrites that this template needs. They do not depend on the conversation, so that a
        turn is written the same way whatever follows it."""
        if with_tools and not self._template.supports_tools:
            return []
        render, needed = partial(self._render_example, with_tools), list[Rewrite]()
        for rewrite in REWRITES:
            steps = [*_first_steps(write_calls), *(each.apply for each in needed)]
            if _lost(rewrite.example, steps, render) != set() and (
                not rewrite.only_if_enough
                or _lost(rewrite.example, [*steps, rewrite.apply], render) == set()
            ):
                needed.append(rewrite)
        return needed


def _first_steps(write_calls: WriteCalls | None) -> list[Callable[[Chat], Chat]]:
    return [partial(calls_in_content, write=write_calls)] if write_calls else []


def _after(steps: Sequence[Callable[[Chat], Chat]], chat: Chat) -> Chat:
    for step in steps:
        chat = step(chat)
    return chat


def _lost(chat: Chat, steps: Sequence[Callable[[Chat], Chat]], render: Render) -> set[int] | None:
    """The messages whose text or calls would not reach the prompt, or None if it is refused."""
    stand_ins = StandIns(chat)
    try:
        return stand_ins.missing_from(render(_after(steps, stand_ins.chat)))
    except RequestError:
        return None
