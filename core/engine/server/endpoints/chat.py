"""/v1/chat/completions."""

from engine.api import CompletionOutput, RequestOutput
from engine.api.generation import Turn, prepare_turn
from engine.grammar.reply_format import new_call_id
from engine.outputs.message_reader import MessageReader, Piece
from engine.outputs.parser import CallDelta
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.endpoints.choices import Choices
from engine.server.job import Job, Reply
from engine.server.protocol.base import Json
from engine.server.sampling import form_field


async def chat_completion(job: Job, request: ChatRequest) -> Reply:
    """Answer a chat."""
    job.renames["prompt"] = "messages"
    turn = await start_turn(job, request)
    return await _Messages(job, request, turn).reply()


async def start_turn(job: Job, request: ChatRequest) -> Turn:
    blamed = form_field(request)
    job.renames["structured_outputs"] = job.renames.get(blamed, blamed)
    turn = await job.run(prepare_turn, job.service, request)
    await job.submit([turn.prompt], turn.params)
    return turn


class _Messages(Choices):
    def __init__(self, job: Job, request: ChatRequest, turn: Turn) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(job, request, "chatcmpl", kind)
        self._service = job.service
        self._request = request
        self._turn = turn
        self._readers: dict[int, MessageReader] = {}
        self._said: set[int] = set()  # `content` is null only beside calls.
        self._role = {"role": "assistant", "content": None if turn.calls else "", "refusal": None}
        if request.metadata is not None and not request.stream:
            self.once["metadata"] = request.metadata
        if request.return_token_ids:
            self.once["prompt_token_ids"] = job.prompt_token_ids
        # The `openai` client needs several choices opened in order, by chunks without logprobs.
        self._opened = request.stream and request.n > 1
        if self._opened:
            self.opening = [
                {"index": index, "delta": self._role, "logprobs": None, "finish_reason": None}
                for index in range(request.n)
            ]

    def shape(self, index: int, output: RequestOutput, choice: CompletionOutput) -> Json:
        first = index not in self._readers
        if first:
            self._readers[index] = MessageReader(self._service, self._turn)
        piece = self._readers[index].read(choice)
        self.usage.reasoning += piece.reasoning_tokens
        part: Json = {
            "index": index,
            "delta" if self._request.stream else "message": self._message(index, piece, first),
            "logprobs": None,
            "finish_reason": piece.finish_reason,
        }
        if piece.logprobs is not None:
            part["logprobs"] = {"content": piece.logprobs, "refusal": None}
        if self._request.return_token_ids:
            part["token_ids"] = choice.token_ids
        return part

    def _message(self, index: int, piece: Piece, first: bool) -> Json:
        message: Json = dict(self._role) if first and not self._opened else {}
        if piece.content or piece.calls:
            self._said.add(index)
        if piece.reasoning:  # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if piece.content or (piece.finish_reason and index not in self._said):
            message["content"] = piece.content
        if piece.calls:
            message["tool_calls"] = [self._call(delta) for delta in piece.calls]
        return message

    def _call(self, delta: CallDelta) -> Json:
        call: Json = {"index": delta.index} if self._request.stream else {}
        if delta.name is None:
            return call | {"function": {"arguments": delta.arguments}}
        return call | {
            "id": new_call_id(self._service.tool_format),
            "type": "function",
            "function": {"name": delta.name, "arguments": delta.arguments},
        }
