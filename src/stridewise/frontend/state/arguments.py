"""A model's example arguments, and other arrangements of them that it may be able to tell apart."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from stridewise.dtypes import Array
from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.sizes import example_value
from stridewise.frontend.state.snapshot import is_traced
from stridewise.runtime.tensors import own_behaviour, torch_framework

Probe = Callable[[Callable[[Any], Any], Sequence[int], Sequence[int]], bool]
"""Whether the model computes something else once its arguments are rearranged by this function.

The two sequences say which argument each tensor stands for, before and after.
"""


def tensors_in(arguments: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor | np.ndarray)]


def with_tensors(arguments: Any, tensors: Iterable[Any]) -> Any:
    """`arguments` in new containers, which hold `tensors`."""
    others = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(others), arguments)


def examples(arguments: Any, held: Iterable[Any] = (), classes: Collection[str] = ()) -> Any:
    """Plain tensors, each in memory of its own: tracing would bake in that they share it.

    Those that are so already stay the same objects, by which a `ShapesCollection` knows them.
    """
    seen = {x.untyped_storage()._cdata for x in held}

    def example(x: torch.Tensor | Array) -> torch.Tensor:
        tensor: torch.Tensor = torch_framework().from_array(x) if isinstance(x, np.ndarray) else x
        if not is_traced(tensor) and (reason := own_behaviour(tensor, classes)):
            raise UnsupportedError(f"An example is {reason}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor
        storage = tensor.untyped_storage()._cdata
        is_plain = type(tensor) is torch.Tensor or is_traced(tensor)
        if storage in seen or not is_plain:
            with torch._C.DisableTorchFunctionSubclass():
                return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        seen.add(storage)
        return tensor

    return pytree.tree_map_only((torch.Tensor, np.ndarray), example, arguments)


def check_dimensions(dynamic_shapes: Any, arguments: Mapping[str, Any]) -> None:
    """PyTorch's own message for a dimension that does not exist is that of a list."""
    shapes = dynamic_shapes if isinstance(dynamic_shapes, list | tuple) else ()
    named = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(arguments, shapes))
    for name, dims in named.items():
        if isinstance(x := arguments.get(name), torch.Tensor) and isinstance(dims, dict):
            for dim in (key for key in dims if isinstance(key, int)):
                if not -x.dim() <= dim < x.dim():
                    raise InputError(
                        f"dynamic_shapes names dimension {dim} of '{name}', which has {x.dim()}."
                    )


def sees_identity(arguments: Any, differs: Probe) -> bool:
    """Whether it matters if tensors of one type are the same object."""
    kinds = [(x.dtype, [*map(example_value, x.shape)]) for x in tensors_in(arguments)]
    firsts = [kinds.index(x) for x in kinds]

    def merged(arguments: Any) -> Any:
        tensors = tensors_in(arguments)
        return with_tensors(arguments, [tensors[i] for i in firsts])

    return len(set(firsts)) < len(firsts) and differs(merged, firsts, firsts)


def sees_order(arguments: Any, parameters: Collection[str], differs: Probe) -> bool:
    """Whether it matters if each dict, and `**kwargs` too, has its first entry last."""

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
    return differs(
        rotated, positions, [x for x in pytree.tree_leaves(moved) if type(x) is _Position]
    )


class _Position(int):
    """Stands for the argument tensor at this position."""


def _rotated(value: Any) -> Any:
    if type(value) is dict:
        items = collections.deque((key, _rotated(x)) for key, x in value.items())
        items.rotate(-1)
        return dict(items)
    if not (node := pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))):
        return value
    children, context = node.flatten_fn(value)
    return node.unflatten_fn([*map(_rotated, children)], context)
