"""Graph modes, on a plugin whose graphs replay launches as a device's do."""

import pytest

from tests.support.compiling import assert_like_eager

BATCHES = [(1,), (3,), (5, 2, 4), (13,), (22,)]
PIECEWISE = {("piecewise", "decode"), ("piecewise", "mixed")}
BOTH = {("full", "decode"), ("piecewise", "mixed")}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """One for all of these tests: the graph mode is no part of the key."""
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "graphs-cache"))


@pytest.mark.parametrize(
    ("captures", "mode", "replayed", "said"),
    [
        ("all", "none", set(), "no graphs (as asked)"),
        ("all", "piecewise", PIECEWISE, "piecewise graphs (as asked)"),
        ("all", "full", {("full", "decode"), ("full", "mixed")}, "full graphs (as asked)"),
        (
            "all",
            "auto",
            BOTH,
            "piecewise ones for the rest (the attention backend can be captured)",
        ),
        ("decoding", "full", BOTH, "(the attention backend can be captured only for decoding)"),
        (
            "nothing",
            "auto",
            PIECEWISE,
            "piecewise graphs (the attention backend cannot be captured)",
        ),
    ],
)
def test_the_mode_follows_the_attention_backend(acme, tiny_llama, captures, mode, replayed, said):
    settings = {"acme_graphs": True, "acme_captures": captures, "graph_mode": mode}
    notes = assert_like_eager(tiny_llama, batches=BATCHES, **settings)
    assert said in notes["kernels"]
    assert {kind for kind in acme.EVENTS if kind[0] in ("full", "piecewise")} == replayed


def test_a_wrapper_that_works_from_a_recording_gets_no_compiled_code(tiny_llama):
    notes = assert_like_eager(tiny_llama, platform="cpu", compile_backend="eager")
    assert "no graphs (the device cannot capture compiled code)" in notes["kernels"]
