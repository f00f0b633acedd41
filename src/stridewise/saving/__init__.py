"""Saved models. Loading one needs no torch, and no compiler unless its code is for another chip."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import zlib
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from stridewise.compiler.portable import Recipe
from stridewise.dtypes import Array
from stridewise.errors import FileError, InputError, UnsupportedError
from stridewise.runtime.allocation import allocate
from stridewise.runtime.compiled import Compiled, check_threads
from stridewise.saving import code, container, strict
from stridewise.saving.manifest import read_manifest, write_manifest
from stridewise.saving.mapping import MappedFile
from stridewise.signature import State
from stridewise.support.files import replacing


def save(compiled: Compiled, path: str | os.PathLike[str]) -> None:
    recipe, name = _recipe_of(compiled), _spelled(path)
    with replacing(name) as file:
        if name.lower().endswith(".tosa"):
            from stridewise.runtime.tosa import only_graph  # Loading a model never needs it.

            file.write(only_graph(compiled).flatbuffer)
        else:
            _write(compiled, recipe, file)


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, target: str | None = None
) -> Compiled:
    """The model that `Compiled.save` wrote. The file holds machine code, so it must be trusted.

    Args:
        path: The file. It is mapped: if it is overwritten in place, calls raise an error.
        threads: The initial `Compiled.threads`.
        target: Compile for this instead of the target that it was saved with.
    """
    check_threads(threads)
    name = _spelled(path)
    file = MappedFile(name)
    compiled = _read(file.image, name, target, file)
    compiled.threads = threads
    return compiled


def pickled(compiled: Compiled) -> tuple[Any, ...]:
    """A saved model, and beside it the classes and the state that only a pickle can carry."""
    recipe, file = _recipe_of(compiled), io.BytesIO()
    _write(compiled, recipe, file)
    signature = recipe.outline.signature
    live: dict[str, Any] = {"state": signature.state}
    for field in ("parameters", "returns"):
        try:
            pickle.dumps(getattr(signature, field))
        except (pickle.PicklingError, AttributeError, TypeError):
            continue  # Such as a local class, for which the file has a stand-in.
        live[field] = getattr(signature, field)
    return _unpickled, (file.getvalue(), live, compiled._threads)


def _unpickled(content: bytes, live: dict[str, Any], threads: int | None) -> Compiled:
    image = allocate(len(content))
    image[:] = np.frombuffer(content, np.uint8)
    # The first pickles held the bare tensors.
    state = (x if isinstance(x, State) else State.holding("state", x) for x in live["state"])
    live["state"] = tuple(state)
    compiled = _read(image, "The pickled model", None, None, **live)
    compiled.threads = threads
    return compiled


def _spelled(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"path must be the name of a file, not {path!r:.80}.")
    return os.fsdecode(path)


def _recipe_of(compiled: Compiled) -> Recipe:
    if names := ", ".join(dict.fromkeys(compiled.report.fallbacks)):
        raise UnsupportedError(
            f"The model cannot be saved or pickled, because PyTorch runs these ops: {names}. "
            "Compile it with strict=True to see where they are called."
        )
    recipe: Recipe = compiled._recipe
    return recipe


def _write(compiled: Compiled, recipe: Recipe, file: BinaryIO) -> None:
    data = container.Data()
    with recipe.store.unchanged():
        manifest = write_manifest(recipe, data)
        container.write(file, data, manifest, code.write_cache(compiled, recipe, data))


def _read(
    image: Array, name: str, target: str | None, file: MappedFile | None, **live: Any
) -> Compiled:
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
    if target in (None, recipe.target) and (compiled := code.read_cache(cache, recipe, data, file)):
        compiled._recipe = recipe
        return compiled
    from stridewise.saving.recompile import recompile  # Only now is the compiler needed.

    return recompile(recipe, target)
