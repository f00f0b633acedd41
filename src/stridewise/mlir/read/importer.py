"""Runs through ops in order, building a program. The modules beside it hold each op's reader.

A tensor is a `Value` and a scalar is a `Node`, inside a body or out. Scalars cost nothing until a
tensor op uses them. A reader refuses an op by raising a `VerificationError`, and the importer
adds the place.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from stridewise import coords
from stridewise.coords import MAX_SIZE, Index, Shape, Var, dims
from stridewise.coords.loops import loop_variables
from stridewise.dtypes import Array, DType, Kind, boolean, i64
from stridewise.errors import BadIndexError, InputError, ParsedPromotionError, VerificationError
from stridewise.ir.builder import Builder, Read
from stridewise.ir.program import Assert, Operation, Origin, Structured, Value
from stridewise.ir.scalar import (
    Apply,
    Arg,
    Const,
    Extract,
    Node,
    Op,
    const,
    index_value,
    renumber,
    rewrite,
    select,
    substitute,
    walk,
)
from stridewise.ir.signless import with_sign
from stridewise.ir.unfold import extremes
from stridewise.ir.verifier import verify_operation
from stridewise.mlir.read.promotion import promotion_in
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.sizes import Demands, Evaluator
from stridewise.mlir.spelling import unclamped
from stridewise.mlir.syntax.affine import limited
from stridewise.mlir.syntax.formats import TERMINATORS
from stridewise.mlir.syntax.parser import DYNAMIC, ParsedOp, Parser, Region
from stridewise.mlir.syntax.scanner import MAX_NESTING
from stridewise.mlir.syntax.types import MAX_RANK, Type

MAX_EXPANSION = 100_000
_PASS_ANYTHING = ("arith.constant", "func.call", "func.return", "tensor.dim")

Reader: TypeAlias = Callable[["Importer", Site], Sequence[Datum]]
Operand: TypeAlias = tuple[Value, tuple[Index, ...]]
"""A tensor, and its coordinates in some loops."""


class _Check(NamedTuple):
    value: Node
    low: Index
    high: Index
    message: str
    error: type[InputError]


@dataclass
class Body:
    """The loop nest whose region is being read."""

    loops: tuple[Var, ...] = ()
    operands: Sequence[Operand] = ()
    checks: list[_Check] = field(default_factory=list)


class _VerifyingBuilder(Builder):
    def fresh(self) -> _VerifyingBuilder:
        builder = _VerifyingBuilder()
        builder.origin, builder.weights = self.origin, self.weights
        return builder

    def add(self, operation: Operation) -> tuple[Value, ...]:
        for result in operation.results:
            least = coords.product(max(coords.bounds(limited(n))[0], 1) for n in result.shape)
            if len(result.shape) > MAX_RANK or not coords.at_most(least, MAX_SIZE):
                raise VerificationError("a tensor is larger than the limits")
        verify_operation(operation)
        return super().add(operation)


class Importer:
    def __init__(
        self, parser: Parser, readers: Mapping[str, Reader], symbols: Mapping[str, ParsedOp]
    ) -> None:
        self.parser, self.symbols = parser, symbols
        self.b = _VerifyingBuilder()
        self.demands, self.evaluate = Demands(), Evaluator()
        self.sizes: dict[str, Var] = {}
        """The size symbols that the text declares."""
        self.body: Body | None = None
        self.guard: Node = const(True, boolean)
        """Whether the ops being read take effect: the branches of a scalar `scf.if` both run."""
        self.is_conditional = False
        self.elements: dict[Value, Sequence[Node] | Array] = {}
        """The flat contents of tensors where they are known, since shapes can travel in them."""
        self._readers = readers
        self._scope: ChainMap[str, Datum] = ChainMap()
        self._steps = self._depth = 0

    @contextlib.contextmanager
    def changed(self, **state: Any) -> Iterator[None]:
        saved = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            yield
        finally:
            vars(self).update(saved)

    def lookup(self, name: str) -> Datum | None:
        return self._scope.get(name)

    # Running

    def run(
        self, region: Region, arguments: Sequence[Datum], isolated: bool = False
    ) -> list[Datum]:
        """What `region` yields for `arguments`."""
        if len(arguments) != len(region.arguments):
            raise VerificationError(f"its region must take {len(arguments)} arguments")
        if self._depth == MAX_NESTING:
            raise VerificationError(f"calls and regions nest deeper than {MAX_NESTING}")
        for argument, stated in zip(arguments, region.types):
            self.conform(argument, stated)
        names = dict(zip(region.arguments, arguments))
        scope = ChainMap(names) if isolated else self._scope.new_child(names)
        yielded: Sequence[Datum] = ()
        with self.changed(_scope=scope, _depth=self._depth + 1):
            for op in region.ops:
                if op.name in TERMINATORS and op is not region.ops[-1]:
                    raise self.parser.error(f"{op.name} must come last in its region", op.position)
                results = self._run(op)
                yielded = results if op.name in TERMINATORS else ()
        return list(yielded)

    def _run(self, op: ParsedOp) -> Sequence[Datum]:
        for use in op.operands:
            if use.name not in self._scope:
                raise self.parser.error(f"{use.name} is not defined", use.position)
        operands = [self._scope[use.name] for use in op.operands]
        outer, self.b.origin = self.b.origin, Origin(op.name, f"line {op.line}")
        try:
            self.spend(1)
            for operand, stated in zip(operands, op.operand_types):
                self.conform(operand, stated)
            types = (x.dtype for x in (*operands, *op.result_types))
            if op.name not in _PASS_ANYTHING and any(t.kind is Kind.COMPLEX for t in types):
                raise VerificationError("complex numbers can only be passed to and from calls")
            results = self._readers[op.name](self, Site(op, operands))
            self._define(op, results)
        except VerificationError as error:
            typed: tuple[Datum | Type, ...] = (*operands, *op.operand_types, *op.result_types)
            if promotion := promotion_in(op.name, (x.dtype for x in typed)):
                at = self.parser.error(f"{op.name}: {promotion}", op.position)
                raise ParsedPromotionError(str(at), at.line, at.column) from None
            raise self.parser.error(f"{op.name}: {error}", op.position) from None
        self.b.origin = outer
        return results

    def _define(self, op: ParsedOp, results: Sequence[Datum]) -> None:
        if (op.results and len(op.results) != len(results)) or len(op.result_types) > len(results):
            raise VerificationError(f"it has {len(results)} results")
        for result, stated in zip(results, op.result_types):
            self.conform(result, stated)
        for name, result in zip(op.results, results):
            if name in self._scope.maps[0]:
                raise VerificationError(f"{name} is defined twice")
            if isinstance(result, Node):
                for index in result.indices:
                    limited(index)
            elif self.body and op.name != "arith.constant" and not op.name.endswith(".cast"):
                raise VerificationError("a tensor cannot be computed inside a scalar body")
            self._scope[name] = result

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self.parser.op_count + MAX_EXPANSION:
            raise VerificationError(f"inlining and unrolling add more than {MAX_EXPANSION:,} ops")

    def conform(self, datum: Datum, stated: Type) -> None:
        actual = Type.of(datum.dtype, datum.shape if isinstance(datum, Value) else None)
        if actual != stated:
            ranks = [None if t.shape is None else len(t.shape) for t in (actual, stated)]
            mismatch = f"a value of type {actual} is given the type {stated}"
            if datum.dtype != stated.dtype or ranks[0] != ranks[1]:
                raise VerificationError(mismatch)
            if isinstance(datum, Value):
                for size, wanted in zip(datum.shape, stated.shape or ()):
                    self.equate([size], [size if wanted is None else wanted], mismatch)

    # Sizes

    def require(self, slack: Index, what: str) -> None:
        """Refuse the op, or else each call, if `slack` is negative. `what` says what is wrong."""
        self.demands.require(limited(slack), what, str(self.b.origin))

    def equate(self, a: Sequence[Index], b: Sequence[Index], what: str = "") -> None:
        if list(a) != list(b):
            what = what or f"the sizes {list(a)} and {list(b)} differ"
            self.require(-abs(len(a) - len(b)), what)
            for m, n in zip(a, b):
                self.require(m - n, what)
                self.require(n - m, what)

    def size(self, node: Node) -> Index:
        index = self.evaluate(node) if node.dtype.is_integer else None
        if index is None or loop_variables(index):
            raise VerificationError("a size must follow from the arguments' sizes, not from data")
        return index

    def sizes_of(self, stated: Sequence[int | None], dynamic: Sequence[Node]) -> Shape:
        """A shape in which each unknown size is the next of `dynamic`."""
        if len(dynamic) != sum(size in (None, DYNAMIC) for size in stated):
            raise VerificationError("it needs one operand for each dynamic size")
        given = map(self.size, dynamic)
        shape = tuple(next(given) if n is None or n == DYNAMIC else n for n in stated)
        for size in shape:
            self.require(size, f"the size {size} is negative")
        return shape

    # Scalars and tensors

    def scalars(
        self, region: Region, arguments: Sequence[Datum], dtypes: Sequence[DType]
    ) -> list[Node]:
        yielded = self.run(region, arguments)
        nodes = [x for x in yielded if isinstance(x, Node)]
        if len(nodes) != len(yielded) or [x.dtype for x in nodes] != list(dtypes):
            raise VerificationError(f"its region must yield scalars of {list(dtypes)}")
        return nodes

    @contextlib.contextmanager
    def inside(self, loops: tuple[Var, ...], operands: Sequence[Operand] = ()) -> Iterator[None]:
        """Read a scalar body. What it asserts becomes `Assert` ops, ahead of its own op."""
        if self.body:
            raise VerificationError("a tensor cannot be computed inside a scalar body")
        body = Body(loops, operands)
        with self.changed(body=body):
            yield
        ranges = [check for check in body.checks if check.value.dtype != boolean]
        implied = {half for check in ranges for half in _halves(check)}
        for check in dict.fromkeys(body.checks):
            if check.value not in implied:
                self._assert(check, body)

    def structured(
        self,
        loops: tuple[Var, ...],
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        roots: Sequence[Node],
        reduced: frozenset[Var] = frozenset(),
    ) -> tuple[Value, ...]:
        """A generic op. Its `Arg`s number the inputs and then the outputs."""
        tables = list(dict.fromkeys(n.tensor for n in walk(*roots) if isinstance(n, Read)))
        first = len(inputs)
        reads_outputs = any(isinstance(n, Arg) and n.position >= first for n in walk(*roots))
        accumulates = reads_outputs or bool(reduced)

        def close(node: Node) -> Node | None:
            if isinstance(node, Read):
                return Extract(node.dtype, first + tables.index(node.tensor), node.at)
            if isinstance(node, Arg) and node.position >= first:
                return Arg(node.dtype, node.position + len(tables))
            return None

        operands = [*inputs, *((table, None) for table in tables)]
        operands += outputs if accumulates else []
        op = Structured(
            tuple(x for x, _ in operands),
            tuple(Value(node.dtype, x.shape) for node, (x, _) in zip(roots, outputs)),
            loops,
            reduced,
            tuple(at for _, at in operands),
            tuple(at for _, at in outputs),
            tuple(rewrite(root, close) if tables else root for root in roots),
            accumulates,
        )
        return self.b.add(op)

    def generate(self, shape: Shape, root: Node, inputs: Sequence[Value] = ()) -> Value:
        """The tensor of `root` over `dims(shape)`, with `inputs` of that shape as its `Arg`s."""
        loops = dims(shape)
        output = Value(root.dtype, shape), loops
        return self.structured(loops, [(x, loops) for x in inputs], [output], [root])[0]

    def as_tensor(self, datum: Datum) -> Value:
        match datum:
            case Value():
                return datum
            case Const():
                return self.b.constant(datum.array)
            case Read(_, tensor, ()):
                return tensor
        return self.generate((), datum)

    def fill(self, shape: Shape, scalar: Node) -> Value:
        return self.b.named("fill", [self.as_tensor(scalar)], scalar.dtype, shape)

    def with_sign(self, x: Value, sign: Kind) -> Value:
        dtype = with_sign(x.dtype, sign)
        if dtype == x.dtype:
            return x
        return self.generate(x.shape, Arg(x.dtype, 0).bitcast(dtype), [x])

    def tabulate(self, root: Node, body: Body) -> Value:
        """The values of `root` over those of the body's loops that it depends on."""
        used = sorted({node.position for node in walk(root) if isinstance(node, Arg)})
        if used and used[-1] >= len(body.operands):
            raise VerificationError("an assertion or an index cannot depend on a running result")
        inputs = [body.operands[i] for i in used]
        indices = [
            *(i for node in walk(root) for i in node.indices),
            *(i for _, at in inputs for i in at),
        ]
        needed = frozenset().union(*map(coords.variables, indices))
        kept = [loop for loop in body.loops if loop in needed]
        if isinstance(root, Arg):
            x, at = inputs[0]
            whole = [i for i, size in zip(at, x.shape) if isinstance(i, Var) and i.extent == size]
            if len(set(whole)) == len(at):
                return x
        loops = dims(tuple(loop.extent for loop in kept))
        moved = dict(zip(kept, loops))
        inputs = [(x, tuple(coords.substitute(i, moved) for i in at)) for x, at in inputs]
        root = renumber(substitute(root, moved), {old: new for new, old in enumerate(used)})
        output = Value(root.dtype, tuple(loop.extent for loop in loops)), loops
        return self.structured(loops, inputs, [output], [root])[0]

    # Checks

    def check(
        self, value: Node, low: Index, high: Index, message: str, error: type[InputError]
    ) -> None:
        """Fail the call unless `low <= value < high`, wherever the current op takes effect."""
        fine = index_value(low).to(value.dtype)
        check = _Check(select(self.guard, value, fine), low, high, message, error)
        if self.body:
            self.body.checks.append(check)
        else:
            self._assert(check, Body())

    def _assert(self, check: _Check, body: Body) -> None:
        value, low, high, message, error = check
        match value:
            case Apply(_, Op.CAST, (Arg() as source,)) if not source.dtype.is_float:
                value = source
        tensor = self.tabulate(value, body)
        if error is BadIndexError and tensor.name and not message:
            message = f"Argument '{tensor.name}' holds an index that is out of range"
        message = message or f"An index of {self.b.origin} is out of range"
        self.b.add(Assert((tensor,), (), low, high, message, error))

    def bound(self, coordinate: Node, size: Index) -> Node:
        """`coordinate`, held to `[0, size)` by a proof, a condition on sizes or an assertion."""
        if coordinate.dtype != i64:
            raise VerificationError("a coordinate must be an index")
        index = self.evaluate(coordinate)
        if index is not None:
            coordinate, reach = index_value(index), extremes(index)
            never_runs = self.body and any(loop.extent == 0 for loop in self.body.loops)
            if never_runs or coords.within(index, size):
                return coordinate
            if reach and self.guard is const(True, boolean):
                what = f"the index {index} leaves a dimension of size {size}"
                self.require(reach[0], what)
                self.require(size - 1 - reach[1], what)
                return coordinate
        self.check(coordinate, 0, size, "", BadIndexError)
        return coordinate

    def read(self, tensor: Value, at: Sequence[Node]) -> Node:
        if len(at) != len(tensor.shape):
            raise VerificationError(f"it needs {len(tensor.shape)} coordinates")
        safe = (unclamped(x, size) or self.bound(x, size) for x, size in zip(at, tensor.shape))
        return Read(tensor.dtype, tensor, tuple(safe))


def _halves(check: _Check) -> list[Node]:
    """The two conditions that exporters assert ahead of a gather, which a range check repeats."""
    return [check.value >= index_value(check.low), check.value < index_value(check.high)]
