"""A model's example arguments: whether their order or identity matters, and how it edits them."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
)
from typing import Any

import numpy as np
import torch

from stridewise.dtypes import Array
from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend import trees
from stridewise.frontend.state.snapshot import is_traced, parts
from stridewise.runtime.gpu.arrays import DeviceArray
from stridewise.runtime.tensors import own_behaviour, torch_framework
from stridewise.signature import Edit
from stridewise.torch_private import (
    DisableTorchFunctionSubclass,
    leaves_of,
    pytree,
    pytree_node_type,
    storage_id,
)
from stridewise.torch_private.export import example_value

Probe = Callable[[Callable[[Any], Any], Sequence[int], Sequence[int]], bool]
"""Tells whether the model computes something else once a function has rearranged its arguments.

The two sequences say which argument each tensor stands for, before and after.
"""


def with_host_arrays(arguments: Any) -> Any:
    """`arguments` with each `DeviceArray` as its array. One that is given twice stays one."""
    return pytree.tree_map_only(DeviceArray, functools.cache(DeviceArray.numpy), arguments)


def tensors_in(arguments: Any) -> list[Any]:
    return leaves_of(torch.Tensor | np.ndarray, arguments)


def as_tensor(x: torch.Tensor | Array) -> Any:
    return torch_framework().from_array(x) if isinstance(x, np.ndarray) else x


def with_tensors(arguments: Any, tensors: Iterable[Any]) -> Any:
    """A copy of the containers in `arguments`, with `tensors` in place of their tensors."""
    others = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(others), arguments)


def examples(arguments: Any, held: Iterable[Any] = (), classes: Collection[str] = ()) -> Any:
    """`arguments` as plain tensors that alias neither each other nor `held`.

    Tracing would specialize on any aliasing. Tensors that need no copy stay the same objects, since
    a `ShapesCollection` knows them by identity.
    """
    if leaves_of(DeviceArray, arguments):
        raise InputError(
            "An example cannot be a DeviceArray. Compile with a tensor or an array of its shape "
            "and dtype, and call with the DeviceArray."
        )
    seen = {storage_id(x) for x in held}

    def example(x: torch.Tensor | Array) -> torch.Tensor:
        tensor: torch.Tensor = as_tensor(x)
        if not is_traced(tensor) and (reason := own_behaviour(tensor, classes)):
            raise UnsupportedError(f"An example is {reason}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        storage = storage_id(tensor)
        is_plain = type(tensor) is torch.Tensor or is_traced(tensor)
        if storage in seen or not is_plain:
            with DisableTorchFunctionSubclass():
                return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        seen.add(storage)
        return tensor

    return pytree.tree_map_only((torch.Tensor, np.ndarray), example, arguments)


def check_dimensions(dynamic_shapes: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse a dimension that does not exist, for which PyTorch raises a bare `IndexError`."""
    shapes = dynamic_shapes if isinstance(dynamic_shapes, list | tuple) else ()
    named = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(arguments, shapes))
    for name, dims in named.items():
        if isinstance(x := arguments.get(name), torch.Tensor) and isinstance(dims, dict):
            for dim in (key for key in dims if isinstance(key, int)):
                if not -x.dim() <= dim < x.dim():
                    raise InputError(
                        f"dynamic_shapes names dimension {dim} of '{name}', which has {x.dim()}."
                    )


def depends_on_identity(arguments: Any, differs: Probe) -> bool:
    """Whether the model computes something else if tensors of one type and shape are one object."""
    kinds = [(x.dtype, [*map(example_value, x.shape)]) for x in tensors_in(arguments)]
    firsts = [kinds.index(x) for x in kinds]

    def merged(arguments: Any) -> Any:
        tensors = tensors_in(arguments)
        return with_tensors(arguments, [tensors[i] for i in firsts])

    return len(set(firsts)) < len(firsts) and differs(merged, firsts, firsts)


def depends_on_order(arguments: Any, parameters: Collection[str], differs: Probe) -> bool:
    """Whether the model computes something else if each dict, and `**kwargs`, is rotated by one."""

    def rotated(arguments: Any) -> Any:
        args, kwargs = arguments
        named = {key: _rotated(x) for key, x in kwargs.items() if key in parameters}
        others = _rotated({key: x for key, x in kwargs.items() if key not in named})
        keys = iter(others)
        order = (key if key in named else next(keys) for key in kwargs)
        return _rotated(args), {key: (named | others)[key] for key in order}

    positions = range(len(tensors_in(arguments)))
    moved = rotated(with_tensors(arguments, map(_Position, positions)))
    if pytree.tree_structure(moved) == pytree.tree_structure(arguments):
        return False
    return differs(rotated, positions, leaves_of(_Position, moved))


class _Position(int):
    """Stands for the argument tensor at this position."""


def _rotated(value: Any) -> Any:
    if type(value) is dict:
        items = collections.deque((key, _rotated(x)) for key, x in value.items())
        items.rotate(-1)
        return dict(items)
    if not (node := pytree.SUPPORTED_NODES.get(pytree_node_type(value))):
        return value
    children, context = node.flatten_fn(value)
    return node.unflatten_fn([*map(_rotated, children)], context)


class ArgumentContainers:
    """A snapshot of the containers in the arguments, taken before the model runs."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._before = [
            (name, path, container, parts(container))
            for name, argument in arguments.items()
            for path, container in _containers(argument, ())
        ]

    def edits(self, traced: list[Any]) -> Iterator[Edit]:
        """An `Edit` for each container that changed. The tensors in it are appended to `traced`."""
        for name, path, container, before in self._before:
            now = parts(container)
            if [*now] == [*before] and all(map(operator.is_, now.values(), before.values())):
                continue
            if isinstance(container, MutableMapping):
                yield Edit(name, path, trees.from_value(dict(container), traced))
            elif isinstance(container, MutableSequence):
                yield Edit(name, path, trees.from_value(list(container), traced))
            else:
                raise UnsupportedError(
                    f"The model changes the {type(container).__name__} in its argument '{name}'. "
                    "Use a dict or a list, or return the new value."
                )


def _containers(value: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if node := pytree.SUPPORTED_NODES.get(pytree_node_type(value)):
        yield path, value
        for i, child in enumerate(node.flatten_fn(value)[0]):
            yield from _containers(child, (*path, i))
