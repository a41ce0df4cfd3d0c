import pytest

from benchmarks.harness import options


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set", "cpu_isa"], "must look like"),
        (["--set", "cpu_isa=["], "must look like"),
        (["--output-dir", __file__], "cannot make that folder"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(flags, words, capsys):
    with pytest.raises(SystemExit):
        options.parser(None, "int8").parse_args(flags)
    assert words in capsys.readouterr().err
