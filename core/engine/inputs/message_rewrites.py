"""Other ways to say the same conversation, for a template that would refuse it or lose text."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from engine.inputs.messages import Chat, joined_content

WriteCalls = Callable[[Sequence[Mapping[str, Any]]], str]
"""Gets functions, each with its `name` and `arguments`."""


class Rewrite(NamedTuple):
    apply: Callable[[Chat], Chat]
    example: Chat
    """A template that cannot render all of this needs the rewrite."""
    only_if_enough: bool = False
    """It is used only if the template can then render the example."""


def calls_as_text(chat: Chat) -> Chat:
    """Write calls into the assistant's text, and each run of results into one user turn."""
    turns: Chat = []
    for previous, message in zip([None, *chat], chat, strict=False):
        turn = dict(message)
        if turn["role"] == "tool":
            result = joined_content("<tool_response>", turn.get("content"), "</tool_response>")
            if previous and previous["role"] == "tool":
                result = joined_content(turns.pop()["content"], result)
            turn = {"role": "user", "content": result}
        elif calls := turn.pop("tool_calls", None):
            functions = (call.get("function", call) for call in calls)
            written = (_call_text(each.get("name"), each.get("arguments")) for each in functions)
            turn["content"] = joined_content(turn.get("content"), *written)
        turns.append(turn)
    return turns


def calls_in_content(chat: Chat, write: WriteCalls) -> Chat:
    """For a template that lists tools, but leaves it to the assistant's text to show its calls."""
    turns = [dict(message) for message in chat]
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            functions = [call.get("function", call) for call in calls]
            turn["content"] = joined_content(turn.get("content"), write(functions), between="")
    return turns


def tools_as_text(chat: Chat, tools: Sequence[Mapping[str, Any]]) -> Chat:
    """Describe the tools in the system message."""
    description = joined_content(
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "\nTo call a function, write:",
        _call_text("function_name", {"argument_name": "value"}),
        "Its result will come back in a <tool_response>. If no function is needed, answer.",
    )
    system = {"role": "system", "content": description}
    return [_merged(chat[0], system), *chat[1:]] if _is_system(chat[0]) else [system, *chat]


def _call_text(name: object, arguments: object) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, default=str)
    return f"<tool_call>\n{call}\n</tool_call>"


def _results_first(chat: Chat) -> Chat:
    """A system message that comes between a call and its results goes after them."""
    turns: Chat = []
    waiting: Chat = []
    for message in chat:
        if _is_system(message) and turns:
            waiting.append(message)
            continue
        if message["role"] != "tool":
            turns += waiting
            waiting = []
        turns.append(message)
    return turns + waiting


def _unasked_results_as_text(chat: Chat) -> Chat:
    """A client that shortens its history may cut a call off from its result."""
    turns: Chat = []
    asked = False
    for message in chat:
        if message["role"] == "assistant":
            asked = bool(message.get("tool_calls"))
        turns += calls_as_text([message]) if message["role"] == "tool" and not asked else [message]
    return turns


def _short_ids(chat: Chat) -> Chat:
    def shortened(holder: Mapping[str, Any], key: str) -> dict[str, Any]:
        id = holder.get(key)
        if not isinstance(id, str) or (len(id) == 9 and id.isalnum()):
            return dict(holder)
        return {**holder, key: hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]}

    turns = [shortened(message, "tool_call_id") for message in chat]
    for turn in turns:
        if turn.get("tool_calls"):
            turn["tool_calls"] = [shortened(call, "id") for call in turn["tool_calls"]]
    return turns


def blank_reasoning(chat: Chat) -> Chat:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in chat]


def arguments_as_text(chat: Chat) -> Chat:
    def written(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if "function" in call:
            return {**call, "function": written(call["function"])}
        if isinstance(arguments := call.get("arguments"), str):
            return call
        return {**call, "arguments": json.dumps(arguments, ensure_ascii=False, default=str)}

    return [
        turn | {"tool_calls": list(map(written, turn["tool_calls"]))}
        if turn.get("tool_calls")
        else turn
        for turn in chat
    ]


def _one_call_per_turn(chat: Chat) -> Chat:
    """Give each of several parallel calls a turn of its own, just before its result."""
    turns: Chat = []
    unanswered: list[Mapping[str, Any]] = []
    speaker: dict[str, Any] = {}  # The first call keeps its message's text.

    def take_turn(index: int) -> None:
        nonlocal speaker
        turns.append(speaker | {"tool_calls": [unanswered.pop(index)]})
        speaker = {"role": "assistant", "content": ""}

    for message in chat:
        if message["role"] != "tool":
            while unanswered:
                take_turn(0)
        elif unanswered:
            ids, id = [call.get("id") for call in unanswered], message.get("tool_call_id")
            take_turn(ids.index(id) if id in ids else 0)
        if len(message.get("tool_calls", ())) > 1:
            speaker, unanswered = message, list(message["tool_calls"])
        else:
            turns.append(message)
    while unanswered:
        take_turn(0)
    return turns


def _text_before_calls(chat: Chat) -> Chat:
    turns: Chat = []
    for message in chat:
        if message.get("tool_calls") and message.get("content"):
            turns.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        turns.append(message)
    return turns


def _developer_as_system(chat: Chat) -> Chat:
    return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in chat]


