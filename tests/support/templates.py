"""A chat template's prompts and replies, as transformers renders them, against the engine's."""

import json
import re
import tempfile
from functools import cached_property

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.api import RequestError
from engine.api.conversation_prompt import prompt_for
from engine.grammar.masks import GrammarCompiler
from engine.grammar.reply import Calls, reply_grammar, special_tokens_in
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.chat_template import ChatTemplate
from engine.inputs.conversation import ToolSpec
from engine.inputs.tokenizer import unquoted
from engine.outputs.formats.choose import Vocabulary, choose_format
from engine.outputs.parser import ReplyParser
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completions import as_conversation
from tests.support.vocabularies import loaded

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# A template does not say which tokens stop a reply. These do in the models that have them.
STOPS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|END_OF_TURN_TOKEN|>", "<|end_of_text|>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|return|>", "<|call|>"),
)
THOUGHT, SAID = "Is 1 < 2? I should look.", "Let me <b>see</b>, «now»."
ARGUMENTS = {
    "city": 'São "Paulo" <3,\n  it\'s C:\\new',
    "code": "12",
    "days": 3,
    "exact": False,
    "filter": {"level": "high", "tags": ["a b", "7"]},
    "points": [1.5, -2],
}
_STRING = {"type": "string"}
_PROPERTIES = {
    "city": _STRING,
    "code": _STRING,
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "filter": {
        "type": "object",
        "properties": {"level": _STRING, "tags": {"type": "array", "items": _STRING}},
        "additionalProperties": _STRING,
    },
    "points": {"type": "array", "items": {"type": "number"}},
}


