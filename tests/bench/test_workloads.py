from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from engine.plugin import Config, EngineError
from engine_bench.options import Workload
from engine_bench.workloads import Requests
from tests.support.models import GPT2, real_folder

LINES = [
    '{"prompt": "caf\u00e9\u2028au lait", "max_tokens": 5}',
    '{"messages": [{"role": "user", "content": "Hi"}], "id": 7}',
    '{"custom_id": "a", "body": {"prompt": [4, 5], "max_completion_tokens": 2.0}}',
]


def prompts(requests, count, vocab_size=1000):
    return [request.prompt for request in requests.draw(count, vocab_size)]


def from_file(tmp_path, content):
    (tmp_path / "in.jsonl").write_bytes(content)
    return Requests(Workload(dataset_path=tmp_path / "in.jsonl", output_len=9), seed=0)


def test_a_seed_repeats_the_prompts_but_no_draw_repeats_another():
    one, other = (Requests(Workload(input_len=20), seed=3) for _ in range(2))
    first = prompts(one, 4)
    assert first == prompts(other, 4)
    assert len({tuple(prompt) for prompt in first + prompts(one, 4)}) == 8
    assert {len(prompt) for prompt in first} == {20}


def test_a_shared_prefix_is_followed_by_each_prompts_own_tokens():
    drawn = prompts(Requests(Workload(prefix_len=30, input_len=10), seed=0), 5)
    assert len({tuple(prompt[:30]) for prompt in drawn}) == 1
    assert len({tuple(prompt[30:]) for prompt in drawn if len(prompt) == 40}) == 5


def test_each_random_word_is_one_token_of_a_real_vocabulary():
    [text] = prompts(Requests(Workload(input_len=2000), seed=0), 1, vocab_size=None)
    tokenizer = Tokenizer.from_file(str(real_folder(GPT2) / "tokenizer.json"))
    assert len(tokenizer.encode(text).ids) == 2000


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n",
        "\n".join(LINES).replace('"max_tokens"', '"Max_Tokens "'),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    requests = from_file(tmp_path, text.encode())
    assert requests.default_count(16) == 3
    assert [(each.prompt, each.messages, each.max_tokens) for each in requests.draw(4, None)] == [
        ("caf\u00e9\u2028au lait", None, 5),
        (None, [{"role": "user", "content": "Hi"}], 9),
        ([4, 5], None, 2),
        ("caf\u00e9\u2028au lait", None, 5),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "is empty"),
        (b'{"prompt": "a"}\n\n{"prompt": ', "line 3: Each line must be one JSON object"),
        pytest.param(b"[" * 100_000, "line 1: Each line must be one JSON object", id="nested"),
        (b'{"text": "a"}', 'either "prompt" or "messages"'),
        (b'{"prompt": ["a"]}', "text or a list of token ids"),
        (b'{"messages": "a"}', "list of objects"),
        (b'{"prompt": "a", "max_tokens": 0}', "whole number from 1"),
        (b'{"prompt": "a", "max_tokens": NaN}', "whole number from 1"),
        ('{"prompt": "a"}'.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(EngineError, match=message):
        from_file(tmp_path, content)


def test_flags_that_contradict_the_workload_are_refused():
    with pytest.raises(EngineError, match="go together"):
        Requests(Workload(dataset_name="jsonl"), seed=0)
    with pytest.raises(EngineError, match="--prefix-len is for"):
        Requests(Workload(dataset_name="random", prefix_len=8), seed=0)


def test_random_prompts_get_speculation_only_if_it_is_asked_for(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}')
    random, real = Requests(Workload(), 0), Requests(Workload(dataset_path=file), 0)
    default, asked = Config("m"), Config("m", speculative_config={"method": "ngram"})
    assert random.engine_config(default).speculative_config == {"method": "none"}
    asked = replace(asked, disk_cache=True)
    assert random.engine_config(asked) == asked
    assert real.engine_config(default) == replace(default, disk_cache=False)
