"""Matching a call's arguments to a program's inputs, and solving for its size symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
from stridewise.signature import trees
from stridewise.signature.autograd import AutogradGuard
from stridewise.signature.guards import LayoutGuard
from stridewise.signature.layouts import ArgumentLayout
from stridewise.signature.state import Edit, State
from stridewise.signature.trees import Branch, Leaf, Tree
from stridewise.support.forking import cached_property


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Signature:
    parameters: tuple[tuple[str, Tree], ...]
    """The arguments by name. The first `positional` of them may also be given by position."""
    positional: int
    returns: Tree
    writes: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and the input that it overwrites."""
    state: tuple[State, ...] = ()
    """The buffers that the model writes. They are inputs, after the caller's tensors."""
    conditions: tuple[tuple[Index, str], ...] = ()
    """Guards on the sizes: expressions that must not be negative, each with its meaning."""
    is_from_torch: bool = False
    """Whether a call with no tensor arguments returns torch tensors, rather than arrays."""
    aliases: tuple[tuple[int, int, Chain], ...] = ()
    """The results that are views of an input: the positions of both, and the view."""
    guard: LayoutGuard | None = None
    assignments: tuple[tuple[int, int], ...] = ()
    """Pairs of a result and the buffer, by its position as an input, that it is assigned to."""
    edits: tuple[Edit, ...] = ()
    classes: tuple[str, ...] = ()
    """The subclasses of `Tensor` that the model's code names. An argument may not be of one."""
    in_place: tuple[tuple[int, str], ...] = ()
    """The inputs that a build must update without a copy, each with the write that it gets."""
    layouts: tuple[tuple[int, ArgumentLayout], ...] = ()
    """The inputs whose examples are not row-major. A build may read them where they lie."""
    is_partial: bool = False
    """Whether it is that of one part of a program, whose other parts may write too."""
    autograd: AutogradGuard | None = None

    @staticmethod
    def plain(names: Sequence[str], result_count: int) -> Signature:
        """The signature of a function from tensors to one tensor, or to a tuple of them."""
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
        leaves = (x for name, tree in self.parameters for _, x in trees.named_leaves(tree, name))
        return sum(isinstance(x, Leaf) for x in leaves)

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
            trees.match_value(tree, given[name], name, tensors, sizes)
        return [*(tensors[i] for i in range(len(tensors))), *(x.tensor for x in self.state)], sizes

    def reordered(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The keys of a call's dicts and keywords, or () if all are in the examples' order."""
        keywords = [name for name, _ in self.parameters[self.positional :]]
        orders = [(tuple(x for x in kwargs if x in keywords), tuple(keywords))]
        given = self.by_name(args, kwargs)
        orders += (x for name, tree in self.parameters for x in trees.key_orders(tree, given[name]))
        return tuple(found for found, _ in orders) if any(a != b for a, b in orders) else ()

    def edited(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """The caller's container for each of the edits."""
        given, containers = self.by_name(args, kwargs), []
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

    def by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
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
        return trees.build_value(self.returns, results, sizes)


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