def _one_opening_system(chat: Chat) -> Chat:
    count = _opening(chat)
    return [_merged(*chat[:count]), *chat[count:]] if count else chat


def _later_system_as_user(chat: Chat) -> Chat:
    """It stays where it is, so that what came before it stays cached."""
    return _system_as_user(chat, _opening(chat))


def _system_as_user(chat: Chat, start: int = 0) -> Chat:
    return chat[:start] + [m | {"role": "user"} if _is_system(m) else m for m in chat[start:]]


def _merge_neighbours(chat: Chat) -> Chat:
    runs: list[Chat] = []
    for message in chat:
        role = _speaker(message)
        if runs and role and role == _speaker(runs[-1][0]):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(*run) for run in runs]


def _alternate(chat: Chat) -> Chat:
    """Add the blank turns that make user and assistant take turns, with the user first."""
    turns: Chat = []
    last = "assistant"
    for message in chat:
        role = _speaker(message)
        if role == last or (message.get("tool_calls") and last == "assistant"):
            last = "user" if last == "assistant" else "assistant"
            turns.append({"role": last, "content": " "})  # Some templates refuse an empty one.
        turns.append(message)
        last = role or last
    return turns


def _speaker(message: Mapping[str, Any]) -> str | None:
    speaks = message["role"] in ("user", "assistant") and not message.get("tool_calls")
    return message["role"] if speaks else None


def _is_system(message: Mapping[str, Any]) -> bool:
    return message["role"] in ("system", "developer")


def _opening(chat: Chat) -> int:
    return next((index for index, turn in enumerate(chat) if not _is_system(turn)), len(chat))


def _merged(*messages: dict[str, Any]) -> dict[str, Any]:
    if len(messages) == 1:
        return messages[0]
    fields = {key: value for message in reversed(messages) for key, value in message.items()}
    contents = (message.get("content") for message in messages)
    return fields | {"content": joined_content(*contents, between="\n\n")}


def example(turns: str) -> Chat:
    """A conversation from words: roles, `call`, `calls` for two, `said` for text with a call."""
    chat: Chat = []
    unanswered: list[str] = []
    for number, word in enumerate(turns.split()):
        if word in ("call", "calls", "said"):
            unanswered = [f"call_{number}_{each}" for each in range(1 + (word == "calls"))]
            function = {"name": "find", "arguments": {"what": "x"}}
            calls = [{"id": id, "type": "function", "function": function} for id in unanswered]
            text = "Text." if word == "said" else ""
            chat.append({"role": "assistant", "content": text, "tool_calls": calls})
        else:
            answers = {}
            if word == "tool":
                answers["tool_call_id"] = unanswered.pop(0) if unanswered else "cut_short"
            chat.append({"role": word, "content": "Text.", **answers})
    return chat


EXAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Find it",
        "parameters": {
            "type": "object",
            "properties": {"what": {"type": "string", "description": "It"}},
            "required": ["what"],
        },
    },
}

# In the order in which they are applied.
REWRITES = (
    Rewrite(blank_reasoning, example("user assistant user"), only_if_enough=True),
    Rewrite(_results_first, example("user calls tool system tool")),
    Rewrite(_unasked_results_as_text, example("tool assistant tool"), only_if_enough=True),
    Rewrite(_short_ids, example("user call tool")),
    Rewrite(arguments_as_text, example("user call tool"), only_if_enough=True),
    Rewrite(calls_as_text, example("user call tool")),
    Rewrite(_one_call_per_turn, example("user calls tool tool")),
    Rewrite(_text_before_calls, example("user said tool assistant user")),
    Rewrite(_developer_as_system, example("developer user")),
    Rewrite(_one_opening_system, example("system system user")),
    Rewrite(_later_system_as_user, example("system user assistant system user")),
    Rewrite(_system_as_user, example("system user call tool")),
    Rewrite(_merge_neighbours, example("user user assistant assistant user")),
    Rewrite(_alternate, example("assistant user call tool user")),
)
