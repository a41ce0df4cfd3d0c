"""A tiny Qwen3 with a tokenizer, and the scores that Qwen3-Reranker's model card would give it."""

import json

import torch
from tokenizers import Tokenizer

from tests.support.families import load_eagerly, save_tiny
from tests.support.tiny_tokenizer import VOCAB_SIZE, save_tiny_tokenizer

QUERY, DOCUMENTS = "Which book?", ["The red {query} book.", "", "A garden " * 9]
YES, NO = VOCAB_SIZE, VOCAB_SIZE + 1
USUAL = "Given a web search query, retrieve relevant passages that answer the query"
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def save_qwen3(folder, **config):
    save_tiny("qwen3", folder, vocab_size=VOCAB_SIZE + 2, **config)
    save_tiny_tokenizer(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    for word, token in ("yes", YES), ("no", NO):
        vocabulary.setdefault(word, token)
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return folder


def halves(document, instruction=USUAL):
    return (
        f"{OPENING}<Instruct>: {instruction}\n<Query>: {QUERY}\n",
        f"<Document>: {document}{ENDING}",
    )


def as_its_card_does(folder, instruction=USUAL):
    """The share of "yes" in a softmax over that and "no"."""
    model, tokenizer = load_eagerly(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = [tokenizer.token_to_id(word) for word in ("yes", "no")]
    ids = (tokenizer.encode("".join(halves(each, instruction))).ids for each in DOCUMENTS)
    with torch.no_grad():
        return [model(torch.tensor([x])).logits[0, -1, words].softmax(0)[0].item() for x in ids]
