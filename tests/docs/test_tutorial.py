"""A vendor's first afternoon: the plugin tutorial as printed, in an environment of its own."""

import json
import re
from functools import partial

import pytest

from tests.docs.pages import TUTORIAL, blocks
from tests.support.models import SMALL, is_refused, real_folder
from tests.support.venvs import layered_venv, shell


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, tiny_chat_llama):
    """A function that runs more commands where the tutorial ends, and what the tutorial printed."""
    folder = tmp_path_factory.mktemp("tutorial")
    environment = layered_venv(folder / "venv")
    steps = [
        f"cat > {b.file} <<'END'\n{b.code}END\n" if b.file else b.code for b in blocks(TUTORIAL)
    ]
    model = str(tiny_chat_llama) if is_refused(SMALL) else SMALL
    output = shell("".join(steps).replace(SMALL, model), folder, environment)
    return partial(shell, cwd=folder / "engine-acme", environment=environment), output


@pytest.mark.slow
def test_it_ends_with_a_selected_and_conformant_native_kernel(tutorial):
    run, output = tutorial
    for block in blocks(TUTORIAL):
        if SMALL not in block.code:
            block.check_output(output)
    assert "Selected: acme (ranked above" in output
    assert re.search(r"native ops +rms_norm\n", output)
    assert "times as fast as the reference" in output
    assert "--acme-reserve-bytes SIZE" in run("engine serve --help")
    report = json.loads(run("ACME_VISIBLE_DEVICES= engine doctor --json"))
    assert {p["name"]: p["status"] for p in report["platforms"]}["acme"] == "hidden"


@pytest.mark.slow
def test_its_model_says_what_the_page_promises(tutorial):
    real_folder(SMALL)
    promising = [block for block in blocks(TUTORIAL) if SMALL in block.code and block.promised]
    assert promising
    for block in promising:
        block.check_output(tutorial[1])


@pytest.mark.slow
def test_the_check_catches_the_mistake_that_it_suggests(tutorial):
    run, _ = tutorial
    [compile_it] = (block.code for block in blocks(TUTORIAL) if block.code.startswith("cc "))
    spoil = "sed -i 's/x += stride/x += width/' engine_acme/kernels.c"
    output = run(f"{spoil}\n{compile_it}engine plugin check acme --only ops", status=1)
    assert re.search(r"(?i)fail.*rms_norm|rms_norm.*fail", output)
