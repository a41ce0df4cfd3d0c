"""A page as a file, which tells nothing but its size to someone who lacks its tokens.

It is a header, a random nonce, and the page sealed with AES-256-GCM. The key is derived from the
hash of the tokens, which is never stored, and from all else that the bits depend on. So a file that
is torn, changed, moved or from another model fails its seal.

Its folder is named after the hash of the blocks before it, so one listing finds the pages that
follow them. Its own name is its table and its length, both masked, and its label.
"""

import json
import os
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from engine.plugin import Config, Page
from engine.plugin.store import Listing, label
from engine.worker.kv.disk_folder import Entry, Writer, check_private, prefixes_folder

VERSION = 1
_HEADER = b"engine-page" + bytes([VERSION])
_NONCE, _TAG = 12, 16
_START = len(_HEADER) + _NONCE
_NAME = struct.Struct(">Q16s")  # The table above the length's 32 bits, and the label.
_LONGEST_GAP = 64  # A search ends after so many blocks' edges with no page.


class PageFiles:
    def __init__(self, config: Config, factors: Mapping[str, str], page_tokens: int) -> None:
        facts = {"version": VERSION, "factors": dict(factors)}
        self._key = blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=32).digest()
        self._page_tokens = page_tokens
        self.root = prefixes_folder()
        self._folder = self.root / self._key[:16].hex()
        bounds = config.disk_cache_bytes, config.disk_cache_hourly_bytes
        self._writer = Writer(Entry(self._folder), facts | {"model": config.model}, *bounds)

    def search(self, hashes: Sequence[bytes]) -> Listing:
        """See `Transfers.searches`. The full pages that it finds count as used."""
        try:
            check_private(self.root)
        except OSError:  # A write will say what is wrong.
            return frozenset()
        found, used, gap = set(), [], 0
        for index, parent in enumerate(hashes):
            (folder, mask), gap = self._place(parent), gap + 1
            following = [label(digest) for digest in hashes[index + 1 : index + 2]]
            for name in _names(folder):
                with suppress(ValueError, struct.error):
                    masked, own = _NAME.unpack(bytes.fromhex(name))
                    (table, length), gap = divmod(masked ^ mask, 1 << 32), 0
                    if own in following:
                        used.append(f"{folder}/{name}")
                    if own in following or length % self._page_tokens:
                        found.add((table, length, own))
            if gap > _LONGEST_GAP:
                break
        for path in reversed(used):  # The end of a prefix is removed before its start.
            with suppress(OSError):
                os.utime(path)
        return frozenset(found)

    def read(self, page: Page, size: int) -> np.ndarray | None:
        """Its `size` bytes. None if it is missing or damaged, and then it can be written again."""
        path, sealed = self._path(page), np.empty(_START + size + _TAG + 1, np.uint8).data
        data = np.empty(size, np.uint8)
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                whole = file.readinto(sealed) == len(sealed) - 1
            if whole and sealed[: len(_HEADER)] == _HEADER:
                nonce, body = sealed[len(_HEADER) : _START], sealed[_START:-1]
                self._cipher(page).decrypt_into(nonce, body, _HEADER, data.data)
                with suppress(OSError):
                    os.utime(path)
                return data
        except FileNotFoundError:
            return None
        except (OSError, InvalidTag):
            pass
        with suppress(OSError):
            path.unlink()
        return None

    def write(self, page: Page, data: np.ndarray) -> None:
        sealed, nonce = np.empty(_START + data.size + _TAG, np.uint8).data, os.urandom(_NONCE)
        sealed[:_START] = _HEADER + nonce
        self._cipher(page).encrypt_into(nonce, data.data, _HEADER, sealed[_START:])
        self._writer.write(self._path(page), sealed)

    def _cipher(self, page: Page) -> AESGCM:
        secret = page.digest + page.table.to_bytes(4)
        return AESGCM(blake2b(secret, digest_size=32, key=self._key, person=b"seal").digest())

    def _place(self, parent: bytes) -> tuple[str, int]:
        """The folder of the pages that follow a hash, and the mask of their names."""
        derived = blake2b(parent, digest_size=24, key=self._key, person=b"place").digest()
        return f"{self._folder}/{derived[:16].hex()}", int.from_bytes(derived[16:])

    def _path(self, page: Page) -> Path:
        folder, mask = self._place(page.parent)
        name = _NAME.pack((page.table << 32 | page.length) ^ mask, label(page.digest))
        return Path(folder, name.hex())


def _names(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []
