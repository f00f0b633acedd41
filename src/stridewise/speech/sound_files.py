"""Decodes a sound file with libsndfile, and refuses one of which that would give only a part."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stridewise.errors import Error, FileError, InputError
from stridewise.speech.containers import SCRAP_BYTES, check_whole, past_tags, untagged
from stridewise.support.extras import require

_PIPED_BYTES = 1 << 17
_UNKNOWN_FRAMES = 1 << 62
_MP3_FRAME = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
_MP3_LENGTH = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f]")
_FORMATS = "WAV", "WAVEX", "RF64", "AIFF", "FLAC", "MP3", "OGG"
"""libsndfile reads others too, but would give a part of a damaged one as if that were all."""


@contextlib.contextmanager
def seekable(path: str) -> Iterator[int]:
    """A descriptor of the file, or of a copy if it is a pipe."""
    if "\0" in path:
        raise InputError(f"{path[:40]!r} is not a path: it has a null character.")
    with open(path, "rb", buffering=0) as file:
        if file.seekable():
            yield file.fileno()
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            yield copy.fileno()


def streams(descriptor: int, path: str) -> Generator[Any]:
    """The file's decoders, each of which must be read to its end before the next is taken.

    libsndfile stops where it expects an MP3 file to end, and would lose the rest unnoticed.
    """
    start, size = past_tags(descriptor, 0), os.fstat(descriptor).st_size
    if not _MP3_FRAME.match(os.pread(descriptor, 2, start)):
        with untagged(descriptor, start, size) as handle:
            check_whole(handle, path)
            with _opened(handle, path, size) as stream:
                yield stream
        return
    # Each of several files that were joined starts with its own length.
    while _MP3_FRAME.match(head := os.pread(descriptor, 64, start)):
        os.lseek(descriptor, start, os.SEEK_SET)
        # Without one, it would guess from the size and the first bit rate. A pipe has no size.
        source = contextlib.nullcontext if _MP3_LENGTH.search(head) else _piped
        with source(descriptor) as handle, _opened(handle, path, size) as stream:
            yield stream
        start = past_tags(descriptor, max(start + 1, os.lseek(descriptor, 0, os.SEEK_CUR)))
        if size - start <= SCRAP_BYTES and not _MP3_LENGTH.search(os.pread(descriptor, 64, start)):
            return
    raise FileError(f"{path} is damaged: its last {size - start} bytes cannot be read as sound.")


@contextlib.contextmanager
def _piped(descriptor: int) -> Iterator[int]:
    """A pipe that gives the rest of the file. Afterwards the file stands at what was not read."""
    outlet, inlet = os.pipe()
    failures: list[OSError] = []

    def feed() -> None:
        try:
            with open(inlet, "wb") as pipe:
                while content := os.read(descriptor, _PIPED_BYTES):
                    pipe.write(content)
        except OSError as error:
            failures.append(error)

    (feeder := threading.Thread(target=feed, daemon=True)).start()
    try:
        yield outlet
        unread = sum(map(len, iter(functools.partial(os.read, outlet, _PIPED_BYTES), b"")))
        os.lseek(descriptor, -unread, os.SEEK_CUR)
    finally:
        os.close(outlet)
        feeder.join()
    if failures and not isinstance(failures[0], BrokenPipeError):
        raise failures[0]


@contextlib.contextmanager
def _opened(descriptor: int, path: str, size: int) -> Iterator[Any]:
    try:
        stream = _decoder()(os.dup(descriptor))  # libsndfile closes it, even if it fails.
    except RuntimeError as error:
        why = _reason(error) if size else "it is empty"
        raise FileError(
            f"Cannot read {path} as sound: {why}. Give a WAV, FLAC or MP3 file."
        ) from None
    with stream:
        if stream.format not in _FORMATS:
            raise FileError(f"{path} is in the format {stream.format}. Convert it to WAV or FLAC.")
        if "lacks an end-of-stream" in stream.extra_info:
            raise FileError(f"{path} is truncated: its last Ogg page is missing.")
        if not stream.frames and size > SCRAP_BYTES:
            raise FileError(f"{path} is damaged: its header says that it holds no sound.")
        yield stream


def decoded(stream: Any, size: int, path: str) -> Iterator[NDArray[np.float32]]:
    count = 0
    try:
        while len(frames := stream.read(size, "float32", always_2d=True)):
            count += len(frames)
            yield frames
    except RuntimeError as error:
        raise FileError(f"{path} is damaged or truncated: {_reason(error)}.") from None
    if count < stream.frames < _UNKNOWN_FRAMES:
        raise FileError(
            f"{path} is damaged or truncated: only {count / stream.samplerate:.2f} s of its "
            f"{stream.frames / stream.samplerate:.2f} s can be read."
        )


@functools.cache
def _decoder() -> Any:
    try:
        soundfile = require("soundfile", extra="sound")
    except OSError as error:
        raise Error(f"soundfile cannot load libsndfile. Install that library: {error}") from None

    def never(_: Any) -> bool:
        """Otherwise soundfile seeks after every read, which loses an MP3 stream's bit reservoir."""
        return False

    return type("Decoder", (soundfile.SoundFile,), {"seekable": never})


def _reason(error: RuntimeError) -> str:
    words = str(getattr(error, "error_string", error)).removeprefix("Error : ").rstrip(".")
    return words[:1].lower() + words[1:]
