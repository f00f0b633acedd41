"""The program form: immutable SSA over tensors. It may hold every `Operation` of this module."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

from stridewise.coords import Chain, Index, Shape, Var, product
from stridewise.dtypes import Array, DType
from stridewise.errors import InputError
from stridewise.ir.scalar import Apply, Arg, Const, Extract, IndexValue, Node, Op, as_update, walk
from stridewise.signature import Input, Signature
from stridewise.weights.store import NO_WEIGHTS, WeightStore

T = TypeVar("T")

BODY_NODES = (Const, IndexValue, Apply, Arg, Extract)
"""The nodes that the body of a `Structured` op may hold."""
_WIRING = "operands", "results", "origin"


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. Compared by identity."""

    dtype: DType
    shape: Shape
    name: str = ""
    """An input has the name of the caller's argument."""

    @property
    def size(self) -> Index:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.name or hex(id(self))[-5:]}:{self.dtype}{list(self.shape)}"


class Origin(NamedTuple):
    """The source op that an operation came from, and the line that called it."""

    op: str = ""
    line: str = ""
    module: str = ""
    """The module's path, such as `layers.3.mlp`. It tells apart layers that share a line."""

    def __str__(self) -> str:
        return " at ".join(filter(None, (self.op, self.line)))


def source_text(line: str) -> str:
    """The source code at an origin's line, if its file is on this machine."""
    path, _, number = line.rpartition(":")
    return linecache.getline(path, int(number)).strip() if number.isdecimal() else ""


@dataclass(frozen=True, eq=False)
class Operation:
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    origin: Origin = field(default=Origin(), kw_only=True)
    on_host: bool = field(default=False, kw_only=True)
    """Narrowing sets this on the ops that stay 64-bit, which the target may be unable to run."""

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if nothing uses its results."""
        inner = (op for region in self.regions for op in region.operations)
        return isinstance(self, Assert | Call) or any(op.has_effects for op in inner)

    @property
    def regions(self) -> tuple[Program, ...]:
        """The programs inside it: the branches of a `Cond`, or the body of a `Loop`."""
        return ()

    @property
    def cuts_program(self) -> bool:
        """Whether it is a fallback or has regions. What lies on either side is compiled apart."""
        return isinstance(self, Call | Cond | Loop)

    @property
    def structure(self) -> Hashable:
        """Equal for plain operations that do the same to operands of the same types."""
        if self.has_effects or self.cuts_program:
            return self
        types = [(x.dtype, x.shape) for x in (*self.operands, *self.results)]
        details = [x for name, x in vars(self).items() if name not in _WIRING]
        return type(self), len(self.operands), *types, *details

    def reading(self, values: Mapping[Value, Value]) -> Self:
        """This operation with some operands replaced."""
        return replace(self, operands=tuple(values.get(x, x) for x in self.operands))

    def with_regions(self, change: Callable[[Program], Program]) -> Operation:
        """This operation with `change` applied to each of its regions."""
        return self


@dataclass(frozen=True, eq=False)
class Constant(Operation):
    """The weight that the program's store holds under `name`."""

    name: str


@dataclass(frozen=True, eq=False)
class View(Operation):
    """The operand seen through a chain, with `fill` at the invalid points. It never copies."""

    chain: Chain
    fill: Const


