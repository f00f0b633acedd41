"""A whole saved model: the manifest, which never expires, and the cache of machine code."""

from __future__ import annotations

import contextlib
import zlib
from dataclasses import replace
from typing import Any, BinaryIO

from stridewise.compiler.compilation import Compilation
from stridewise.compiler.portable import Recipe
from stridewise.dtypes import Array
from stridewise.errors import FileError
from stridewise.saving import container, strict
from stridewise.saving.code import read_cache, write_cache
from stridewise.saving.manifest import read_manifest, write_manifest
from stridewise.saving.mapping import MappedFile


def write_model(compilation: Compilation, recipe: Recipe, file: BinaryIO) -> None:
    data = container.Data()
    with recipe.store.unchanged():
        manifest = write_manifest(recipe, data)
        container.write(file, data, manifest, write_cache(compilation, recipe, data))


def read_model(
    image: Array, name: str, target: str | None, file: MappedFile | None, **live: Any
) -> Compilation:
    """`live` holds fields of the signature that replace those in the file."""
    unchanged = file.unchanged if file else contextlib.nullcontext
    try:
        with unchanged():
            data, manifest, cache = container.read(image, name)
            with strict.reading(manifest, name) as entries:
                recipe = read_manifest(entries, data)
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise FileError(f"{name} does not follow the format: {error!r}.") from error
    outline = replace(recipe.outline, signature=replace(recipe.outline.signature, **live))
    recipe = replace(recipe, outline=outline, store=replace(recipe.store, unchanged=unchanged))
    if target in (None, recipe.target) and (cached := read_cache(cache, recipe, data, file)):
        return cached
    from stridewise.saving.recompile import recompile  # Only now is the compiler needed.

    return recompile(recipe, target)
