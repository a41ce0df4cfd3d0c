"""Every text of a request's messages reaches the conversation that is rendered."""

import pytest

from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completions import as_conversation
from engine.server.dialects.responses.body import ResponsesRequest
from engine.server.dialects.responses.request import as_generation
from engine.server.dialects.responses.tools import Toolset


@pytest.mark.parametrize("content", ["In part.", [{"type": "text", "text": "In part."}]])
def test_a_refusal_beside_content_is_kept(content):
    message = {"role": "assistant", "content": content, "refusal": "No more."}
    [turn] = as_conversation(ChatRequest.parse({"messages": [message]})).messages
    assert turn.content == ["In part.", "No more."]


def test_reasoning_items_in_a_row_are_all_kept():
    items = [{"type": "reasoning", "content": text} for text in ("First.", "Second.")]
    request = ResponsesRequest.parse({"input": [*items, {"role": "assistant", "content": "So."}]})
    [turn] = as_generation(request, request.input, Toolset([])).prompt.messages
    assert (turn.reasoning, turn.content) == ("First.\nSecond.", "So.")
