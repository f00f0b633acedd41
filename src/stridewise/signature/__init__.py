"""How a caller's arguments and results relate to a program's flat lists of tensors."""

from __future__ import annotations

import copy
import enum
from collections.abc import (
    Callable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
)
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from stridewise.coords import (
    MAX_SIZE,
    Chain,
    Index,
    Shape,
    Var,
    evaluate,
    stride,
    substitute,
    variables,
)
from stridewise.dtypes import DType
from stridewise.errors import InputError, SizeError
from stridewise.support.forking import cached_property

Tree: TypeAlias = "Leaf | Size | Fixed | Branch"


@dataclass(frozen=True)
class Leaf:
    """The program's input or result at `position`."""

    position: int


class Item(Leaf):
    """A result of rank 0 that the caller gets as a Python number."""


@dataclass(frozen=True)
class Size:
    """A Python integer that gives, or follows from, the size symbols."""

    value: Index


@dataclass(frozen=True)
class Fixed:
    """A Python value that capture baked into the program."""

    value: Any


class Spelling(str):
    """The `repr` of a fixed value that a saved model could not hold, such as a `torch.dtype`."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Branch:
    """A container. One that is not a plain tuple, list or dict brings its own two functions."""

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


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: Shape


class Sight(enum.IntEnum):
    """What a program can tell about the memory of its arguments, by reading them."""

    NONE = 0
    STRIDES = 1
    STORAGE = 2


class Placement(NamedTuple):
    """The input at `position` as a view of a storage, counted in elements."""

    position: int
    storage: int
    offset: int
    strides: tuple[int, ...]


Placements: TypeAlias = tuple[Placement, ...]


Twins: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of an argument's position, and that of an earlier one that is the same object."""


def _cannot_recapture(args: Any, kwargs: Any) -> NoReturn:
    raise InputError(
        "The model depends on how its arguments lie in memory or on their order, and these "
        "overlap, or have other strides or another order than its examples. A saved model cannot "
        "be captured again: pass arguments as the examples were, which usually means separate, "
        "contiguous copies."
    )


class Memory(NamedTuple):
    """How a program depends on where its arguments lie. Its last inputs are the storages."""

    sight: Sight
    written: tuple[int, ...]
    placements: Placements
    """Those that it was captured for."""
    twins: Twins | None = None
    """Likewise, if it can tell one tensor passed twice from two."""
    sees_order: bool = False
    """Whether it depends on the order of a dict, or of keywords."""
    recapture: Callable[[tuple[Any, ...], Mapping[str, Any]], Any] = _cannot_recapture
    """Gives the program for a call whose arguments lie otherwise."""


class State(NamedTuple):
    """A buffer that the model writes or assigns. Between calls, the user may assign it too."""

    name: str
    homes: tuple[tuple[dict[str, Any], str], ...]
    """Each dict that holds it, with its key there."""

    @staticmethod
    def holding(name: str, tensor: Any) -> State:
        return State(name, (({name: tensor}, name),))

    @property
    def tensor(self) -> Any:
        (holder, key), *others = self.homes
        tensor = holder.get(key)
        if others and any(holder.get(key) is not tensor for holder, key in others):
            raise InputError(
                f"The buffer '{self.name}' was shared with another when the model was compiled, "
                "and is no longer. Assign one tensor to both, or compile again."
            )
        return tensor

    def assign(self, tensor: Any) -> None:
        for holder, key in self.homes:
            holder[key] = tensor


class Edit(NamedTuple):
    """What the model leaves in a list or a dict that it was given."""

    parameter: str
    path: tuple[int, ...]
    """Which child to take at each level of that argument."""
    tree: Tree


