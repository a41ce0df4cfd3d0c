"""A small byte-level tokenizer with a ChatML template, trained here so that nothing downloads."""

import json
from functools import cache
from pathlib import Path

VOCAB_SIZE = 1024
# Their ids are their places here. The spare ones are for tests to rename.
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|spare_{n}|>" for n in range(13))]
EOS = SPECIAL.index("<|im_end|>")

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# A change to this text changes every id, and so what the tiny models say.
_TEXT = """\
system
You are a helpful assistant. Be brief, and answer in the language of the question.
user
Hi! Hello there, world. What is the capital of France, and what is the weather like in Rome?
assistant
Hello! The capital of France is Paris. I cannot see the sky from here, but a tool can tell us.
user
Hi again. Count to ten, then tell me a story about a cat, a dog and the sea.
assistant
Here you are: one two three four five six seven eight nine ten. Once upon a time there was a small
grey cat who lived above a bakery near the harbour. Every morning she watched the boats go out, and
every evening she counted them as they came back. The old dog next door thought this was a waste
of good sleeping time, and often said so. One night in winter a boat was missing. The cat woke the
dog, the dog woke the baker, and the baker carried his brightest lamp to the end of the wall. They
stood in the wind for hours, until something red and green appeared between the waves. Nobody laughs
at counting now, and there is always fresh fish on the kitchen table.

A server reads each request, turns its text into tokens, and gives them to the model. The model
writes the next word, which is added to the prompt, and the same thing happens again. Many people
may ask at once, so their work is shared in a batch. When memory runs short, some must wait while
others finish. Nothing that one person sends should change the result that another gets. If a number
is too large or a name is unknown, the error message explains why, and how to put it right.

Water flows down from the mountains through forests, fields and cities. Children learn to read and
write at school, play music with their friends, and walk home before dark. Yes, it is far; no,
they do not mind. Which book would you choose first? Please think about it, and thank you very much.

Engineers measure before they decide. Yesterday our colleague compared several different machines,
recording temperature, pressure, voltage and speed throughout the afternoon. Her report shows
that simple designs usually survive longer, although expensive equipment sometimes performs better
under unusual conditions. Tomorrow the company will publish complete information about this project,
including pictures, questions from customers, and practical advice for students around the country.

def add(first, second):
    total = first + second
    for item in range(total):
        if item is None:
            return False
        print("value", item)
    return True

{"name": "get_weather", "arguments": {"city": "Paris", "days": 3, "metric": true, "note": null}}
{"type": "object", "properties": {"age": {"type": "integer"}, "tags": ["a", "b"], "ok": false}}
[{"type": "function", "function": {"name": "get_time", "parameters": {}}}]
Le café est près de la forêt. Grüße aus Zürich. 你好，世界。 Привет, мир. 🙂 🙂
"""  # noqa: RUF001


@cache
def tokenizer_json():
    """The text of its tokenizer.json. Each digit is a token, as in most chat models."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TEXT], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE, "the text is too short for the vocabulary"
    return tokenizer.to_str()


def save_tiny_tokenizer(folder, more_special=(), **settings):
    """Write tokenizer.json, with `more_special` from id VOCAB_SIZE on, and tokenizer_config.json,
    which holds the template and the `settings`."""
    from tokenizers import Tokenizer

    folder, tokenizer = Path(folder), Tokenizer.from_str(tokenizer_json())
    tokenizer.add_special_tokens(list(more_special))
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "pad_token": "<|im_end|>",
        "unk_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
        "chat_template": CHATML,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    return folder
