"""The checks and conversions around a call, shared by compiled models and the interpreter."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.coords import Var
from stridewise.coords.arrays import view
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.runtime.gpu.tensors import strided_view
from stridewise.runtime.placement import find_clash, place
from stridewise.runtime.tensors import (
    NUMPY,
    Framework,
    footprint,
    framework_of,
    is_on_gpu,
    to_array,
    to_host,
    torch_framework,
)
from stridewise.signature import Input, Memory, Placements, Signature

Body = Callable[[list[Any], dict[Var, int], Framework, int], list[Any]]
"""From checked inputs and a thread count to results. It may add sizes that depend on data."""

VariantCheck = Callable[["Caller", tuple[Any, ...], Mapping[str, Any]], object]

_shape_of = operator.attrgetter("shape")
_CACHED_SHAPES = 256
_CACHED_VARIANTS = 16


class Caller:
    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[Input],
        body: Body,
        prepare: Callable[[Any], Caller],
        choose_framework: Callable[[Sequence[Any]], Framework] = framework_of,
    ) -> None:
        """`prepare` takes a variant of the program, for arguments that lie otherwise."""
        self.signature, self.inputs = signature, inputs
        self._body, self._prepare, self._choose_framework = body, prepare, choose_framework
        self._solved: dict[Any, dict[Var, int]] = {}
        self._variants: dict[Any, Caller] = {}
        self.check_variant: VariantCheck | None = None
        self.latest_sizes: Mapping[Var, int] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], threads: int = 1) -> Any:
        signature = self.signature
        given, size_arguments = signature.flatten(args, kwargs)
        decides = len(given) > len(signature.state) or any(map(is_on_gpu, given))
        framework = self._choose_framework(given) if decides else _default_framework(signature)
        tensors = [*map(framework.checked, given, self.inputs)]
        key = (*map(_shape_of, tensors), *size_arguments)
        if (solved := self._solved.get(key)) is None:
            if len(self._solved) >= _CACHED_SHAPES:
                self._solved.clear()
            shapes = [tensor.shape for tensor in tensors]
            solved = self._solved[key] = signature.solve(self.inputs, shapes, size_arguments)
        if memory := signature.memory:
            arguments = given[: len(given) - len(signature.state)]
            placements, storages = place(arguments, memory.written, memory.sight)
            if placements != memory.placements:
                return self._variant(memory, placements, key, args, kwargs)(args, kwargs, threads)
            tensors += map(framework.from_array, storages)
            given = [*given, *tensors[len(given) :]]
        if signature.writes and not _lie_apart(given, tensors, framework):
            self._check_writes(given)
        self.latest_sizes = sizes = solved.copy()
        results = self._body(tensors, sizes, framework, threads)
        for result, position in signature.writes:
            _overwrite(given[position], results[result])
        for result, position, chain in signature.aliases:
            source = given[position]
            if chain.maps and is_on_gpu(source):
                source = strided_view(source, chain, sizes, otherwise=results[result])
            elif chain.maps:
                source = framework.from_array(view(to_array(source), chain, sizes=sizes))
            results[result] = source
        return signature.unflatten(results, sizes)

    def _variant(
        self, memory: Memory, placements: Placements, shapes: Any, args: Any, kwargs: Any
    ) -> Caller:
        key = placements, shapes
        if not (variant := self._variants.get(key)):
            if len(self._variants) >= _CACHED_VARIANTS:
                self._variants.clear()
            variant = self._prepare(memory.recapture(args, kwargs))
            if check := self.check_variant:
                check(variant, args, kwargs)
            variant.check_variant, self._variants[key] = check, variant
        return variant

    def _check_writes(self, given: Sequence[Any]) -> None:
        memory = self.signature.memory
        placed = {placement.position for placement in memory.placements} if memory else ()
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


def _lie_apart(given: Sequence[Any], checked: Sequence[Any], framework: Framework) -> bool:
    """A quick proof that writing to any of them is safe. Only arrays can be read-only."""
    if framework is NUMPY or not all(map(operator.is_, given, checked)):
        return False
    spans = sorted((x.data_ptr(), x.nbytes) for x in checked)
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


def _is_expanded(array: Array) -> bool:
    return array.size > 0 and any(x == 0 and n > 1 for x, n in zip(array.strides, array.shape))


def _default_framework(signature: Signature) -> Framework:
    return torch_framework() if signature.is_from_torch and "torch" in sys.modules else NUMPY


def _overwrite(target: Any, value: Any) -> None:
    if isinstance(target, np.ndarray):
        if value is not target:
            target[...] = to_host(value)
    elif value is target:  # It was updated in place, which autograd must hear of.
        sys.modules["torch"].autograd.graph.increment_version(target)
    else:
        source = value if is_on_gpu(value) else torch_framework().from_array(to_array(value))
        target.detach().copy_(source)
