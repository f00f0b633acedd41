"""The tensors in a call's arguments and results, as arrays for tools to look at."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stridewise.coords import Var
from stridewise.dtypes import Array
from stridewise.ir.program import Program
from stridewise.runtime.placement import storage_views
from stridewise.runtime.tensors import to_array
from stridewise.signature import Input, Signature


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def repeatable(program: Program) -> Program:
    """`program` with calls that `restored` can undo: it assigns no buffer and edits no list."""
    old = program.signature
    new = replace(old, writes=old.writes + old.assignments, assignments=(), edits=())
    return replace(program, signature=new)


def flat_inputs(
    signature: Signature, inputs: Sequence[Input], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Array], dict[Var, int]]:
    """An array for each of a program's inputs, on the caller's own memory, and the sizes."""
    given, size_arguments = signature.flatten(tuple(args), kwargs)
    arrays = [to_array(x, expected.name) for x, expected in zip(given, inputs)]
    if (guard := signature.guard) and guard.views:
        arguments = given[: len(given) - len(signature.state)]
        arrays += storage_views(arguments, guard.written, guard.dependence)[1]
    return arrays, signature.solve(inputs, [x.shape for x in arrays], size_arguments)


@contextlib.contextmanager
def restored(arrays: Sequence[Array]) -> Iterator[None]:
    """Restore `arrays` and torch's random state on exit."""
    torch, before = sys.modules.get("torch"), [np.array(x) for x in arrays]
    with torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
        try:
            yield
        finally:
            for array, old in zip(arrays, before):
                if array.tobytes() != old.tobytes():  # Unchanged arrays may be read-only.
                    array[...] = old


def named_arrays(result: Any) -> dict[str, Array]:
    """Each tensor and number under its path, such as `logits`, `output.1` or `layers.0.keys`."""
    is_named = isinstance(result, Mapping) or hasattr(result, "_fields")
    arrays: dict[str, Array] = {}
    for path, array in _walk(result, () if is_named else ("output",), ()):
        name = ".".join(path)
        while name in arrays:  # A key may hold dots itself.
            name += "_"
        arrays[name] = array
    return arrays


def _walk(
    value: Any, path: tuple[str, ...], enclosing: tuple[int, ...]
) -> Iterator[tuple[tuple[str, ...], Array]]:
    if isinstance(value, bool | int | float):
        yield path, np.asarray(value)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        yield path, to_array(value.cpu() if hasattr(value, "cpu") else value)
    elif id(value) not in enclosing:
        for key, item in _items(value).items():
            yield from _walk(item, (*path, str(key)), (*enclosing, id(value)))


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if callable(value):
        return {}
    in_slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return in_slots | getattr(value, "__dict__", {})
