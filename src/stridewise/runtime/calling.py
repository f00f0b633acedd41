"""The checks and conversions around a call, shared by compiled models and the interpreter."""

from __future__ import annotations

import itertools
import operator
import sys
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.coords import Var
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.runtime import effects
from stridewise.runtime.gpu.arrays import DeviceArray
from stridewise.runtime.placement import find_clash, identical_pairs, storage_views
from stridewise.runtime.sizing import CACHED_SHAPES
from stridewise.runtime.tensors import (
    NUMPY,
    Framework,
    footprint,
    framework_of,
    is_on_gpu,
    refuse_subclass,
    refuse_tracers,
    torch_framework,
)
from stridewise.signature import Input, LayoutGuard, Signature, build_value

Body = Callable[[list[Any], dict[Var, int], Framework, int], list[Any]]
"""Computes the results from checked inputs. It may add sizes that depend on data."""

VariantCheck = Callable[["Caller", tuple[Any, ...], Mapping[str, Any]], object]

_shape_of = operator.attrgetter("shape")
_CACHED_VARIANTS = 16


class Caller:
    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[Input],
        body: Body,
        prepare: Callable[[Any], Caller],
        choose_framework: Callable[[Sequence[Any]], Framework] = framework_of,
        strided: Collection[int] = (),
        takes_device_arrays: bool = False,
    ) -> None:
        """`prepare` compiles a variant of the program, for other strides or aliasing.

        `body` takes the inputs at the positions `strided` as they lie, and the others contiguous.
        """
        self._may_stride = [position in strided for position in range(len(inputs))]
        self._has_strides = bool(strided)
        self._may_stay = _may_stay(signature, len(inputs)) if takes_device_arrays else set()
        self.signature, self.inputs = signature, inputs
        self._body, self._prepare, self._choose_framework = body, prepare, choose_framework
        self._solved: dict[Any, dict[Var, int]] = {}
        self._variants: dict[Any, Caller] = {}
        self.check_variant: VariantCheck | None = None
        """Sees each variant, and the arguments that it was built for, before it is used."""
        self.latest_sizes: Mapping[Var, int] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], threads: int = 1) -> Any:
        signature = self.signature
        given, size_arguments = signature.flatten(args, kwargs)
        staying: Mapping[int, DeviceArray] = {}
        if DeviceArray in map(type, given):
            given, staying = self._as_arrays(given)
        decides = len(given) > len(signature.state) or any(map(is_on_gpu, given))
        framework = self._choose_framework(given) if decides else _default_framework(signature)
        if framework is not NUMPY:
            refuse_tracers(given)
            if signature.autograd and (reason := signature.autograd.objection(given)):
                raise InputError(f"The compiled model cannot serve this call: {reason}")
        if signature.classes:
            for tensor, expected in zip(given, self.inputs):
                refuse_subclass(tensor, expected, signature.classes)
        if staying:
            owners = (NUMPY if i in staying else framework for i in range(len(given)))
            tensors = [x.checked(y, z) for x, y, z in zip(owners, given, self.inputs)]
        else:
            tensors = [*map(framework.checked, given, self.inputs, self._may_stride)]
        key = (*map(_shape_of, tensors), *size_arguments)
        if (solved := self._solved.get(key)) is None:
            if len(self._solved) >= CACHED_SHAPES:
                self._solved.clear()
            shapes = [tensor.shape for tensor in tensors]
            solved = self._solved[key] = signature.solve(self.inputs, shapes, size_arguments)
        may_clash = signature.writes and (self._has_strides or not _lie_apart(given, tensors))
        if guard := signature.guard:
            arguments = given[: len(given) - len(signature.state)]
            views, storages = (
                storage_views(arguments, guard.written, guard.dependence)
                if guard.dependence or guard.views or may_clash
                else ((), [])
            )
            identical = None if guard.identical is None else identical_pairs(arguments)
            order = signature.reordered(args, kwargs) if guard.depends_on_order else ()
            if (found := (views, identical, order)) != (guard.views, guard.identical, ()):
                return self._variant(guard, (found, key), args, kwargs)(args, kwargs, threads)
            tensors += map(framework.from_array, storages)
            given = [*given, *tensors[len(given) :]]
        if may_clash or (signature.writes and guard and guard.views):
            self._check_writes(given)
        containers = signature.edited(args, kwargs) if signature.edits else ()
        if staying:
            given, tensors = ([*map(staying.get, range(len(x)), x)] for x in (given, tensors))
        self.latest_sizes = sizes = solved.copy()
        results = self._body(tensors, sizes, framework, threads)
        for result, position in signature.writes:
            effects.overwrite(given[position], results[result])
        for result, position, chain in signature.aliases:
            results[result] = effects.alias(
                given[position], chain, results[result], sizes, framework
            )
        for result, position in signature.assignments:
            state = signature.state[position - signature.tensor_count]
            state.assign(effects.like(given[position], results[result]))
        for container, edit in zip(containers, signature.edits):
            effects.refill(container, build_value(edit.tree, results, sizes))
        return signature.unflatten(results, sizes)

    def _as_arrays(self, given: Sequence[Any]) -> tuple[list[Any], dict[int, DeviceArray]]:
        """`given` as the checks see it, and by position the arrays that can stay on the device."""
        found = {i: x for i, x in enumerate(given) if type(x) is DeviceArray}
        uses = Counter(found.values())
        leaving = {x for i, x in found.items() if i not in self._may_stay or uses[x] > 1}
        leaving.update(x for x in uses if x.is_lent)
        arrays = {x: x.numpy() if x in leaving else x.footprint for x in uses}
        staying = {i: x for i, x in found.items() if x not in leaving}
        return [arrays[x] if i in found else x for i, x in enumerate(given)], staying

    def _variant(self, guard: LayoutGuard, key: Any, args: Any, kwargs: Any) -> Caller:
        if not (variant := self._variants.get(key)):
            if len(self._variants) >= _CACHED_VARIANTS:
                self._variants.clear()
            variant = self._prepare(guard.recapture(args, kwargs))
            if check := self.check_variant:
                check(variant, args, kwargs)
            variant.check_variant, self._variants[key] = check, variant
        return variant

    def _check_writes(self, given: Sequence[Any]) -> None:
        guard = self.signature.guard
        placed = {view.position for view in guard.views} if guard else ()
        arrays = {i: footprint(tensor) for i, tensor in enumerate(given) if i not in placed}
        written = {position for _, position in self.signature.writes}
        for position in written:
            if not arrays[position].flags.writeable or _is_expanded(arrays[position]):
                name = self.inputs[position].name
                raise InputError(f"The model writes to '{name}', which is read-only or expanded.")
        if clash := find_clash(arrays, written):
            name, other = (self.inputs[position].name for position in clash)
            raise InputError(
                f"The model writes to '{name}', which shares memory with '{other}'. "
                "Pass a copy of one."
            )


def _may_stay(signature: Signature, count: int) -> set[int]:
    """The inputs that no result is a view of, and that are not replaced by assignment."""
    viewed = (position for _, position, _ in signature.aliases)
    return set(range(count)).difference(viewed, dict(signature.assignments).values())


def _lie_apart(given: Sequence[Any], checked: Sequence[Any]) -> bool:
    """A quick proof that no two tensors overlap, and that all of them can be written."""
    if not all(map(operator.is_, given, checked)):
        return False
    spans = []
    for x in checked:
        if type(x) is not np.ndarray:
            spans.append((x.data_ptr(), x.nbytes))
        elif x.flags.writeable:
            spans.append((x.ctypes.data, x.nbytes))
        else:
            return False
    spans.sort()
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


def _is_expanded(array: Array) -> bool:
    return array.size > 0 and any(x == 0 and n > 1 for x, n in zip(array.strides, array.shape))


def _default_framework(signature: Signature) -> Framework:
    return torch_framework() if signature.is_from_torch and sys.modules.get("torch") else NUMPY