@dataclass(frozen=True, eq=False)
class Structured(Operation):
    """A loop nest around a scalar body: one of linalg's ops, in any of its three forms.

    Every form carries its generic meaning, so only morphs and printers look at `name`.
    """

    loops: tuple[Var, ...]
    """These are always `coords.dims` of their extents."""
    reduced: frozenset[Var]
    maps: tuple[tuple[Index, ...] | None, ...]
    """The coordinates of each operand, or None for one that only `Extract` nodes read."""
    result_maps: tuple[tuple[Index, ...], ...]
    body: tuple[Node, ...]
    """One node for each result."""
    accumulates: bool = False
    """Whether the last operands are the results' initial values, whose `Arg`s are the values so
    far. An op with reduction loops always accumulates."""
    name: str = "generic"
    attributes: tuple[tuple[str, Any], ...] = ()

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands that are not initial values."""
        initial_count = len(self.results) if self.accumulates else 0
        return self.operands[: len(self.operands) - initial_count]

    def as_generic(self, **changes: Any) -> Structured:
        """This op without its name, which would be untrue once its body or maps have `changes`."""
        return replace(self, name="generic", attributes=(), **changes)

    def reduction(self, result: int) -> tuple[Op, Node] | None:
        """The combiner and the term, if `result` is updated as `combiner(so_far, term)`."""
        so_far = Arg(self.results[result].dtype, len(self.inputs) + result)
        if not (update := as_update(self.body[result], so_far)):
            return None
        args = (node for node in walk(update[1]) if isinstance(node, Arg))
        return update if all(arg.position < len(self.inputs) for arg in args) else None


@dataclass(frozen=True, eq=False)
class Scan(Operation):
    """The inclusive running reduction along `dim`."""

    combiner: Op
    dim: int


@dataclass(frozen=True, eq=False)
class Sort(Operation):
    """The positions that put the operand in order along `dim`. Gather to get the values.

    Equal keys keep their order, also when descending. NaN is greater than every number.
    """

    dim: int
    descending: bool


@dataclass(frozen=True, eq=False)
class Scatter(Operation):
    """A base tensor with updates written into it, one at a time in row-major order.

    The operands are the base, the updates, and for each dimension of the base a tensor of
    positions in the shape of the updates. An update that falls outside is dropped:
    reporting it is the job of an `Assert`.
    """

    combiner: Op | None
    """Joins an update to the element that is there. With None, it replaces the element."""


@dataclass(frozen=True, eq=False)
class Bernoulli(Operation):
    """A vector of random booleans, which `ir/twister.py` draws from the operand's rows of states.

    Only the `torch.compile` backend makes one, and only for the CPU.
    """

    probability: float


@dataclass(frozen=True, eq=False)
class Cond(Operation):
    """The first branch if the first operand, a bool of rank 0, is true; else the second.

    Each branch takes the remaining operands as its inputs.
    """

    branches: tuple[Program, Program]

    @property
    def regions(self) -> tuple[Program, ...]:
        return self.branches

    def with_regions(self, change: Callable[[Program], Program]) -> Operation:
        if_true, if_false = map(change, self.branches)
        return replace(self, branches=(if_true, if_false))


@dataclass(frozen=True, eq=False)
class Loop(Operation):
    """Runs `body` once for each row of some sequences, and hands a state from run to run.

    The operands are the first state, the sequences, and tensors that stay the same. The body takes
    the state, a row of each sequence, and those tensors. It gives the next state, and then rows of
    its own. The results are the last state, and those rows stacked.

    With no sequence, it runs while the first tensor of the state, a bool of rank 0, is true. Then
    it stacks nothing.
    """

    body: Program
    carried: int
    """How many tensors the state has."""
    scanned: int
    """How many sequences there are."""
    reverse: bool = False
    """Whether the rows are read, and stacked, from the last to the first."""

    @property
    def regions(self) -> tuple[Program, ...]:
        return (self.body,)

    def with_regions(self, change: Callable[[Program], Program]) -> Operation:
        return replace(self, body=change(self.body))

    @property
    def count(self) -> Index | None:
        """The number of iterations, unless the state decides it."""
        return self.operands[self.carried].shape[0] if self.scanned else None

    def order(self, count: int) -> range:
        return range(count)[:: -1 if self.reverse else 1]

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The state, the sequences and the rest, of its operands or of the body's inputs."""
        end = self.carried + self.scanned
        return operands[: self.carried], operands[self.carried : end], operands[end:]


@dataclass(frozen=True, eq=False)
class Assert(Operation):
    """Fails the call unless every element of an integer or bool operand is in `[low, high)`."""

    low: Index
    high: Index
    message: str
    error: type[InputError] = InputError


@dataclass(frozen=True, eq=False)
class Call(Operation):
    """A fallback: code that the compiler cannot see into."""

    name: str
    function: Callable[[Sequence[Array], dict[Var, int]], Sequence[Array]]
    """Takes the operands and the sizes, to which it adds those that depend on data."""


@dataclass(frozen=True, eq=False)
class Program:
    """A function of tensors, with its weights. Users hold `mlir.program.Program`, a subclass."""

    inputs: tuple[Value, ...]
    operations: tuple[Operation, ...]
    results: tuple[Value, ...]
    signature: Signature
    weights: WeightStore = field(default_factory=dict)
    """The data of its constants, and of those in its regions. See `with_weights`."""

    @property
    def parameters(self) -> tuple[Input, ...]:
        return tuple(Input(x.name, x.dtype, x.shape) for x in self.inputs)

    def every_operation(self) -> Iterator[Operation]:
        """The operations, with those inside regions."""
        for op in self.operations:
            yield op
            for region in op.regions:
                yield from region.every_operation()

    @property
    def calls(self) -> list[Call]:
        """The fallbacks, with those inside regions."""
        return [op for op in self.every_operation() if isinstance(op, Call)]

    @property
    def constants(self) -> list[Constant]:
        """The constants, with those inside regions."""
        return [op for op in self.every_operation() if isinstance(op, Constant)]

    def with_weights(self, weights: WeightStore) -> Self:
        """This program bound to another store. With an empty one, it holds no data at all."""
        operations = (op.with_regions(lambda x: x.with_weights(weights)) for op in self.operations)
        return replace(self, operations=tuple(operations), weights=weights)

    def with_operations(
        self, operations: Iterable[Operation], added: WeightStore = NO_WEIGHTS
    ) -> Self:
        """This program with another body, less what neither a result nor an effect needs.

        `added` holds the data of the body's new constants.
        """
        live, kept = set(self.results), []
        for operation in reversed(list(operations)):
            if operation.has_effects or not live.isdisjoint(operation.results):
                live.update(operation.operands)
                kept.append(operation)
        kept.reverse()
        weights: dict[str, Array] = {}
        for op in kept:
            if isinstance(op, Constant):
                weights[op.name] = (added if op.name in added else self.weights)[op.name]
            for region in op.regions:
                weights |= region.weights
        return replace(self, operations=tuple(kept), weights=weights)

    def __repr__(self) -> str:
        types = [f"{x.dtype}{list(x.shape)}" for x in self.results]
        return f"<Program {list(self.inputs)} -> {types}, {len(self.operations)} operations>"


def sources(operations: Sequence[Operation], tensors: Iterable[Value]) -> set[Value]:
    """`tensors`, and all that `operations` compute them from."""
    found = set(tensors)
    for op in reversed(operations):
        if not found.isdisjoint(op.results):
            found.update(op.operands)
    return found
