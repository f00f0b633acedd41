"""Trees that describe one argument or result, like PyTorch's pytrees but with no need of torch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from stridewise.coords import Index, Var, evaluate
from stridewise.errors import InputError

Tree: TypeAlias = "Leaf | Size | Fixed | Branch"


@dataclass(frozen=True)
class Leaf:
    """The program's input or result at `position`."""

    position: int


class Item(Leaf):
    """A result of rank 0 that the caller gets as a Python number."""


@dataclass(frozen=True)
class Size:
    """A Python integer that is an expression in the size symbols, as a `SymInt` is."""

    value: Index


@dataclass(frozen=True)
class Fixed:
    """A Python value that the program is specialized on."""

    value: Any


class Spelling(str):
    """The `repr` of a fixed value that a saved model could not hold, such as a `torch.dtype`."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Branch:
    """A container. Any but a tuple, list or dict needs `join` to build it and `split` to read."""

    kind: type
    keys: tuple[Any, ...]
    children: tuple[Tree, ...]
    join: Callable[[list[Any]], Any] | None = None
    split: Callable[[Any], Sequence[Any] | None] | None = None

    def make(self, items: list[Any]) -> Any:
        if self.join:
            return self.join(items)
        return self.kind(zip(self.keys, items) if self.kind is dict else items)

    def items(self, given: Any) -> Sequence[Any] | None:
        """What `given` holds for each key, or None if it has another structure."""
        items: Sequence[Any] | None = None
        if self.split:
            items = self.split(given)
        elif self.kind is dict:
            if isinstance(given, Mapping) and given.keys() == set(self.keys):
                items = [given[key] for key in self.keys]
        elif isinstance(given, tuple | list):
            items = given
        return items if items is not None and len(items) == len(self.keys) else None


def build_value(tree: Tree, results: Sequence[Any], sizes: Mapping[Var, int]) -> Any:
    """The Python value that `tree` describes, with its leaves taken from `results`."""
    if isinstance(tree, Leaf):
        return results[tree.position].item() if isinstance(tree, Item) else results[tree.position]
    if isinstance(tree, Size):
        return evaluate(tree.value, sizes)
    if isinstance(tree, Fixed):
        return copy.copy(tree.value)
    return tree.make([build_value(child, results, sizes) for child in tree.children])


def named_leaves(
    tree: Tree, name: str, member: str = "{}[{!r}]"
) -> Iterator[tuple[str, Leaf | Size]]:
    """The tensors and sizes in `tree`. `member` makes a name from a container's name and a key."""
    if isinstance(tree, Branch):
        for key, child in zip(tree.keys, tree.children):
            yield from named_leaves(child, member.format(name, key), member)
    elif isinstance(tree, Leaf | Size):
        yield name, tree


def key_orders(tree: Tree, given: Any) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each mapping in an argument: its keys in their order, and in the example's order."""
    if isinstance(tree, Branch):
        if isinstance(given, Mapping) and set(given) == set(tree.keys):
            yield tuple(given), tree.keys
        for child, item in zip(tree.children, tree.items(given) or ()):
            yield from key_orders(child, item)


def match_value(
    tree: Tree, given: Any, name: str, tensors: dict[int, Any], sizes: list[tuple[str, Index, int]]
) -> None:
    """Check the argument `given` against `tree`, and collect its `tensors` and `sizes`."""
    match tree:
        case Leaf(position):
            tensors[position] = given
        case Size(value):
            if type(given) is not int:
                raise InputError(f"Argument '{name}' must be an int, not {type(given).__name__}.")
            sizes.append((name, value, given))
        case Fixed(value):
            # Unlike `==`, `repr` tells 0.0 from -0.0 and finds NaN equal to itself.
            if type(value) not in (type(given), Spelling) or repr(given) != repr(value):
                raise InputError(
                    f"Argument '{name}' is {given!r}, but capture fixed it at {value!r}. "
                    "Compile again for this value, or make it a tensor."
                )
        case Branch(kind, keys, children):
            if (items := tree.items(given)) is None:
                raise InputError(
                    f"Argument '{name}' must be a {kind.__name__} with the entries {list(keys)}, "
                    "as in the example."
                )
            for key, child, item in zip(keys, children, items):
                match_value(child, item, f"{name}[{key!r}]", tensors, sizes)
