"""The bytes of a saved model: a header, then data, a manifest and a cache, each with a checksum.

`docs/reference/file-format.md` specifies them. What a released version wrote must load for ever.
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from stridewise.dtypes import Array
from stridewise.errors import FileError
from stridewise.runtime.allocation import aligned
from stridewise.weights.packing import as_bytes

VERSION = 2

MAGIC = b"\x89STRIDE\n"
_START = struct.Struct("<8sII")  # The magic, the version, and a checksum of those two.
_SECTIONS = struct.Struct("<QIQIQI8x")  # A length and a checksum for each.
HEADER_BYTES = 64  # Its last four are a checksum of the others.
_NAMES = "data", "manifest", "cache"


class Contents(NamedTuple):
    data: Array
    manifest: Any
    cache: Any


class Data:
    """The data section while it is being laid out. It copies nothing that is contiguous."""

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self._size = 0
        self._starts: dict[bytes, int] = {}

    def add(self, array: Array) -> list[int]:
        """The span that `array` will have: its offset and its length. Equal arrays share one."""
        data = as_bytes(array)
        if (digest := hashlib.sha256(data.data).digest()) not in self._starts:
            self._starts[digest] = self._size
            self._size += aligned(data.size)
            self.chunks += data.data, bytes(aligned(data.size) - data.size)
        return [self._starts[digest], data.size]


def spanned(data: Array, span: Sequence[int]) -> Array:
    start, size = span
    if start != aligned(start) or not 0 <= start <= start + size <= data.size:
        raise ValueError(f"{span} is not a span of the data")
    return data[start : start + size]


def write(file: BinaryIO, data: Data, manifest: Any, cache: Any) -> None:
    file.write(bytes(HEADER_BYTES))
    table: list[int] = []
    for chunks in (data.chunks, [_deflated(manifest)], [_deflated(cache)]):
        length = checksum = 0
        for chunk in chunks:
            file.write(chunk)
            length, checksum = length + len(chunk), zlib.crc32(chunk, checksum)
        table += length, checksum
    start = _sealed(MAGIC + VERSION.to_bytes(4, "little"))
    file.seek(0)
    file.write(_sealed(start + _SECTIONS.pack(*table)))


def read(image: Array, name: str) -> Contents:
    """What the bytes `image` hold, once every one of them has been checked."""
    data, *documents = checked_sections(image, name)
    return Contents(data, *(json.loads(zlib.decompress(x.data)) for x in documents))


def checked_sections(image: Array, name: str) -> list[Array]:
    def refusal(problem: str) -> FileError:
        return FileError(f"{name} is {problem}. Copy it again, or save the model again.")

    header = image[:HEADER_BYTES].tobytes()
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise FileError(f"{name} is not a saved Stridewise model: `Compiled.save` writes those.")
    if len(header) >= _START.size and _is_sealed(header[: _START.size]):
        version = _START.unpack_from(header)[1]
        if version > VERSION:
            raise FileError(
                f"{name} has format version {version}, which is newer than the {VERSION} that this "
                "release reads. Upgrade Stridewise."
            )
    if len(header) < HEADER_BYTES:
        raise refusal(f"truncated: it has only {len(header)} bytes")
    if not _is_sealed(header):
        raise refusal("damaged, or of a newer format version: its header fails its checksum")
    table = _SECTIONS.unpack_from(header, _START.size)
    size = HEADER_BYTES + sum(table[::2])
    if image.size != size:
        problem = "truncated" if image.size < size else "damaged"
        raise refusal(f"{problem}: it has {image.size:,} bytes, and should have {size:,}")
    sections, rest = [], image[HEADER_BYTES:]
    for section, length, checksum in zip(_NAMES, table[::2], table[1::2]):
        sections.append(rest[:length])
        rest = rest[length:]
        if zlib.crc32(sections[-1].data) != checksum:
            raise refusal(f"damaged: its {section} section fails its checksum")
    return sections


def _deflated(document: Any) -> bytes:
    return zlib.compress(json.dumps(document, separators=(",", ":")).encode())


def _sealed(content: bytes) -> bytes:
    return content + zlib.crc32(content).to_bytes(4, "little")


def _is_sealed(content: bytes) -> bool:
    return content == _sealed(content[:-4])