def _tool(name, properties):
    described = {key: value | {"description": "A part"} for key, value in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    function = {"name": name, "description": "Look it up", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [_tool("get_weather", _PROPERTIES), _tool("get", {})]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
FULL, EMPTY, SHORT = ("get_weather", ARGUMENTS), ("get", {}), ("get_weather", {"city": "Rome"})
# Reasoning, content and calls.
REPLIES = [
    (thought, said, calls)
    for thought in ("", THOUGHT)
    for said, calls in (
        (SAID, []),
        ("", [FULL]),
        ("", [EMPTY]),
        (SAID, [SHORT]),
        ("", [SHORT, EMPTY, FULL]),
    )
]
QUESTION = {"role": "user", "content": "How warm is it?"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_TAG = re.compile(r"<[^<>\s\"'=]*[|\uff5c][^<>\s]*>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call)>")


def assistant(thought, said, calls):
    message = {"role": "assistant", "content": said}
    message |= dict.fromkeys(_REASONING_KEYS, thought) if thought else {}
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    return message | {"tool_calls": made} if calls else message


def read(format, thinking, pieces, tools=SCHEMAS, **options):
    """The reasoning, content and calls in a reply, and whether its last call is whole."""
    parser, thought, said, calls = ReplyParser(format, thinking, tools, **options), "", "", []
    for number, piece in enumerate(pieces, 1):
        reasoning, content, deltas = parser.feed(piece, last=number == len(pieces))
        thought, said = thought + reasoning, said + content
        for delta in deltas:
            if delta.name is not None:
                calls.append((delta.name, ""))
            assert delta.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + delta.arguments)
    return thought, said, calls, parser.made_calls


class Bytes:
    """A vocabulary of single bytes and some special tokens, and the engine's grammars over it."""

    def __init__(self, special):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["</s>", *sorted(special)])
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer = loaded(backend, folder)
        self._end = self.tokenizer.token_id("</s>")
        self._compiler = GrammarCompiler(self.tokenizer, backend.get_vocab_size(), [self._end])

    def refused_at(self, text, format, thinking, tools=TOOLS, form=None, **options):
        """The text up to the first token that the masks rule out, or None if there is none."""
        functions = [ToolSpec(**tool["function"]) for tool in tools]
        calls = (
            Calls(functions, **{"required": False, "parallel": True} | options) if tools else None
        )
        tokens = special_tokens_in(self.tokenizer, format.patterns(thinking, calls=bool(tools)))
        grammar = self._compiler.compile(reply_grammar(format, tokens, thinking, calls, form))
        ids = [*self.tokenizer.encode(text, False), self._end]
        for count, id in enumerate(ids):
            while not grammar.ready():
                pass
            if not grammar.mask[id // 32] >> (id % 32) & 1:
                return self.tokenizer.decode(ids[: count + 1])
            if grammar.advance(id):  # The grammar has ended the reply.
                return None if count >= len(ids) - 2 else self.tokenizer.decode(ids[: count + 2])
        return None


class TemplateCheck:
    def __init__(self, source, stops=STOPS):
        self._source, self._stops = source, stops
        self._template = ChatTemplate(source, TOKENS)
        self.takes_tools = self._template.supports_tools
        self.notes = []

    @cached_property
    def format(self):
        return choose_format(self._template, Vocabulary(stops=self._stops))

    @cached_property
    def _special(self):
        markup = self._source + "".join(text for _, text, _ in self.replies)
        return Bytes(set(_TAG.findall(markup)))

    def _theirs(self, messages, prompt, **variables):
        """None if transformers fails, even with text for arguments or with blank reasoning."""
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"chat_template": self._source, "add_generation_prompt": prompt}
        blank = [{"reasoning_content": ""} | message for message in messages]
        for chat in (messages, _with_text_arguments(messages), blank):
            try:
                return render_jinja_template([chat], TOOLS, **options, **TOKENS, **variables)[0][0]
            except Exception:
                continue
        return None

    def _ours(self, messages, prompt, **variables):
        ours = [
            {key: value for key, value in message.items() if key not in _REASONING_KEYS[1:]}
            for message in _with_text_arguments(messages)
        ]
        request = {"messages": ours, "tools": TOOLS, "add_generation_prompt": prompt}
        chat = as_conversation(ChatRequest.parse(request))
        made = prompt_for(self._prompts, self.format, chat, variables)
        return unquoted(made["prompt"])

    @cached_property
    def _prompts(self):
        return ChatPrompts(self._template, Bytes(set(_TAG.findall(self._source))).tokenizer, False)

    @cached_property
    def _shows_calls(self):
        """Whether transformers can give a reference for a call."""
        text = self._theirs([QUESTION, assistant("", "", [SHORT])], False)
        if text is None or "Rome" not in text:
            cause = "transformers fails on calls" if text is None else "the template drops calls"
            self.notes.append(f"{cause}, so the engine's own are read back")
        return text is not None and "Rome" in text

    def rendering_faults(self):
        """Where the template would refuse or lose a message, the engine rewrites it on purpose."""
        chats = [[QUESTION], [{"role": "system", "content": "Be brief."}, QUESTION]]
        for reply in REPLIES:
            turn = assistant(*reply)
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": f"Result {n}"}
                for n, call in enumerate(turn.get("tool_calls", ()))
            ]
            later = [assistant(THOUGHT, "It is warm.", []), QUESTION]
            chats += [[QUESTION, turn, *(results or [QUESTION])]]
            chats += [[QUESTION, turn, *results, *later]] if results else []
        faults, compared = [], 0
        for chat in chats:
            try:
                ours = self._ours(chat, True)
            except RequestError as error:
                faults.append(str(error))
                continue
            theirs = self._theirs(chat, True)
            if theirs is not None and _has_all(theirs, chat):
                compared += 1
                if _timeless(ours) != _timeless(theirs):
                    at = max(len(_shared(ours, theirs)) - 30, 0)
                    faults.append(f"{ours[at : at + 90]!r} is not {theirs[at : at + 90]!r}")
        return faults if compared else [*faults, "transformers renders none of the conversations"]

    @cached_property
    def replies(self):
        """Prompts, what the model would write after each, and what that says."""
        render, found = self._theirs if self._shows_calls else self._ours, []
        for thought, said, calls in REPLIES:
            switch = dict.fromkeys(("enable_thinking", "thinking"), bool(thought))
            switch |= {"reasoning_effort": "high"} if thought else {}
            turn = assistant(thought, said, calls)
            whole = render([QUESTION, turn], False, **switch)
            if whole is None or not _has_all(whole, [turn]) or (thought and thought not in whole):
                continue
            if (
                said
                and calls
                and whole == render([QUESTION, assistant(said, "", calls)], False, **switch)
            ):
                continue  # The template turns the text into reasoning.
            prompt, text = _parted(render([QUESTION], True, **switch), whole)
            text = text[: min((text.find(s) for s in self._stops if s in text), default=None)]
            if not calls or calls[0][0] in text:  # Otherwise they are in a turn of their own.
                found.append((prompt, text, (thought, said, calls)))
        return found

    def reading_faults(self, every_cut=True):
        """Whole, a character at a time and, with `every_cut`, in each two parts."""
        faults = [] if any(calls for _, _, (_, _, calls) in self.replies) else ["no call to read"]
        for prompt, text, expected in self.replies:
            thinking = self.format.thinking_after(prompt)
            thought, said, calls, made_calls = whole = read(self.format, thinking, [text])
            if made_calls:
                calls = [(name, json.loads(arguments)) for name, arguments in calls]
            if json.dumps((thought.strip(), said.strip(), calls)) != json.dumps(expected):
                faults.append(f"{text!r} is read as {whole!r}")
            cuts = [[text[:at], text[at:]] for at in range(len(text) + 1) if every_cut]
            if any(read(self.format, thinking, pieces) != whole for pieces in [list(text), *cuts]):
                faults.append(f"{text!r} is read differently in pieces")
        return faults

    def grammar_faults(self):
        """With the markers spelt out, and as special tokens."""
        faults = []
        for vocabulary, required in (
            (Bytes(()), False),
            (self._special, False),
            (self._special, True),
        ):
            for prompt, text, (_, said, calls) in self.replies:
                text_last = said and calls and text.find(said) > text.find("Rome")
                has_text = said or any(each.strip() in text for each in self.format.content)
                if text_last or (required and has_text):
                    continue
                thinking = self.format.thinking_after(prompt)
                if at := vocabulary.refused_at(
                    text.rstrip(), self.format, thinking, required=required
                ):
                    faults.append(f"{at!r} is ruled out")
                wrong = text.rstrip().replace("city", "town")
                if "city" in text and not vocabulary.refused_at(
                    wrong, self.format, thinking, required=required
                ):
                    faults.append(f"{wrong!r} is allowed")
        return faults


