"""The bodies of /tokenize and /detokenize."""

from typing import Annotated

from engine.server.dialects.openai.chat_body import Conversation
from engine.server.protocol.base import Body, Items, at_most
from engine.server.protocol.limits import MAX_TOKENIZE
from engine.server.protocol.prompts import TokenId


class TokenizeText(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: Annotated[Items[TokenId], at_most(MAX_TOKENIZE)]
