"""The on-disk cache. It can only save time: whatever goes wrong with it reads as a miss.

An entry is one file, named by the digest of its key. It holds a digest of the name and the value,
then the value, and appears by an atomic rename, so concurrent processes need no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path

from stridewise.support.files import PARTIAL, replacing

MOST_BYTES = 256 << 20

_SHELVES = 256
"""Entries are spread over this many folders, each of which is trimmed on its own."""
_DIGEST_BYTES = 32
_OURS = re.compile(rf"[0-9a-f]{{64}}(\.\w+)?|{re.escape(PARTIAL)}\w+")


def folder() -> Path:
    if chosen := os.environ.get("STRIDEWISE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or os.path.expanduser("~/.cache")) / "stridewise"


def read(key: object) -> bytes | None:
    """The value for `key`, whose `repr` must identify it."""
    path = _path(key)
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, value = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if digest != _digest(path, value):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # Trimming goes by when an entry was last used.
    return value


def write(key: object, value: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path, is_durable=False) as file:  # The digest shows a torn entry.
            file.write(_digest(path, value) + value)
        _trim(path.parent)


def _path(key: object) -> Path:
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    return folder() / name[:2] / name


def _digest(path: Path, value: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + value).digest()


def _trim(shelf: Path) -> None:
    """Drop the least recently used entries. Files that are not ours are never touched."""
    entries = [(path, path.stat()) for path in shelf.iterdir() if _OURS.fullmatch(path.name)]
    size = 0
    for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
        size += status.st_size
        if size > MOST_BYTES // _SHELVES:
            path.unlink(missing_ok=True)
