from pathlib import Path

import pytest

from engine.discovery import selection
from engine.discovery.probe import probe


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache's folder."""
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "the cache's folder"))
    return tmp_path / "the cache's folder" / "compile"


@pytest.fixture(scope="session")
def verdicts():
    return {}


@pytest.fixture(autouse=True)
def acme(tmp_path, monkeypatch, verdicts):
    """Install the plugin in acme/, for this process and its children. Gives its device's module."""
    metadata = tmp_path / "site" / "engine_acme-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: engine-acme\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[engine.plugins.v1]\nacme = acme_plugin\n")
    for folder in (metadata.parent, Path(__file__).parent / "acme"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")

    def probe_once(jobs):  # These tests start many engines, and a probe takes two processes.
        if tuple(jobs) not in verdicts:
            verdicts[tuple(jobs)] = probe(jobs)
        return verdicts[tuple(jobs)]

    monkeypatch.setattr(selection, "probe", probe_once)
    import acme_device
    import acme_plugin  # noqa: F401

    acme_device.EVENTS.clear()
    return acme_device


@pytest.fixture
def device(acme):
    import acme_plugin

    return acme.AcmeDevice(acme_plugin.Options())
