"""Tests that need a real GPU. `make gpu-check` runs them.

By hand: `pytest --confcutdir tests/on_gpu tests/on_gpu`. That flag keeps out tests/conftest.py,
which would turn on Triton's interpreter and import libraries that a GPU machine may lack.
"""

import os

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--platform", help="serve the models on this one, even if it is not a GPU")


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