def _with_text_arguments(messages):
    messages = json.loads(json.dumps(messages))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    return messages


def _has_all(text, chat):
    calls = [call["function"] for message in chat for call in message.get("tool_calls", ())]
    signs = [message["content"] for message in chat]
    signs += ["Paulo" if "days" in c["arguments"] else "Rome" for c in calls if c["arguments"]]
    after = text.rpartition if len(chat) == 1 else text.partition  # Past the list of tools.
    has_empty = re.search(r"\bget\b", after(QUESTION["content"])[2])
    return all(sign in text for sign in signs) and (has_empty or all(c["arguments"] for c in calls))


def _shared(first, second):
    differ = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differ, len(second))]


def _timeless(text):
    return re.sub(r"\d\d:\d\d(:\d\d)?", "", text)


def _parted(prompt, whole):
    """A prompt, and the rest of a rendered conversation. Where a template would have prompted the
    turn in another way than it writes it, the prompt is the part that they share."""
    start, end = (text.rindex(QUESTION["content"]) for text in (prompt, whole))
    prompt, whole = prompt[start:], whole[end:]
    shared = _shared(prompt, whole)
    if shared.rstrip() != prompt.rstrip():
        if whole.startswith(THOUGHT, len(shared)):
            return prompt, whole[len(shared) :]
        shared = re.sub(r"<[^<>]*$", "", shared)
        last = re.search(r"<[^<>]*>$", prompt)
        if last and whole.startswith(shared + last[0]):
            shared += last[0]
    return shared, whole[len(shared) :]
