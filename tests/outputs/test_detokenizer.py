import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.outputs.detokenizer import Detokenizer, StopStrings
from tests.support.chat import user
from tests.support.models import save_tiny_llama
from tests.support.vocabularies import ADDED, KINDS, loaded

ALPHABET = "ab \né😀"
stops = st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=4)


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    """Our tokenizer, and the library's."""
    backend = KINDS[request.param]()
    return loaded(backend, tmp_path_factory.mktemp("tokenizer")), backend


def any_tokens(backend):
    """Mostly sound text, with any token at all, or one of the padding, between its pieces."""
    size = backend.get_vocab_size()
    sound = st.text(ALPHABET + "\ufffd", max_size=3).map(lambda text: backend.encode(text).ids)
    odd = st.integers(0, size + 1) | st.integers(size - 12, size)
    runs = st.lists(sound | st.lists(odd, max_size=3), max_size=8)
    return runs.map(lambda runs: [token for run in runs for token in run])


def streamed(tokenizer, ids, *options, continues=False, hidden=()):
    """The pieces of text, and the stop string that ended them."""
    detokenizer, texts = Detokenizer(tokenizer.stream(continues=continues), *options), []
    for count, token in enumerate(ids, 1):
        texts.append(detokenizer.feed(None if token in hidden else token, last=count == len(ids)))
        if detokenizer.stopped_by is not None:
            break
    return texts, detokenizer.stopped_by


@settings(max_examples=200)
@given(data=st.data(), skip=st.booleans())
def test_streamed_text_is_what_the_library_decodes(pair, data, skip):
    ours, theirs = pair
    ids, hidden = data.draw(any_tokens(theirs)), ours.special_ids if skip else ()
    assert "".join(streamed(ours, ids, hidden=hidden)[0]) == theirs.decode(ids, skip)
    prompt = [theirs.token_to_id("b")]
    rest = "".join(streamed(ours, ids, hidden=hidden, continues=True)[0])
    assert "b" + rest == theirs.decode(prompt + ids, skip)


def test_every_token_is_spelt_as_the_library_decodes_it(pair):
    ours, theirs = pair
    for token in range(theirs.get_vocab_size()):
        expected = theirs.decode([theirs.token_to_id("b"), token], skip_special_tokens=False)
        assert "b" + ours.token_bytes(token).decode(errors="replace") == expected


def test_whole_words_are_sent_at_once(pair):
    ours, theirs = pair
    ids = [theirs.token_to_id(piece) for piece in ("a", "b", *ADDED[:2], "a")]
    assert all(streamed(ours, ids)[0])


def test_a_long_run_of_bad_bytes_loses_nothing(pair):
    ours, theirs = pair
    ids = theirs.encode("é").ids[-1:] * 500 + theirs.encode("a😀b").ids * 40
    assert "".join(streamed(ours, ids)[0]) == theirs.decode(ids, skip_special_tokens=False)


@settings(max_examples=150)
@given(text=st.text(ALPHABET, max_size=16), stop=stops, include=st.booleans())
def test_text_ends_with_the_token_that_completes_the_first_stop_string(pair, text, stop, include):
    ours, theirs = pair
    ids = theirs.encode(text, add_special_tokens=False).ids
    whole = expected = theirs.decode(ids, skip_special_tokens=False)
    matched, tokens = None, len(ids)
    for end in range(len(whole) + 1):
        if matched := max((s for s in stop if whole[:end].endswith(s)), key=len, default=None):
            expected = whole[: end if include else end - len(matched)]
            starts = (theirs.decode(ids[:count], False) for count in range(len(ids) + 1))
            tokens = next(n for n, start in enumerate(starts) if start.startswith(whole[:end]))
            break
    texts, stopped_by = streamed(ours, ids, stop, include)
    assert ("".join(texts), stopped_by, len(texts)) == (expected, matched, tokens)


@given(st.text(ALPHABET, max_size=12), stops)
def test_only_what_could_begin_a_stop_string_is_held_back(text, stop):
    watcher = StopStrings(stop)
    held = text[len(watcher.feed(text)) :]
    assert watcher.stopped_by or not held or any(s.startswith(held) for s in stop)


@pytest.mark.parametrize(("first", "ahead"), [("ab", ""), ("a", "b")])
def test_a_stop_string_that_ends_while_stopping_is_off_does_not_count_later(first, ahead):
    watcher = StopStrings(["b", "abc"])
    assert watcher.feed(first, ahead, may_stop=False) == ""
    assert watcher.feed(ahead + "x") == "abx"
    assert watcher.stopped_by is None


def test_a_chat_reply_is_decoded_alone_and_a_continuation_keeps_its_space(tmp_path):
    backend = KINDS["sentencepiece"]()
    loaded(backend, save_tiny_llama(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("{{ messages | join(' ', 'content') }}")
    word = backend.token_to_id("▁a")
    params = SamplingParams(max_tokens=2, temperature=0, logit_bias={word: 100})
    spaced = SamplingParams(structured_outputs=StructuredOutputsParams(choice=[" a"]))
    with LLM(tmp_path, kv_cache_memory_bytes="8M") as llm:
        results = [
            *llm.chat(user("b"), params),
            *llm.generate("b", params),
            *llm.chat(user("b"), params, add_generation_prompt=False, continue_final_message=True),
            *llm.chat(user("b"), spaced),
        ]
    texts = [result.outputs[0].text for result in results]
    assert texts == [backend.decode([word, word]), " a a", " a a", " a"]
    assert texts[0] == "a a"
