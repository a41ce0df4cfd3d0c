"""Sealed pages, and the folder that holds them."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np
import pytest

from engine.cli import cache
from engine.plugin import Config, Page
from engine.plugin.store import label
from engine.worker.kv import disk_folder
from engine.worker.kv.disk_files import PageFiles
from engine.worker.kv.disk_folder import OverBudgetError

HASHES = [sha256(bytes([i])).digest() for i in range(41)]
PAGES = [Page(0, 16 * i, HASHES[i - 1], HASHES[i]) for i in range(1, 41)]
DATA = np.frombuffer(b"the KV of a secret. " * 300, np.uint8)
EACH = 10_140  # Bytes that a page counts for.


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    return disk_folder.prefixes_folder()


def files(weights="a", **settings):
    return PageFiles(Config("some/model", **settings), {"weights": weights}, 16)


def size_of(root):
    return sum(page.size for entry in disk_folder.entries(root) for page in entry.pages())


def test_a_page_is_found_and_read_back_by_its_hashes_alone():
    snapshot = Page(3, 21, HASHES[1], HASHES[9])
    for page in PAGES[0], snapshot, PAGES[1]._replace(digest=HASHES[8]):
        files().write(page, DATA)
    assert files().search(HASHES[:3]) == {(0, 16, label(HASHES[1])), (3, 21, label(HASHES[9]))}
    assert files().read(snapshot, DATA.size).tobytes() == DATA.tobytes()
    assert not files("b").search(HASHES[:3])


def test_the_files_give_nothing_away_and_are_their_owners_alone(root):
    root.mkdir(0o755, parents=True)
    files().write(PAGES[0], DATA)
    paths = [root, *root.rglob("*")]
    assert not any(path.stat().st_mode & 0o077 for path in paths)
    seen = b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in paths)
    secrets = [b"secret", *(part for h in HASHES[:2] for part in (h[:8], h[:8].hex().encode()))]
    assert not any(secret in seen for secret in secrets)


def test_another_users_folder_is_not_used(monkeypatch):
    files().write(PAGES[0], DATA)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not files().search(HASHES[:2])
    with pytest.raises(PermissionError, match="another user"):
        files().write(PAGES[1], DATA)


def test_a_changed_or_foreign_file_is_a_miss_and_is_written_again():
    ours, page = files(), PAGES[0]
    others = [(files("b"), page), (ours, PAGES[1]), (ours, page._replace(table=1))]
    for store, each in (ours, page), *others:
        store.write(each, DATA)
    good = ours._path(page).read_bytes()
    faults = [good[:cut] for cut in (0, 5, 24, 3000, -1)] + [good + b"\0", bytes(len(good))]
    faults += [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in (0, 11, 12, 3000, 6039)]
    faults += [store._path(each).read_bytes() for store, each in others]
    for fault in faults:
        ours._path(page).write_bytes(fault)
        assert ours.read(page, DATA.size) is None
        ours.write(page, DATA)
        assert ours.read(page, DATA.size) is not None
    ours._path(page).unlink()
    os.mkfifo(ours._path(page))
    assert ours.read(page, DATA.size) is None


def test_the_least_recently_used_pages_go_whichever_model_they_are_of(root):
    old, new = (files(name, disk_cache_bytes=10 * EACH) for name in "ab")
    for age, page in enumerate(PAGES[:8]):
        old.write(page, DATA)
        os.utime(old._path(page), (age, age))
    old.search(HASHES[:3])
    (root / "notes.txt").write_text("Not ours.")
    for page in PAGES[:6]:
        new.write(page, DATA)
        assert size_of(root) <= 10 * EACH
    assert [old.read(page, DATA.size) is not None for page in PAGES[:4]] == [1, 1, 0, 0]
    assert len(new.search(HASHES)) == 6
    assert (root / "notes.txt").exists()


def test_an_hours_writes_are_bounded_over_restarts_and_clears(root, monkeypatch):
    for page in PAGES[:3]:
        files(disk_cache_hourly_bytes=3 * EACH).write(page, DATA)
    disk_folder.clear(root)
    with pytest.raises(OverBudgetError):
        files("b", disk_cache_hourly_bytes=3 * EACH).write(PAGES[3], DATA)
    later = disk_folder.time.time() + 3720
    monkeypatch.setattr(disk_folder.time, "time", lambda: later)
    files("b", disk_cache_hourly_bytes=3 * EACH).write(PAGES[3], DATA)


@pytest.mark.parametrize("ledger", ["", "[", '{"version": 2}', '{"version": 1, "size": NaN}'])
def test_a_lost_ledger_is_counted_again(root, ledger):
    for page in PAGES[:3]:
        files().write(page, DATA)
        (root / "ledger").write_text(ledger)
    files().write(PAGES[3], DATA)
    assert json.loads((root / "ledger").read_text())["size"] == size_of(root)


def test_it_leaves_room_on_a_disk_that_is_nearly_full(root, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=100 << 30, free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="no room"):
        files().write(PAGES[0], DATA)
    assert not size_of(root)


def test_servers_that_write_trim_and_clear_at_once_keep_the_bound(root):
    def serve(number):
        store = files("ab"[number % 2], disk_cache_bytes=7 * EACH)
        for page in PAGES:
            store.write(page, data := DATA ^ page.length % 251)
            assert (read := store.read(page, DATA.size)) is None or (read == data).all()
            if page.length == 160:
                disk_folder.clear(root)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))
    assert 0 < size_of(root) == json.loads((root / "ledger").read_text())["size"] <= 7 * EACH


def test_the_cache_command_lists_and_clears_it(root, capsys):
    for page in PAGES[:3]:
        files().write(page, DATA)
    cache.list_entries(as_json=True)
    [entry] = json.loads(capsys.readouterr().out)["prefixes"]["entries"]
    assert (entry["model"], entry["pages"], entry["size_bytes"]) == ("some/model", 3, size_of(root))
    cache.list_entries()
    cache.clear()
    printed = capsys.readouterr().out
    assert "some/model" in printed
    assert f"Removed 1 entry from {root}." in printed
    assert os.listdir(root) == ["ledger"]
