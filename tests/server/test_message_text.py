"""Every text of a request's messages reaches the conversation that is rendered."""

import pytest

from engine.server.dialects.openai.chat_body import Message
from engine.server.dialects.responses.body import ResponsesRequest
from engine.server.dialects.responses.request import as_chat
from engine.server.dialects.responses.tools import Toolset


@pytest.mark.parametrize("content", ["In part.", [{"type": "text", "text": "In part."}]])
def test_a_refusal_beside_content_is_kept(content):
    message = Message.parse({"role": "assistant", "content": content, "refusal": "No more."})
    assert message.plain_content == "In part.\nNo more."


def test_reasoning_items_in_a_row_are_all_kept():
    items = [{"type": "reasoning", "content": text} for text in ("First.", "Second.")]
    request = ResponsesRequest.parse({"input": [*items, {"role": "assistant", "content": "So."}]})
    [turn] = as_chat(request, request.input, Toolset([])).messages
    assert (turn.reasoning, turn.content) == ("First.\nSecond.", "So.")
