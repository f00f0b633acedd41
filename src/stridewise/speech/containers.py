"""Where the sound lies in a file, and whether it is all there, from its tags and headers."""

from __future__ import annotations

import contextlib
import os
import re
import struct
import tempfile
from collections.abc import Iterator

from stridewise.errors import FileError

_COPIED_BYTES = 1 << 17
_UNKNOWN_BYTES = 0x7F00_0000
"""A program that writes a WAV file to a pipe gives about 2 or 4 GiB as its size."""
SCRAP_BYTES = 4096
"""What a header, or an encoder's last frames of padding, may take."""
_SHORT_TAG_BYTES = 128
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_SIZE_FIELDS = {b"RIFF": "<4xI", b"RIFX": ">4xI", b"RF64": "<20xQ", b"FORM": ">4xI"}
"""Where each kind of WAV or AIFF file gives its size, less the first 8 bytes."""


def past_tags(descriptor: int, start: int) -> int:
    """Skips ID3 and APE tags, and the zeros that some programs pad them with."""
    while True:
        head = os.pread(descriptor, SCRAP_BYTES, start)
        if head.startswith(b"ID3"):
            start += 10 + sum((byte & 127) << 7 * i for i, byte in enumerate(head[9:5:-1]))
        elif head.startswith(b"APETAGEX"):
            start += 32 + int.from_bytes(head[12:16], "little")
        elif head.startswith(b"TAG"):
            start += _SHORT_TAG_BYTES
        elif head.startswith(b"\0"):
            start += len(head) - len(head.lstrip(b"\0"))
        else:
            return start


@contextlib.contextmanager
def untagged(descriptor: int, start: int, size: int) -> Iterator[int]:
    """The file at its beginning, or a copy of it without the tags that a tagger put around it."""
    end, last = size, os.pread(descriptor, 3, max(size - _SHORT_TAG_BYTES, 0))
    if os.pread(descriptor, 4, start) == b"fLaC" and last == b"TAG":
        end -= _SHORT_TAG_BYTES  # libFLAC takes it for a damaged frame.
    if os.pread(descriptor, 3, 0) != b"ID3":
        start = 0  # Some formats begin with zeros.
    if (start, end) == (0, size):
        os.lseek(descriptor, 0, os.SEEK_SET)
        yield descriptor
        return
    with tempfile.TemporaryFile() as copy:
        for at in range(start, end, _COPIED_BYTES):
            copy.write(os.pread(descriptor, min(_COPIED_BYTES, end - at), at))
        copy.seek(0)
        yield copy.fileno()


def check_whole(descriptor: int, path: str) -> None:
    """Refuses a file of which libsndfile would give only a part, as if that were all."""
    size, head = os.fstat(descriptor).st_size, os.pread(descriptor, 4, 0)
    find_end = {b"RIFF": _wav_end, b"OggS": _ogg_end}.get(head)
    promised = _promised_bytes(descriptor) or size
    end = find_end(descriptor, size) if find_end else min(promised + 8, size)
    # Some programs count the first 8 bytes too, or a last byte of padding that they leave out.
    if end > size or promised > size + 1:
        raise FileError(f"{path} is truncated: it ends before its header says.")
    if (rest := size - past_tags(descriptor, end)) > SCRAP_BYTES:
        raise FileError(
            f"{path} is damaged, or is several files that were joined: its last {rest} bytes lie "
            "outside the sound that its header describes."
        )


def _wav_end(descriptor: int, size: int) -> int:
    """Where its samples and the chunks after them end. A recorder that died left that too early."""
    start, has_samples = 12, False
    while len(head := os.pread(descriptor, 8, start)) == 8:
        name, length = struct.unpack("<4sI", head)
        if not _CHUNK_NAME.match(name) or name == b"RIFF":
            break
        if name == b"data":
            has_samples = True
            if not 0 < length < _UNKNOWN_BYTES:
                return size
            if start + length > size:  # The chunk's header may have been counted.
                return int(start + length)
        elif start + length > size:
            break
        start += 8 + length
        if length % 2 and os.pread(descriptor, 1, start) == b"\0":  # Some leave the padding out.
            start += 1
    return min(start, size) if has_samples else size


def _ogg_end(descriptor: int, size: int) -> int:
    """Where the pages of its first recording end."""
    start, has_begun = 0, False
    while (page := os.pread(descriptor, 27 + 255, start).ljust(27, b"\0")).startswith(b"OggS"):
        is_opening, parts = page[5] & 2, page[26]
        if is_opening and has_begun:
            break
        start, has_begun = start + 27 + parts + sum(page[27 : 27 + parts]), not is_opening
    return start


def _promised_bytes(descriptor: int) -> int | None:
    head = os.pread(descriptor, 32, 0).ljust(32, b"\0")
    if not (field := _SIZE_FIELDS.get(head[:4])):
        return None
    promised: int = struct.unpack_from(field, head)[0]
    return promised if promised < _UNKNOWN_BYTES else None