@dataclass(frozen=True)
class Signature:
    parameters: tuple[tuple[str, Tree], ...]
    """The arguments by name. The first `positional` of them may also be given by position."""
    positional: int
    returns: Tree
    writes: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and the input that it overwrites."""
    state: tuple[State, ...] = ()
    """Live tensors that follow the caller's as inputs: the buffers that the model writes."""
    conditions: tuple[tuple[Index, str], ...] = ()
    """Indices that capture took to be nonnegative, each with what that means."""
    is_from_torch: bool = False
    """Whether a call with no tensor to go by returns torch tensors."""
    aliases: tuple[tuple[int, int, Chain], ...] = ()
    """A result that the caller gets as a view of an input: their positions, and that view."""
    memory: Memory | None = None
    assignments: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and the input, one of the state, that it takes the place of."""
    edits: tuple[Edit, ...] = ()
    classes: tuple[str, ...] = ()
    """Subclasses of `Tensor` that the model could test for. It was captured for none of them."""

    @staticmethod
    def plain(names: Sequence[str], result_count: int) -> Signature:
        """Tensors in; one tensor or a tuple out."""
        leaves = tuple(Leaf(i) for i in range(result_count))
        returns = leaves[0] if result_count == 1 else Branch(tuple, (*range(result_count),), leaves)
        return Signature(
            tuple((name, Leaf(i)) for i, name in enumerate(names)), len(names), returns
        )

    @cached_property
    def _is_flat(self) -> bool:
        return all(tree == Leaf(i) for i, (_, tree) in enumerate(self.parameters))

    @cached_property
    def tensor_count(self) -> int:
        """How many tensors a caller passes."""
        return sum(_tensor_count(tree) for _, tree in self.parameters)

    def flatten(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], list[tuple[str, Index, int]]]:
        """The input tensors of a call, and its size arguments as (name, expression, value)."""
        if self._is_flat and not kwargs and len(args) == self.positional == len(self.parameters):
            return (*args, *(x.tensor for x in self.state)) if self.state else args, []
        names = [name for name, _ in self.parameters]
        expected = f"The compiled model takes ({', '.join(names)})."
        if len(args) > self.positional:
            raise InputError(f"Got {len(args)} positional arguments. {expected}")
        given = dict(zip(names, args))
        for name in kwargs:
            if name in given or name not in names:
                problem = "was given twice" if name in given else "was not among the examples"
                raise InputError(f"Argument '{name}' {problem}. {expected}")
        given |= kwargs
        tensors: dict[int, Any] = {}
        sizes: list[tuple[str, Index, int]] = []
        for name, tree in self.parameters:
            if name not in given:
                raise InputError(f"Argument '{name}' is missing. {expected}")
            _match(tree, given[name], name, tensors, sizes)
        return [*(tensors[i] for i in range(len(tensors))), *(x.tensor for x in self.state)], sizes

    def reordered(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The keys of a call's dicts and keywords, where their order is not the examples'."""
        keywords = [name for name, _ in self.parameters[self.positional :]]
        orders = [(tuple(x for x in kwargs if x in keywords), tuple(keywords))]
        given = self._by_name(args, kwargs)
        orders += (x for name, tree in self.parameters for x in _orders(tree, given[name]))
        return tuple(found for found, _ in orders) if any(a != b for a, b in orders) else ()

    def edited(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """The caller's container for each of the edits."""
        given, containers = self._by_name(args, kwargs), []
        for name, path, _ in self.edits:
            tree: Any = dict(self.parameters)[name]
            container = given[name]
            for i in path:
                tree, container = tree.children[i], tree.items(container)[i]
            if not isinstance(container, MutableMapping | MutableSequence):
                raise InputError(
                    f"The model changes what argument '{name}' holds, so that must be a "
                    f"{tree.kind.__name__}, not a {type(container).__name__}."
                )
            containers.append(container)
        return containers

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip((name for name, _ in self.parameters), args)) | dict(kwargs)

    def solve(
        self,
        inputs: Sequence[Input],
        shapes: Sequence[tuple[int, ...]],
        size_arguments: Sequence[tuple[str, Index, int]],
    ) -> dict[Var, int]:
        """The value of each size symbol in a call, once every size has been checked."""
        facts = [(f"argument '{name}'", size, actual) for name, size, actual in size_arguments]
        for (name, _, shape), actual in zip(inputs, shapes):
            fixed = (a == b for a, b in zip(shape, actual) if isinstance(a, int))
            if len(shape) != len(actual) or not all(fixed):
                raise SizeError(
                    f"Argument '{name}' has shape {list(actual)}, but the model was compiled for "
                    f"{list(shape)}. Compile it for this shape, or pass dynamic_shapes."
                )
            places = (f"dimension {i} of argument '{name}'" for i in range(len(shape)))
            facts += zip(places, shape, actual)
        # A symbol is read from a size that is just that symbol, if there is one.
        facts.sort(key=lambda fact: (len(variables(fact[1])), not isinstance(fact[1], Var)))
        sizes: dict[Var, int] = {}
        origins: dict[Var, str] = {}
        for where, size, value in facts:
            subject = where[0].upper() + where[1:]
            if unknown := _sorted(variables(size) - sizes.keys()):
                solution = _solve_for(unknown[0], substitute(size, sizes), value, subject)
                sizes[unknown[0]], origins[unknown[0]] = solution, where
            elif (wanted := evaluate(size, sizes)) != value:
                others = " and ".join(origins[symbol] for symbol in _sorted(variables(size)))
                raise SizeError(
                    f"{subject} is {value}, but must be {wanted} to agree with {others}."
                )
        for condition, meaning in self.conditions:
            if evaluate(condition, sizes) < 0:
                found = (f"{s} = {sizes[s]}: {origins[s]}" for s in _sorted(variables(condition)))
                raise SizeError(
                    f"The model was captured for sizes where {meaning}, but {'; '.join(found)}."
                )
        return sizes

    def unflatten(self, results: Sequence[Any], sizes: Mapping[Var, int]) -> Any:
        return built(self.returns, results, sizes)


