"""A whole saved model: the manifest, which never expires, and the cache of machine code."""

from __future__ import annotations

import contextlib
import zlib
from dataclasses import replace
from typing import Any, BinaryIO

from stridewise.compiler.compilation import Compilation
from stridewise.compiler.portable import PortableProgram
from stridewise.dtypes import Array
from stridewise.errors import FileError
from stridewise.saving import container, strict
from stridewise.saving.code import read_cache, write_cache
from stridewise.saving.manifest import read_manifest, write_manifest
from stridewise.saving.mapping import MappedFile


def write_model(compilation: Compilation, portable: PortableProgram, file: BinaryIO) -> None:
    data = container.Data()
    with portable.store.unchanged():
        manifest = write_manifest(portable, data)
        container.write(file, data, manifest, write_cache(compilation, portable, data))


def read_model(
    image: Array, name: str, target: str | None, file: MappedFile | None, **live: Any
) -> Compilation:
    """`live` holds fields of the signature that replace those in the file."""
    unchanged = file.unchanged if file else contextlib.nullcontext
    try:
        with unchanged():
            data, manifest, cache = container.read(image, name)
            with strict.reading(manifest, name) as entries:
                portable = read_manifest(entries, data)
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise FileError(f"{name} does not follow the format: {error!r}.") from error
    program = replace(portable.program, signature=replace(portable.program.signature, **live))
    portable = replace(
        portable, program=program, store=replace(portable.store, unchanged=unchanged)
    )
    if target in (None, portable.target) and (cached := read_cache(cache, portable, data, file)):
        return cached
    from stridewise.saving.recompile import recompile  # Only now is the compiler needed.

    return recompile(portable, target)
