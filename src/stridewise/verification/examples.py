"""Arguments to check a build on, made from the user's examples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stridewise.coords import Var, evaluate
from stridewise.errors import Error
from stridewise.frontend.state.arguments import as_tensor
from stridewise.signature import Branch, Input, Leaf, Signature, Size, Tree
from stridewise.torch_private import pytree
from stridewise.verification.arrays import Arguments

_STEPS = (-1, 1, 2, 4, 8, 16)
"""The offsets to try on a size. A smaller size is cheapest, but it may have to stay a multiple."""


def copied(call: Arguments) -> Arguments:
    """`call` with its storages copied, so that its tensors keep their strides and aliasing."""
    copy_storage = functools.cache(lambda storage: storage.clone())
    copies: dict[int, Any] = {}

    def copy(x: torch.Tensor) -> torch.Tensor:
        if id(x) not in copies:
            place = x.storage_offset(), x.shape, x.stride()
            dense = x.detach().resolve_conj().resolve_neg()
            if not (x.is_conj() or x.is_neg()):
                dense = torch.empty(0, dtype=x.dtype).set_(
                    copy_storage(x.untyped_storage()), *place
                )
            copies[id(x)] = x, dense
        return copies[id(x)][1]  # type: ignore[no-any-return]

    return _mapped(call, copy)


def cloned(call: Arguments, layout: torch.memory_format = torch.preserve_format) -> Arguments:
    """`call` with each tensor in a storage of its own, without the rest of any that it viewed."""
    return _mapped(call, lambda x: x.detach().clone(memory_format=layout))


def at_other_sizes(
    call: Arguments, signature: Signature, inputs: Sequence[Input]
) -> list[Arguments]:
    """One call with other values for the size symbols, if the build takes any that are near."""
    try:
        given, numbers = signature.flatten(*call)
        sizes = signature.solve(inputs, [x.shape for x in given], numbers)
    except Error:
        return []
    for other in _nearby(sizes):
        shapes = [tuple(evaluate(n, other) for n in x.shape) for x in inputs[: len(given)]]
        others = [(name, size, evaluate(size, other)) for name, size, _ in numbers]
        with contextlib.suppress(Error):
            signature.solve(inputs, shapes, others)
            trees = dict(signature.parameters)
            args = (_resized(x, tree, shapes, other) for x, tree in zip(call.args, trees.values()))
            kwargs = {k: _resized(x, trees[k], shapes, other) for k, x in call.kwargs.items()}
            return [Arguments(tuple(args), kwargs)]
    return []


def _nearby(sizes: Mapping[Var, int]) -> Iterator[dict[Var, int]]:
    """Sizes near `sizes`: first with all symbols changed, and then with one at a time."""
    groups = [list(sizes), *([x] for x in sizes)] if sizes else []
    for symbols in groups:
        for step in _STEPS:
            yield {**sizes, **{x: sizes[x] + step for x in symbols}}
        yield {**sizes, **{x: sizes[x] * 2 for x in symbols}}


def _resized(value: Any, tree: Tree, shapes: Sequence[Any], sizes: Mapping[Var, int]) -> Any:
    if isinstance(tree, Size):
        return evaluate(tree.value, sizes)
    if isinstance(tree, Leaf):
        tensor = as_tensor(value)
        for dim, (old, new) in enumerate(zip(tensor.shape, shapes[tree.position])):
            if old != new:  # Repeating the example keeps its values valid, as for token ids.
                tensor = tensor[(slice(None),) * dim + (torch.arange(new) % max(old, 1),)]
        return tensor.contiguous()
    if isinstance(tree, Branch):
        items = tree.items(value) or ()
        return tree.make([_resized(x, t, shapes, sizes) for x, t in zip(items, tree.children)])
    return value


def _mapped(call: Arguments, change: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    kinds = (torch.Tensor, np.ndarray)

    def changed(x: Any) -> torch.Tensor:
        return change(as_tensor(x)).requires_grad_(getattr(x, "requires_grad", False))

    return Arguments(*pytree.tree_map_only(kinds, changed, tuple(call)))
