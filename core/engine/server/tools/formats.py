"""How each family of models writes a tool call."""

import secrets
from dataclasses import dataclass, replace

from engine.server.settings import ToolCallParser


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written: marker, gap, call, then between and call for each further one, closing.

    A call is: head, with NAME replaced, then its arguments as a JSON object, then tail.
    """

    name: str
    marker: str
    gap: str  # A regular expression.
    head: str
    tail: str
    between: str
    closing: str = ""
    marker_optional: bool = False  # A reply that starts with a head is a call too.
    native: bool = True  # The chat template itself renders tools, calls and results.
    short_ids: bool = False  # The template insists on ids of nine letters and digits.

    def head_of(self, function: str) -> str:
        return self.head.replace("NAME", function)


def new_call_id(format: ToolFormat) -> str:
    return secrets.token_hex(5)[:9] if format.short_ids else f"call_{secrets.token_hex(12)}"


HERMES = ToolFormat(
    name="hermes",
    marker="<tool_call>",
    gap=r"\n",
    head='{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n<tool_call>\n",
)
GENERIC = replace(HERMES, name="generic", native=False)
LLAMA3 = ToolFormat(
    name="llama3_json",
    marker="<|python_tag|>",
    gap="",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    between="; ",
    marker_optional=True,
)
MISTRAL = ToolFormat(
    name="mistral",
    marker="[TOOL_CALLS]",
    gap=r" ?\[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    between=", ",
    closing="]",
    short_ids=True,
)
# Mistral's models since Small 3.2.
MISTRAL_ARGS = replace(
    MISTRAL, gap="", head="NAME[ARGS]", tail="", between="[TOOL_CALLS]", closing=""
)

# The strings above that a tokenizer may have a token of its own for.
CONTROL_WORDS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]")


def choose_format(parser: ToolCallParser, template: str) -> ToolFormat:
    """The format that --tool-call-parser names, or that the chat template's source shows."""
    if parser == "auto":
        parser = _detect(template)
    chosen = {
        "hermes": HERMES,
        "llama3_json": LLAMA3,
        "mistral": MISTRAL_ARGS if "[ARGS]" in template else MISTRAL,
        "generic": GENERIC,
    }[parser]
    return chosen if "tools" in template else replace(chosen, native=False)


def _detect(template: str) -> ToolCallParser:
    if "tools" not in template:
        return "generic"
    if "[TOOL_CALLS]" in template:
        return "mistral"
    # Some templates have Hermes's tags with XML between them.
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return "hermes"
    if "<|start_header_id|>" in template and '"parameters"' in template:
        return "llama3_json"
    return "generic"
