"""The checks and conversions around a call, shared by compiled models and the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.coords import Var
from stridewise.errors import InputError
from stridewise.runtime.tensors import NUMPY, Framework, framework_of, to_array, torch_framework
from stridewise.signature import Input, Signature

Body = Callable[[list[Any], dict[Var, int], Framework], Sequence[Any]]
"""From checked inputs to results. It may add the sizes that depend on data."""

_CACHED_SHAPES = 256


class Caller:
    def __init__(self, signature: Signature, inputs: Sequence[Input]) -> None:
        self._signature, self._inputs = signature, inputs
        self._solved: dict[Any, dict[Var, int]] = {}
        self.latest_sizes: Mapping[Var, int] = {}

    def __call__(self, body: Body, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        signature = self._signature
        given, size_arguments = signature.flatten(args, kwargs)
        framework = framework_of(given) if given else _default_framework(signature)
        tensors = [*map(framework.checked, given, self._inputs)]
        shapes = [tensor.shape for tensor in tensors]
        key = (*shapes, *size_arguments)
        if (solved := self._solved.get(key)) is None:
            if len(self._solved) >= _CACHED_SHAPES:
                self._solved.clear()
            solved = self._solved[key] = signature.solve(self._inputs, shapes, size_arguments)
        if signature.writes:
            self._check_writes(given)
        self.latest_sizes = sizes = solved.copy()
        results = body(tensors, sizes, framework)
        for result, position in signature.writes:
            _overwrite(given[position], results[result])
        return signature.unflatten(results, sizes)

    def _check_writes(self, given: Sequence[Any]) -> None:
        arrays = [to_array(tensor) for tensor in given]
        for _, position in self._signature.writes:
            target, name = arrays[position], self._inputs[position].name
            repeats = any(
                step == 0 and size > 1 for step, size in zip(target.strides, target.shape)
            )
            if not target.flags.writeable or (repeats and target.size):
                raise InputError(f"The model writes to '{name}', which is read-only or expanded.")
            for other, array in enumerate(arrays):
                if other != position and np.shares_memory(target, array):
                    raise InputError(
                        f"The model writes to '{name}', which shares memory with "
                        f"'{self._inputs[other].name}'. Pass a copy of one."
                    )


def _default_framework(signature: Signature) -> Framework:
    return torch_framework() if signature.is_from_torch else NUMPY


def _overwrite(target: Any, value: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = to_array(value)
    else:
        target.detach().copy_(torch_framework().from_array(to_array(value)))
