"""The structure of arguments and results, as the trees that a signature holds."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from stridewise.errors import UnsupportedError
from stridewise.frontend.state import reachable, snapshot
from stridewise.signature import Branch, Fixed, Leaf, Tree
from stridewise.signature.trees import named_leaves
from stridewise.torch_private import pytree, pytree_node_type

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_CODE = (type, types.FunctionType, types.ModuleType, enum.Enum)


def from_spec(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    """The tree for a pytree spec, with its leaves taken from `leaves`."""
    if spec.is_leaf():
        return next(leaves)
    children = tuple(from_spec(spec.child(i), leaves) for i in range(spec.num_children))
    return _branch(spec.type, spec.context, children)


def from_value(value: Any, traced: list[Any], enclosing: tuple[int, ...] = ()) -> Tree:
    """The tree for a model's result, whose tensors are appended to `traced`.

    An object that PyTorch cannot flatten, such as a key-value cache, is taken apart by its
    attributes and rebuilt from them on each call.
    """
    if isinstance(value, _TRACED):
        traced.append(value)
        return Leaf(len(traced) - 1)

    def subtrees(items: Any) -> tuple[Tree, ...]:
        return tuple(from_value(item, traced, (*enclosing, id(value))) for item in items)

    kind = pytree_node_type(value)
    if kind in pytree.SUPPORTED_NODES:
        items, context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
        return _branch(kind, context, subtrees(items))
    if isinstance(value, torch.Size):
        return Branch(tuple, tuple(range(len(value))), subtrees(value), join=torch.Size)
    is_code = isinstance(value, _CODE) or id(value) in enclosing
    is_plain = hasattr(value, "__dict__") and not callable(value)
    is_wanted = is_plain or snapshot.holds(value, snapshot.is_traced)
    if is_code or not (is_wanted and _can_be_rebuilt(type(value))):
        return _fixed(value, enclosing)
    attributes = reachable.attributes(value)
    restore = functools.partial(_restore, type(value), tuple(attributes))
    return Branch(type(value), tuple(attributes), subtrees(attributes.values()), join=restore)


def _can_be_rebuilt(kind: type) -> bool:
    """Whether its attributes are all that an object of this class holds."""
    try:
        object.__new__(kind)
    except TypeError:
        return kind is types.SimpleNamespace
    return True


def _fixed(value: Any, enclosing: tuple[int, ...]) -> Fixed:
    if snapshot.holds(value, snapshot.is_traced):
        how = "that refers to itself" if id(value) in enclosing else "that holds tensors"
        raise UnsupportedError(
            f"The model returns a {type(value).__name__} {how}, which cannot be rebuilt after "
            "each call. Return the tensors in a tuple, a dict or a dataclass."
        )
    return Fixed(value)


def _restore(kind: type, names: tuple[str, ...], items: list[Any]) -> Any:
    value: Any = kind() if kind is types.SimpleNamespace else object.__new__(kind)
    slots = reachable.slots(value)
    for name, item in zip(names, items):
        if name in slots:
            slots[name].__set__(value, item)
        else:
            vars(value)[name] = item
    return value


def outline(tree: Tree) -> Any:
    """A value that is equal for trees of the same structure, whatever objects they hold."""
    if isinstance(tree, Branch):
        return tree.kind, tree.keys, [*map(outline, tree.children)]
    value: Any = tree.value if isinstance(tree, Fixed) else None
    return type(value) if callable(value) or " at 0x" in repr(value) else tree


def _branch(kind: Any, context: Any, children: tuple[Tree, ...]) -> Branch:
    named = kind if isinstance(kind, type) else context  # Pytrees give all named tuples one kind.
    keys = _keys(named, context, len(children))
    if kind in (tuple, list, dict):
        return Branch(kind, keys, children)
    join, split = (functools.partial(f, kind, context) for f in (_join, _split))
    return Branch(named, keys, children, join, split)


def _keys(kind: type, context: Any, count: int) -> tuple[Any, ...]:
    """The keys of a pytree node: its context, a list in that, its class's fields, or indices."""
    inner = context if isinstance(context, list) else []
    for names in (context, *inner, list(getattr(kind, "__match_args__", ()))):
        if isinstance(names, list) and len(names) == count and list not in map(type, names):
            return tuple(names)
    return tuple(range(count))


def _join(kind: Any, context: Any, items: list[Any]) -> Any:
    return pytree.SUPPORTED_NODES[kind].unflatten_fn(items, context)


def _split(kind: Any, context: Any, value: Any) -> list[Any] | None:
    if type(value) is not (kind if isinstance(kind, type) else context):
        return None
    items, found = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
    return items if found == context else None


def with_leaves(tree: Tree, leaves: list[Tree]) -> Tree:
    """`tree` with each leaf replaced by the entry of `leaves` at its position."""
    if isinstance(tree, Branch):
        children = tuple(with_leaves(child, leaves) for child in tree.children)
        return Branch(tree.kind, tree.keys, children, tree.join, tree.split)
    return leaves[tree.position] if isinstance(tree, Leaf) else tree


def leaf_names(name: str, spec: pytree.TreeSpec) -> list[str]:
    """What a caller would call each leaf of the argument `name`."""
    tree = from_spec(spec, map(Leaf, range(spec.num_leaves)))
    return [path for path, _ in named_leaves(tree, name)]
