"""Probing a model while PyTorch runs it, on inputs of any sizes.

Layers are recognized at the ops that read them, so it does not matter which module makes the call.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from stridewise.calibration.inputs import Call
from stridewise.calibration.probe import Band, Probe, Product, Results, Run, seeded
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.runtime.tensors import is_on_gpu, to_array, torch_framework
from stridewise.torch_private import (
    TorchDispatchMode,
    has_composite_kernel,
    has_storage,
    op_name,
    storage_address,
    without_onednn,
)
from stridewise.verification.sandbox import Sandbox
from stridewise.weights.layers import Layer

_FIRST_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
_GROUPED = ("_grouped_mm", "grouped_mm_fallback")


def eager_runs(
    calls: Sequence[Call], layers: Collection[Layer], state: Sequence[Any] = ()
) -> list[Run]:
    """`state` has the tensors that the model writes, other than its buffers."""
    finder, prepared = _Finder(layers), {}
    for model in (call.model for call in calls if id(call.model) not in prepared):
        function = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        prepared[id(model)] = function, Sandbox(function, state)

    def run(number: int, probe: Probe) -> Results:
        function, sandbox = prepared[id(calls[number].model)]
        if any(map(is_on_gpu, sandbox.weights)):
            raise InputError("Calibration runs on the CPU. Move the model there first.")
        # oneDNN runs a whole recurrent layer as one op, which would hide its products.
        is_recurrent = any(isinstance(x, torch.nn.RNNBase) for x in sandbox.modules)
        with (
            without_onednn() if is_recurrent else contextlib.nullcontext(),
            torch.inference_mode(False),
            seeded(number),
        ):
            outcomes, failure = sandbox.run(
                function, [calls[number].arguments], _Probing(finder, probe)
            )
        if failure:
            raise InputError(
                f"The model cannot run item {number} of calibration: {failure}"
            ) from failure
        return outcomes[0].results

    return [functools.partial(run, number) for number in range(len(calls))]


class _Finder:
    """Tells which layer a tensor is a view or a copy of."""

    def __init__(self, layers: Collection[Layer]) -> None:
        self._dense = sorted(filter(_is_dense, layers), key=lambda x: x.data.ctypes.data)
        self._starts = np.array([x.data.ctypes.data for x in self._dense], np.uint64)
        self._by_shape = defaultdict(list)
        for layer in layers:
            self._by_shape[layer.shape].append(layer)

    def viewed(self, x: Any) -> tuple[Layer, int] | None:
        """The layer in whose memory `x` lies, and the offset there."""
        if not _is_plain(x):
            return None
        address = storage_address(x) + x.storage_offset() * x.itemsize
        if not (after := int(self._starts.searchsorted(np.uint64(address), "right"))):
            return None
        layer = self._dense[after - 1]
        offset = (address - layer.data.ctypes.data) // x.itemsize
        last = offset + sum((size - 1) * step for size, step in zip(x.shape, x.stride()))
        is_within = x.itemsize == layer.data.itemsize and last < layer.data.size
        return (layer, offset) if is_within else None

    def factor(self, matrix: torch.Tensor) -> tuple[Layer, Band | None] | None:
        """The layer that `matrix` is, given by group, row and the summed dimensions."""
        if found := self.viewed(matrix):
            layer, offset = found
            sides = [*zip(matrix.shape, matrix.stride())]
            rows = _numbers(layer, offset + _offsets(sides[:2]))[0].reshape(matrix.shape[:2])
            return layer, Band.of(layer, rows, _numbers(layer, offset + _offsets(sides[2:]))[1])
        # The compiler has folded what the model computes its matrix from, as under weight norm.
        groups, height, *k_shape = matrix.shape
        for layer in self._by_shape.get((groups * height, math.prod(k_shape)), ()):
            ends = to_array(torch.stack([matrix[0, 0], matrix[-1, -1]]).flatten(1).float())
            expected = layer.rows(np.array([0, groups * height - 1]))
            slack = 4 * max(torch.finfo(matrix.dtype).eps, 1e-5) * np.abs(expected).max()
            if np.abs(ends - expected).max() < slack:
                return layer, Band(0, groups, height)
        return None


class _Probing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, finder: _Finder, probe: Probe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._finder, self._probe = finder, probe
        self._gathered: weakref.WeakKeyDictionary[Any, Layer] = weakref.WeakKeyDictionary()
        """The stack that each storage holds some chosen matrices of."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo, which `torch.cond` runs in, would give up on its code for good."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.higher_order.cond:
            is_true, if_true, if_false, operands = args
            with self:
                return (if_true if is_true else if_false)(*operands)
        if op in (torch.ops.higher_order.while_loop, torch.ops.higher_order.scan):
            return op(*(self._around(x) if callable(x) else x for x in args))
        name, operands = op_name(op), [*args]
        if (first := _FIRST_FACTOR.get(name)) is not None:
            operands[first : first + 2] = self._multiplied(*args[first : first + 2])
        elif name in _GROUPED and (args[0].dim(), args[1].dim()) == (2, 3) and len(args) == 3:
            return self._by_groups(*args)
        elif name == "convolution" and not args[6]:
            x, filters, _, stride, padding, dilation, _, _, groups = args
            operands[:2] = self._convolved(x, filters, stride, padding, dilation, groups)
        elif name and not op.is_view and any(map(self._finder.viewed, args)):
            if has_composite_kernel(op):  # In a branch, autograd has not taken `linear` apart.
                with self:
                    return op.decompose(*args, **(kwargs or {}))
            operands = [*map(self._read_otherwise, args)]
        result = op(*operands, **(kwargs or {}))
        is_gather = name in ("index", "index_select") and args[0].dim() > 2
        if is_gather and (found := self._finder.viewed(args[0])):
            self._gathered[result.untyped_storage()] = found[0]
        return result

    def _around(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """A loop's function with this mode on, which is off while the loop itself runs."""

        def probed(*operands: Any) -> Any:
            with self:
                return body(*operands)

        return probed

    def _by_groups(self, x: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """A product for each expert, which so has inputs of its own."""
        result, start = x.new_zeros(len(x), stack.shape[2]), 0
        for matrix, end in zip(stack, ends.tolist()):
            result[start:end] = torch.mm(*self._multiplied(x[start:end], matrix))
            start = end
        return result

    def _multiplied(self, a: torch.Tensor, b: torch.Tensor) -> Sequence[torch.Tensor]:
        if not (_is_plain(a) and _is_plain(b)):
            return a, b
        # Both by batch, row and the summed dimension.
        sides = [x[None] if x.dim() == 2 else x for x in (a, b.mT if b.dim() > 1 else b[None])]
        for side in (1, 0):
            matrix, x = sides[side], sides[1 - side]
            if matrix.stride(0) == 0 or len(matrix) == 1:
                matrix, x = matrix[:1], x.reshape(1, -1, x.shape[2])
            if replaced := self._product(matrix, x, 2, x.shape[1], functools.partial(_rows_of, x)):
                matrix, x = (
                    replaced[0].expand_as(sides[side]),
                    replaced[1].reshape(sides[1 - side].shape),
                )
                left, right = (x, matrix) if side else (matrix, x)
                return left.reshape(a.shape), right.mT.reshape(b.shape)
        return a, b

    def _convolved(
        self,
        x: torch.Tensor,
        filters: torch.Tensor,
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: int,
    ) -> Sequence[torch.Tensor]:
        if not (_is_plain(x) and _is_plain(filters)):
            return x, filters
        rank = filters.dim() - 2
        stride, padding, dilation = (
            np.broadcast_to(n, rank).tolist() for n in (stride, padding, dilation)
        )
        grouped = x.unflatten(1, (groups, -1))
        spans = [d * (taps - 1) + 1 for d, taps in zip(dilation, filters.shape[2:])]
        places = [
            (n + 2 * p - span) // s + 1
            for n, p, span, s in zip(x.shape[2:], padding, spans, stride)
        ]

        def take(numbers: Array) -> Array:
            windows = torch.nn.functional.pad(grouped, [n for p in padding[::-1] for n in (p, p)])
            for dim, (span, step, gap) in enumerate(zip(spans, stride, dilation), 3):
                windows = windows.unfold(dim, span, step)[..., ::gap]
            by_place = to_array(windows.movedim(2, 2 + rank).movedim(1, 0))
            at: Any = slice(None), *np.unravel_index(numbers, (len(x), *places))
            return np.reshape(by_place[at], (groups, len(numbers), -1))

        count = len(x) * math.prod(places)
        replaced = self._product(filters.unflatten(0, (groups, -1)), grouped, 2, count, take)
        return (replaced[1].flatten(1, 2), replaced[0].flatten(0, 1)) if replaced else (x, filters)

    def _product(
        self,
        matrix: torch.Tensor,
        x: torch.Tensor,
        channels: int,
        count: int,
        take: Callable[[Array], Array],
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The factors to multiply, if `matrix` is of a layer."""
        from_array = torch_framework().from_array
        if stack := self._gathered.get(
            matrix.untyped_storage()
        ):  # Its weights are rounded already.
            rounded = self._probe.factor(stack, to_array(x), channels)
            return matrix, x if rounded is None else from_array(rounded)
        if not (found := self._finder.factor(matrix)):
            return None
        layer, band = found
        if not band:
            return self._read_otherwise(matrix), x
        self._probe.see(Product(layer, band, count, take))
        if (other := self._probe.matrix(layer)) is not None:
            rows = layer.k_last(other).reshape(layer.shape)[
                band.first : band.first + band.groups * band.height
            ]
            matrix = from_array(rows).reshape(matrix.shape).to(matrix.dtype)
            if (rounded := self._probe.factor(layer, to_array(x), channels)) is not None:
                x = from_array(rounded)
        return matrix, x

    def _read_otherwise(self, x: Any) -> Any:
        if not (found := self._finder.viewed(x)):
            return x
        layer, offset = found
        self._probe.see_other_use(layer)
        if (other := self._probe.matrix(layer)) is None:
            return x
        return (
            torch_framework().from_array(other.ravel("K")).as_strided(x.shape, x.stride(), offset)
        )


def _is_plain(x: Any) -> bool:
    is_tensor = type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and has_storage(x)
    return bool(is_tensor and x.is_floating_point() and not x.is_nested and x.numel())


def _is_dense(layer: Layer) -> bool:
    """Whether the matrix fills its memory, in any order of dimensions."""
    order = np.argsort(layer.data.strides)[::-1]
    return bool(layer.data.transpose(order).flags.c_contiguous)


def _rows_of(x: torch.Tensor, numbers: Array) -> Array:
    return to_array(x)[:, numbers]


def _offsets(dims: Sequence[tuple[int, int]]) -> Array:
    """The offset of each element, for dimensions that are given as sizes and strides."""
    return np.ravel(sum(np.ix_(*(np.arange(size) * step for size, step in dims))))


def _numbers(layer: Layer, offsets: Array) -> tuple[Array, Array]:
    """The rows and the columns of the elements at these offsets in the layer's memory."""
    rows = columns = np.zeros_like(offsets)
    for dim, (size, step) in enumerate(zip(layer.data.shape, layer.data.strides)):
        at = offsets // max(step // layer.data.itemsize, 1) % size
        rows, columns = (
            (rows, columns * size + at) if dim in layer.k_dims else (rows * size + at, columns)
        )
    return rows, columns
