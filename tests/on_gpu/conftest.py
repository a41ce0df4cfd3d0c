"""Tests that need a real GPU. `make gpu-check` runs them, and so does `pytest tests/on_gpu`.

They are left out of a run with other tests, which have Triton's interpreter on.
"""

import os
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--platform", help="serve the models on this one, even if it is not a GPU")


def pytest_configure(config):
    here = Path(__file__).resolve().parent
    if all(Path(each).resolve().is_relative_to(here) for each in config.args):
        os.environ["TRITON_INTERPRET"] = "0"  # Nothing has imported Triton yet.


def pytest_ignore_collect(collection_path, config):
    if config.getoption("platform", None) == "cpu":
        return collection_path.name not in ("test_models.py", "test_server.py") or None
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return interpreted or not torch.accelerator.is_available() or None


@pytest.fixture(scope="session")
def platform(request):
    """The name that was given, or else that of torch's GPU."""
    if given := request.config.getoption("platform", None):
        return given
    return "rocm" if torch.version.hip else torch.accelerator.current_accelerator().type
