"""`engine complete` and `engine chat`. The slow tests hold trained models to transformers."""

import io
import os
import pty
import select
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from engine.cli.generation import show_reply
from tests.support.models import GPT2, SMALL, load_reference, real_folder
from tests.support.packages import run_engine

GREEDY = ["--platform", "cpu", "--dtype", "float32", "--temperature", "0"]


def reference_for(name):
    """transformers' greedy continuation of a text or of a conversation."""
    from transformers import AutoTokenizer

    model, tokenizer = load_reference(name), AutoTokenizer.from_pretrained(real_folder(name))

    def generate(prompt, tokens):
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output = model.generate(ids, max_new_tokens=tokens, do_sample=False)
        return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    return generate


@pytest.fixture(scope="module")
def reference():
    return reference_for(GPT2)


@pytest.mark.slow
def test_complete_prints_only_the_continuation(reference):
    result = run_engine("complete", GPT2, *GREEDY, "The capital of France is", "--max-tokens", "6")
    assert result.stdout == reference("The capital of France is", 6) + "\n"
    assert "cpu" in result.stderr
    assert "Cut off by --max-tokens" in result.stderr


@pytest.mark.slow
def test_complete_reads_standard_input_and_keeps_a_stop_string_s_space(reference):
    flags = ["-", "--max-tokens", "12", "--stop", " 6"]
    result = run_engine("complete", GPT2, *GREEDY, *flags, stdin="\ufeffCount:\r\n1, 2, 3,")
    before, stop, _ = reference("Count:\n1, 2, 3,", 12).partition(" 6")
    assert stop
    assert result.stdout == before + "\n"


@pytest.mark.slow
def test_chat_remembers_until_it_is_cleared():
    reference = reference_for(SMALL)
    system = {"role": "system", "content": "Be brief."}
    first, second = ({"role": "user", "content": text} for text in ("I am Ada.", "Who am I?"))
    replies = [reference([system, first], 6)]
    replies.append(
        reference([system, first, {"role": "assistant", "content": replies[0]}, second], 6)
    )
    replies.append(reference([system, second], 6))
    assert replies[1] != replies[2]

    typed = "\ufeffI am Ada.\r\n\r\nWho am I?\r\n/clear\r\nWho am I?\r\n/exit\r\nUnread\r\n"
    flags = ["--system-prompt", "Be brief.", "--max-tokens", "6"]
    result = run_engine("chat", SMALL, *GREEDY, *flags, stdin=typed)
    assert result.stdout == "\n".join(replies) + "\n"


def test_chat_answers_each_line(tiny_chat_llama):
    flags = ["--platform", "cpu", "--temperature", "0", "--max-tokens", "3"]
    result = run_engine("chat", tiny_chat_llama, *flags, stdin="Hi\n\n/clear\nHi\n")
    half = len(result.stdout) // 2
    assert result.stdout[:half].strip()
    assert result.stdout[:half] == result.stdout[half:]
    assert result.stderr.count("Cut off") == 2


def test_a_bad_sampling_flag_is_refused_before_the_model_is_sought():
    result = run_engine("complete", "/no/model", "Hello", "--top-p", "2")
    assert result.returncode == 1
    assert "top_p" in result.stderr


@pytest.mark.parametrize(("terminal", "shown"), [(True, "\\x1b[2J[b]\n"), (False, "\x1b[2J[b]\n")])
def test_a_reply_cannot_steer_a_terminal_but_is_exact_in_a_pipe(monkeypatch, terminal, shown):
    output = io.StringIO()
    output.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", output)
    choice = SimpleNamespace(text="\x1b[2J[b]", finish_reason="stop")
    show_reply([SimpleNamespace(outputs=[choice])], [])
    assert output.getvalue() == shown


@pytest.mark.slow
def test_at_a_terminal_ctrl_c_stops_a_reply_and_a_refused_message_ends_nothing():
    command = [sys.executable, "-m", "engine", "chat", real_folder(SMALL), *GREEDY, "--ignore-eos"]
    ours, theirs = pty.openpty()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Not inherited as ignored.
    process = subprocess.Popen(
        [*command, "--max-model-len", "2000"], stdin=theirs, stdout=theirs, stderr=theirs
    )
    signal.signal(signal.SIGINT, before)
    os.close(theirs)

    def read_until(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 1)
        assert b"Traceback" not in seen
        return seen

    try:
        read_until(b"> ")
        os.write(ours, b"1" * 2100 + b"\n")
        read_until(b"Error: ")
        read_until(b"> ")
        os.write(ours, b"What is the capital of France?\n")
        read_until(b"Paris")
        process.send_signal(signal.SIGINT)
        assert b"Cut off" not in read_until(b"\n> ")
        os.write(ours, b"/exit\n")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
