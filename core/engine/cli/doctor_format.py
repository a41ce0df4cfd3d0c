"""What the doctor finds of how a model writes reasoning, content and calls."""

from typing import Any

from engine.inputs.chat_template import load_chat_template
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.hub.finding import find_checkpoint
from engine.outputs.formats.choose import Vocabulary, choose_format
from engine.plugin import Config

_EXAMPLE = {"name": "get_weather", "arguments": {"city": "Rome", "days": 2}}


def reply_format(config: Config) -> dict[str, Any] | None:
    """None for a model that has no chat template."""
    checkpoint = find_checkpoint(config, weights=False)
    if config.skip_tokenizer_init or not load_chat_template(checkpoint, {}, config.chat_template):
        return None
    tokenizer = ModelTokenizer(checkpoint)
    template = load_chat_template(checkpoint, tokenizer.named_tokens, config.chat_template)
    format = choose_format(template, Vocabulary.of(checkpoint, tokenizer))
    reasoning = format.reasoning
    return {
        "reasoning": reasoning and f"{reasoning.open}...{reasoning.close}".strip(),
        "content": f"{format.content[0]}...".strip() if format.content else None,
        "tool_format": format.calls.name,
        "call": format.calls.write([_EXAMPLE]).strip(),
        "parallel_calls": bool(format.calls.between),
    }
