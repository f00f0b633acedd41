"""The arguments of a call: read from files, or generated."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.cli.tensor_files import Given
from stridewise.coords import MAX_SIZE, Index, Var, bounds, evaluate, stride, substitute, variables
from stridewise.dtypes import Array, DType, i64
from stridewise.errors import InputError
from stridewise.ir.program import Program
from stridewise.signature import Branch, Fixed, Leaf, Signature, Size, Tree
from stridewise.signature.trees import named_leaves
from stridewise.verification.arrays import Arguments

BATCH, LENGTH = 1, 128


def by_name(given: Sequence[Given], names: Sequence[str]) -> dict[str, Given]:
    """Match arrays to input names. Unnamed arrays take the remaining names in order."""
    if len(given) == len(names) == 1:
        return {names[0]: given[0]}
    takes = f"The model takes {', '.join(names) or 'no tensors'}."
    found: dict[str, Given] = {}
    for x in sorted(given, key=lambda x: x.name is None):
        name = x.name or next((name for name in names if name not in found), None)
        if name is None:
            raise InputError(f"{x.path} is one input too many. {takes}")
        if name in found:
            raise InputError(f"'{name}' is given twice, in {found[name].path} and in {x.path}.")
        if name not in names:
            raise InputError(f"{x.path} gives '{name}', which is not an input. {takes}")
        found[name] = x
    return found


def converted(given: Given, name: str, dtype: DType) -> Array:
    """The array in `dtype`. Floats may be rounded, with a warning, but nothing else may change."""
    array, wanted = given.array, dtype.numpy
    if array.dtype == wanted:
        return array
    is_numeric = array.dtype.kind in "biuf" or array.dtype.name.startswith(("bfloat", "float8"))
    if is_numeric or array.dtype.kind == wanted.kind:
        with np.errstate(all="ignore"):
            result = dtype.rounded(array) if dtype.is_float else array.astype(wanted)
            is_same = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
            if (is_same | ((result != result) & (array != array))).all():
                return result
            is_rounded = dtype.is_float and array.dtype.kind not in "biu"
            if is_rounded and (np.abs(array[np.isfinite(array)]) <= float(dtype.finfo.max)).all():
                warnings.warn(f"'{name}' is rounded from {array.dtype} to {dtype}.", stacklevel=1)
                return result
    raise InputError(
        f"{given.path} gives '{name}' as {array.dtype}, with values that {dtype} cannot hold."
    )


def from_files(program: Program, given: Sequence[Given]) -> Arguments:
    """The call for these arrays. An integer argument is given as an array of one element."""
    slots, inputs = dict(_slots(program)), program.parameters
    files = by_name(given, list(slots))
    if missing := [name for name in slots if name not in files]:
        raise InputError(
            f"There is no input for {', '.join(missing)}. Add --input {missing[0]}=FILE."
        )
    values: dict[Tree, Any] = {}
    for name, slot in slots.items():
        if isinstance(slot, Leaf):
            values[slot] = converted(files[name], name, inputs[slot.position].dtype)
        elif files[name].array.size == 1:
            values[slot] = converted(files[name], name, i64).item()
        else:
            raise InputError(f"'{name}' is one integer, but {files[name].path} gives an array.")
    return _call(program.signature, values)


def made_up(
    program: Program, batch: int | None, length: int | None, ranges: Mapping[str, tuple[int, int]]
) -> Arguments:
    """A call with normal floats, and integers that are 1 or nearest to it in `ranges`.

    A 1 is valid both as an index and in a mask that hides nothing.
    """
    generator, sizes = np.random.default_rng(0), dict[Var, int]()
    wishes, used = {"--batch": batch, "--length": length}, set()

    def chosen(size: Index, is_batch: bool) -> int:
        flag, default = ("--batch", BATCH) if is_batch else ("--length", LENGTH)
        for symbol in sorted(variables(size) - sizes.keys(), key=repr):
            low, high = symbol.bounds
            sizes[symbol] = min(max(default, low), high)
            if wish := wishes[flag]:
                sizes[symbol] = _solved(size, symbol, flag, wish)
                used.add(flag)
        return int(evaluate(size, sizes))

    values: dict[Tree, Any] = {}
    slots = (slot for _, slot in _slots(program))
    for slot in sorted(slots, key=lambda slot: isinstance(slot, Size)):
        if isinstance(slot, Size):
            values[slot] = chosen(slot.value, is_batch=False)
        else:
            name, dtype, symbolic = program.parameters[slot.position]
            shape = [chosen(size, is_batch=dim == 0) for dim, size in enumerate(symbolic)]
            low, high = ranges.get(name, (1, 1))
            whole = min(max(1, low), high)
            array = generator.standard_normal(shape) if dtype.is_float else np.full(shape, whole)
            values[slot] = np.asarray(array).astype(dtype.numpy)
    for flag in (flag for flag, wish in wishes.items() if wish and flag not in used):
        warnings.warn(f"{flag} has no effect: the model has fixed sizes there.", stacklevel=1)
    return _call(program.signature, values)


def _solved(size: Index, symbol: Var, flag: str, wish: int) -> int:
    """The value of `symbol` at which `size`, which is affine in it, equals `wish`."""
    offset, step = substitute(size, {symbol: 0}), stride(size, symbol)
    if not isinstance(offset, int) or not isinstance(step, int):
        return wish
    (low, high), (value, rest) = symbol.bounds, divmod(wish - offset, step)
    if rest or not low <= value <= high:
        steps = f", in steps of {step}" if step != 1 else ""
        raise InputError(f"{flag} {wish} is outside the model's range, {_spelled(size)}{steps}.")
    return value


def _spelled(size: Index) -> int | str:
    if isinstance(size, int):
        return size
    low, high = bounds(size)
    return f"{low}.." if high >= MAX_SIZE else f"{low}..{high}"


def described(program: Program) -> dict[str, dict[str, Any]]:
    """The dtype and the shape of each argument, with a range in place of each dynamic size."""
    found, inputs = {}, program.parameters
    for name, slot in _slots(program):
        _, dtype, shape = inputs[slot.position] if isinstance(slot, Leaf) else (name, i64, ())
        found[name] = {"dtype": dtype.name, "shape": [*map(_spelled, shape)]}
    return found


def _slots(program: Program) -> Iterator[tuple[str, Leaf | Size]]:
    for name, tree in program.signature.parameters:
        yield from named_leaves(tree, name, "{}.{}")


def _call(signature: Signature, values: Mapping[Tree, Any]) -> Arguments:
    def filled(tree: Tree) -> Any:
        if isinstance(tree, Branch):
            return tree.make([*map(filled, tree.children)])
        return copy.copy(tree.value if isinstance(tree, Fixed) else values[tree])

    named = [(name, filled(tree)) for name, tree in signature.parameters]
    count = signature.positional
    return Arguments(tuple(value for _, value in named[:count]), dict(named[count:]))
