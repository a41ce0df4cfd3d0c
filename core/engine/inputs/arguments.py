"""What to tell a script that passes an argument which vLLM has and we do not."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from engine.discovery.settings import suggestion
from engine.inputs.errors import RequestError

P = ParamSpec("P")
T = TypeVar("T")

_ADVICE = {
    "best_of use_beam_search length_penalty early_stopping": "Ask for `n` choices with "
    "`logprobs`, and pick one by its `cumulative_logprob`.",
    "guided_decoding guided_options_request": "Give SamplingParams "
    "`structured_outputs=StructuredOutputsParams(...)`.",
    "logits_processors extra_args": "SamplingParams has `logit_bias`, `allowed_token_ids`, "
    "`bad_words` and `structured_outputs`.",
    "max_new_tokens max_length": "Use `max_tokens` in SamplingParams.",
    "do_sample": "`temperature=0` in SamplingParams is greedy.",
    "detokenize": "Leave it out: outputs have text unless LLM has `skip_tokenizer_init=True`.",
    "spaces_between_special_tokens": "Leave it out: no space is added between tokens.",
    "truncate_prompt_tokens tokenization_kwargs": "Tokenise with `llm.get_tokenizer()`, and pass "
    "the ids that you want.",
    "prompt_token_ids": "Pass `TokensPrompt(prompt_token_ids=ids)` as the prompt.",
    "priority": "Leave it out: requests have no priorities.",
    "chat_template": "Give it at start-up: `LLM(model, chat_template=FILE)`.",
    "chat_template_content_format": "Leave it out: the template shows which form it takes.",
    "mm_processor_kwargs": "Images are prepared as the model's own files say. Resize them first.",
}
_INSTEAD = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


class UnknownArgumentError(RequestError, TypeError):
    """It is a TypeError too, as Python's own would be."""


def explains_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Refuse an unknown keyword with advice. One of vLLM's that is None asks for nothing."""
    known = inspect.signature(function).parameters.keys() - {"self"}
    title = function.__qualname__.removesuffix(".__init__")

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in [name for name in kwargs if name not in known]:
            if kwargs.pop(name) is not None or name not in _INSTEAD:
                advice = _INSTEAD.get(name) or suggestion(name, known)
                listed = f"Its arguments are {', '.join(sorted(known))}."
                message = f"{title} has no argument `{name}`. {advice or listed}"
                raise UnknownArgumentError(message, name)
        return function(*args, **kwargs)

    return checked


def explains_fields(cls: type[T]) -> type[T]:
    """The same for a dataclass."""
    cls.__init__ = explains_arguments(cls.__init__)  # type: ignore[method-assign]
    return cls
