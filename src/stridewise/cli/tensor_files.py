"""Arrays in .npy, .npz and safetensors files."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from stridewise import dtypes
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.support.files import replacing

SUFFIXES = (".npy", ".npz", ".safetensors")
_SAFETENSORS_TYPES = {
    **{f"{kind[0].upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"F{n}": f"float{n}" for n in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


class Given(NamedTuple):
    name: str | None
    """None for an array that is matched by position."""
    array: Array
    path: str


def read(specifications: Sequence[str]) -> list[Given]:
    """The arrays of each `FILE` or `NAME=FILE`."""
    found = []
    for path in specifications:
        name = None
        if "=" in path and not os.path.exists(path):
            name, path = path.split("=", 1)
        arrays = _read(os.path.expanduser(path))
        if not arrays or (name and len(arrays) > 1):
            wanted = f"one for '{name}'" if name else "at least one"
            raise InputError(f"{path} holds {len(arrays)} arrays, but must hold {wanted}.")
        found += [Given(name or key, array, path) for key, array in arrays]
    return found


def _read(path: str) -> list[tuple[str | None, Array]]:
    """The content decides the format, so that a pipe or a wrong suffix does no harm."""
    content = Path(path).read_bytes()
    try:
        if content[8:9] == b"{":  # A safetensors file starts with the length of its JSON header.
            return [(name, _from_bytes(**x)) for name, x in safetensors.deserialize(content)]
        loaded = np.load(file := io.BytesIO(content))
        if isinstance(loaded, np.ndarray):
            if file.read(1):
                raise ValueError("there is more after its first array")
            return [(None, loaded)]
        arrays = dict(loaded)
        if not all(isinstance(x, np.ndarray) for x in arrays.values()):
            raise ValueError("it is an archive of other things, as torch.save writes")
        return [(None if x == f"arr_{i}" else x, arrays[x]) for i, x in enumerate(arrays)]
    except Exception as error:  # The readers raise a dozen kinds between them.
        # NumPy takes any content that it does not know for a pickle.
        if isinstance(error, EOFError | zipfile.BadZipFile) or "pickled" in str(error):
            raise InputError(
                f"{path} is not a whole .npy, .npz or safetensors file. numpy.save and numpy.savez "
                "write the first two."
            ) from None
        raise InputError(f"{path} cannot be read as arrays: {error}.") from None


def _from_bytes(dtype: str, shape: Sequence[int], data: bytearray) -> Array:
    if dtype not in _SAFETENSORS_TYPES:
        raise ValueError(f"its type {dtype} is not supported")
    return np.frombuffer(data, dtypes.BY_NAME[_SAFETENSORS_TYPES[dtype]].numpy).reshape(shape)


def write(path: str, arrays: Mapping[str, Array]) -> None:
    suffix = Path(path).suffix.lower()
    if suffix == ".npy" and len(arrays) != 1:
        raise InputError(
            f"An .npy file holds one array, and the model returns {', '.join(arrays) or 'none'}. "
            "Write .npz or .safetensors, or choose one with --select."
        )
    with replacing(path) as file:
        if suffix == ".safetensors":
            try:
                dense = {name: np.array(x, order="C") for name, x in arrays.items()}
                file.write(safetensors.numpy.save(dense))
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} cannot hold the results: {error}. Write .npz.") from None
        elif suffix == ".npy":
            (array,) = arrays.values()
            np.save(file, _in_numpys_types(array))
        else:  # `savez` would take results named `file` or `allow_pickle` for its own arguments.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _in_numpys_types(array))


def _in_numpys_types(array: Array) -> Array:
    """NumPy's format cannot name bfloat16 or FP8, and float32 holds them exactly."""
    return array.astype(np.float32) if dtypes.BY_NAME[array.dtype.name].variant else array
