"""Sound from a file or an array, as blocks of mono f32 samples. No file is ever whole in memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stridewise.errors import InputError
from stridewise.speech import sound_files
from stridewise.support.extras import require
from stridewise.support.files import explained

Samples: TypeAlias = NDArray[np.float32]

_BLOCK = 1 << 17
_MOST_CHANNELS = 8
"""Of an array. More are probably a batch, or features."""
_LOUDEST = 100
"""A mix of floats may pass 1 by a little. Beyond this, they are integers that were never scaled."""


def blocks(sound: Any, rate: int) -> Iterator[Samples]:
    """The samples of a file, resampled to `rate`, or those of an array that has this rate."""
    if isinstance(sound, str | os.PathLike):
        return _file_blocks(os.fsdecode(sound), rate)
    return _array_blocks(_as_frames(sound))


def _as_frames(sound: Any) -> NDArray[Any]:
    """An array of [frames, channels]."""
    kinds = "Sound must be a file's path or an array of samples"
    try:
        array = np.asarray(sound)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{kinds}, and NumPy cannot read this one: {error}") from None
    if not array.ndim or (isinstance(sound, list | tuple) and array.dtype.kind in "SUO"):
        raise InputError(f"{kinds}, not a {type(sound).__name__}.")
    if isinstance(sound, list | tuple) and array.ndim > 1:
        raise InputError(f"{kinds}, not a list of them. Transcribe one at a time.")
    if array.dtype.kind != "f" and array.dtype.name not in ("int16", "int32", "uint8"):
        raise InputError(
            f"Samples must be floats from -1 to 1, or int16, int32 or uint8, not {array.dtype}."
        )
    if array.ndim == 1 or not array.size:
        return array.reshape(-1, 1)
    if array.ndim > 2 or min(array.shape) > _MOST_CHANNELS:
        raise InputError(
            f"Samples must have one axis for time, and at most one more, of up to {_MOST_CHANNELS} "
            f"channels. These have the shape {array.shape}."
        )
    return array if len(array) >= array.shape[1] else array.T


def _array_blocks(frames: NDArray[Any]) -> Iterator[Samples]:
    for start in range(0, len(frames), _BLOCK):
        with np.errstate(over="ignore"):  # What overflows is refused with the other infinities.
            block = frames[start : start + _BLOCK].astype(np.float32)
        if frames.dtype.kind in "iu":
            block /= 2 ** (8 * frames.itemsize - 1)
            block -= frames.dtype.kind == "u"
        yield _mono(block, "The sound")


def _mono(frames: Samples, name: str) -> Samples:
    if not np.isfinite(peak := np.abs(frames).max()):
        raise InputError(f"{name} has samples that are NaN or infinite.")
    if peak > _LOUDEST:
        raise InputError(
            f"{name} has a sample of {peak:g}, which is far too large: floats must be from -1 to "
            "1. If they came from 16-bit integers, divide them by 32768."
        )
    # NumPy's `mean` is slow along a short axis.
    first, *others = frames.T / np.float32(frames.shape[1])
    mixed: Samples = sum(others, first)
    return mixed


def _file_blocks(path: str, rate: int) -> Iterator[Samples]:
    soxr = require("soxr", extra="sound")
    with (
        explained(f"Cannot read {path}"),
        sound_files.seekable(path) as descriptor,
        contextlib.closing(sound_files.streams(descriptor, path)) as streams,
    ):
        for stream in streams:
            resampler = soxr.ResampleStream(stream.samplerate, rate, 1)
            # A block's length is bounded on both sides of the resampler.
            size = max(1, min(_BLOCK, _BLOCK * stream.samplerate // rate) // stream.channels)
            for frames in sound_files.decoded(stream, size, path):
                yield resampler.resample_chunk(_mono(frames, path))
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