def built(tree: Tree, results: Sequence[Any], sizes: Mapping[Var, int]) -> Any:
    if isinstance(tree, Leaf):
        return results[tree.position].item() if isinstance(tree, Item) else results[tree.position]
    if isinstance(tree, Size):
        return evaluate(tree.value, sizes)
    if isinstance(tree, Fixed):
        return copy.copy(tree.value)
    return tree.make([built(child, results, sizes) for child in tree.children])


def _tensor_count(tree: Tree) -> int:
    return (
        sum(map(_tensor_count, tree.children))
        if isinstance(tree, Branch)
        else isinstance(tree, Leaf)
    )


def _orders(tree: Tree, given: Any) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """The keys of each mapping in an argument, and those in the example."""
    if isinstance(tree, Branch):
        if isinstance(given, Mapping) and set(given) == set(tree.keys):
            yield tuple(given), tree.keys
        for child, item in zip(tree.children, tree.items(given) or ()):
            yield from _orders(child, item)


def _sorted(symbols: Iterable[Var]) -> list[Var]:
    return sorted(symbols, key=lambda symbol: symbol.name)


def _solve_for(symbol: Var, size: Index, value: int, where: str) -> int:
    slope = stride(size, symbol)
    if not isinstance(slope, int) or slope == 0 or variables(size) != {symbol}:
        raise SizeError(f"{where} has the size {size}, which no other argument determines.")
    solution, misfit = divmod(value - evaluate(size, {symbol: 0}), slope)
    if misfit:
        raise SizeError(f"{where} is {value}, but must have the form {size}.")
    if not symbol.bounds[0] <= solution <= symbol.bounds[1]:
        low, high = sorted(evaluate(size, {symbol: end}) for end in symbol.bounds)
        allowed = f"from {low} to {high}" if symbol.high != MAX_SIZE else f"at least {low}"
        raise SizeError(f"{where} is {value}, but the model was compiled for sizes {allowed}.")
    return int(solution)


def _match(
    tree: Tree, given: Any, name: str, tensors: dict[int, Any], sizes: list[tuple[str, Index, int]]
) -> None:
    match tree:
        case Leaf(position):
            tensors[position] = given
        case Size(value):
            if type(given) is not int:
                raise InputError(f"Argument '{name}' must be an int, not {type(given).__name__}.")
            sizes.append((name, value, given))
        case Fixed(value):
            # Text tells 0.0 from -0.0, and finds NaN equal to itself.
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
                _match(child, item, f"{name}[{key!r}]", tensors, sizes)
