"""What a function's type cannot say, in `stridewise.*` attributes: names, signs, sizes, writes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stridewise import coords
from stridewise.coords import MAX_SIZE, Index, Shape, Symbol, Var
from stridewise.dtypes import Kind
from stridewise.errors import ParseError, VerificationError
from stridewise.ir.program import Program, Value
from stridewise.mlir.sizes import Implied
from stridewise.mlir.syntax import affine
from stridewise.mlir.syntax.parser import as_integer
from stridewise.mlir.syntax.scanner import Scanner, quoted
from stridewise.mlir.syntax.types import Type
from stridewise.signature import Leaf, Size
from stridewise.signature.trees import named_leaves


class Port(NamedTuple):
    """An argument or a result, as the text states it."""

    type: Type
    name: str
    sign: Kind
    shape: Any
    writes: int | None

    @property
    def is_size(self) -> bool:
        return self.type == Type("index")


def read_ports(types: Sequence[Type], attributes: Any) -> list[Port]:
    attributes = [{}] * len(types) if attributes is None else attributes
    if not isinstance(attributes, list) or len(attributes) != len(types):
        raise VerificationError("the attributes of its arguments or results are malformed")
    return [_port(stated, given) for stated, given in zip(types, attributes)]


def _port(stated: Type, given: Any) -> Port:
    if not isinstance(given, dict) or not isinstance(name := given.get("stridewise.name", ""), str):
        raise VerificationError("the attributes of an argument or a result are malformed")
    is_unsigned = "stridewise.unsigned" in given or stated.element.startswith("ui")
    writes = as_integer(given.get("stridewise.writes"))
    if writes is None and "stridewise.writes" in given:
        raise VerificationError("stridewise.writes must be the position of an argument")
    sign = Kind.UINT if is_unsigned else Kind.INT
    return Port(stated, name, sign, given.get("stridewise.shape"), writes)


def read_sizes(attributes: Mapping[str, Any]) -> dict[str, Var]:
    declared, sizes = attributes.get("stridewise.sizes", {}), {}
    for name, limits in declared.items() if isinstance(declared, dict) else [("", None)]:
        match [*map(as_integer, limits)] if isinstance(limits, list) else None:
            case [int(low), int(high)] if low <= high:
                sizes[name] = Symbol(name, low, high)
            case _:
                raise VerificationError("stridewise.sizes must give each size a range, [low, high]")
    return dict(sizes)


def read_shape(sizes: Mapping[str, Var], stated: Type, given: Any) -> Shape:
    """The shape of a tensor of type `stated`, whose dynamic sizes are the formulas in `given`."""
    given = [] if given is None else given
    if not isinstance(given, list) or len(given) != (stated.shape or ()).count(None):
        raise VerificationError(f"stridewise.shape must have a formula for each ? in {stated}")
    formulas = iter(given)
    shape = tuple(read_index(sizes, next(formulas)) if n is None else n for n in stated.shape or ())
    if not all(coords.bounds(n)[0] <= MAX_SIZE and coords.bounds(n)[1] >= 0 for n in shape):
        raise VerificationError("stridewise.shape gives a size that no tensor can have")
    return shape


def read_conditions(sizes: Mapping[str, Var], attributes: Mapping[str, Any]) -> dict[Index, str]:
    given, conditions = attributes.get("stridewise.conditions", []), {}
    for entry in given if isinstance(given, list) else [None]:
        match entry:
            case [text, str(meaning)]:
                conditions[read_index(sizes, text)] = meaning
            case _:
                raise VerificationError("each of stridewise.conditions is a formula and a meaning")
    return conditions


def read_index(sizes: Mapping[str, Var], text: Any) -> Index:
    scanner = Scanner(text if isinstance(text, str) else "")
    try:
        postfix = affine.read_formula(scanner, {name: i for i, name in enumerate(sizes)})
    except ParseError:
        postfix = ()
    if not postfix or not scanner.at_end:
        raise VerificationError(f"'{scanner.text[:80]}' is not a formula in stridewise.sizes")
    return affine.to_index(postfix, list(sizes.values()))


# Writing


def arguments(program: Program) -> list[tuple[str, Value | Size]]:
    """The function's arguments: what a caller passes, and then the model's own state."""
    parameters = program.signature.parameters
    passed = [pair for name, tree in parameters for pair in named_leaves(tree, name)]
    found = [(name, program.inputs[x.position] if isinstance(x, Leaf) else x) for name, x in passed]
    passed_inputs = {x for _, x in found}
    return found + [(x.name, x) for x in program.inputs if x not in passed_inputs]


def results(program: Program) -> list[tuple[Value | Size, int | None]]:
    """The function's results, each with the position of the argument that it is written to."""
    leaves = (leaf for _, leaf in named_leaves(program.signature.returns, ""))
    found: list[tuple[Value | Size, int | None]] = [
        (program.results[x.position] if isinstance(x, Leaf) else x, None) for x in leaves
    ]
    given = [x for _, x in arguments(program)]
    writes = program.signature.writes + program.signature.assignments
    return found + [(program.results[r], given.index(program.inputs[i])) for r, i in writes]


class Definition(NamedTuple):
    """`symbol` can be solved for, since `size` is dimension `dim` of an argument."""

    symbol: Var
    size: Index
    argument: int
    dim: int


def definitions(program: Program) -> list[Definition]:
    """Where each size symbol comes from, in an order in which they can be computed."""
    facts = [
        (size, argument, dim)
        for argument, (_, x) in enumerate(arguments(program))
        for dim, size in enumerate(x.shape if isinstance(x, Value) else [x.value])
    ]
    found: dict[Var, Definition] = {}
    for size, argument, dim in sorted(facts, key=lambda fact: len(coords.variables(fact[0]))):
        for symbol in (unknown := coords.variables(size) - found.keys()):
            slope = coords.stride(size, symbol)
            if len(unknown) > 1 or not isinstance(slope, int):
                raise VerificationError(f"no argument's shape determines the size {symbol}")
            found[symbol] = Definition(symbol, size, argument, dim)
    return list(found.values())


def _name(symbol: Var) -> str:
    return re.sub(r"^(?=\d)|\W", "_", symbol.name, flags=re.ASCII)


def formula(index: Index) -> str:
    return quoted(affine.write(index, lambda atom: _name(atom) if isinstance(atom, Var) else None))


def write_shape(shape: Shape) -> str:
    return f"[{', '.join(formula(size) for size in shape if not isinstance(size, int))}]"


def write_port(x: Value | Size, name: str | None = None, writes: int | None = None) -> str:
    """The type and attributes of a result, or with a name, of an argument."""
    entries = [] if name is None else [f"stridewise.name = {quoted(name)}"]
    if isinstance(x, Size) and name is not None:
        entries.append(f"stridewise.shape = [{formula(x.value)}]")
    if isinstance(x, Value):
        if name is not None and not all(isinstance(size, int) for size in x.shape):
            entries.append(f"stridewise.shape = {write_shape(x.shape)}")
        if x.dtype.kind is Kind.UINT:
            entries.append("stridewise.unsigned")
    if writes is not None:
        entries.append(f"stridewise.writes = {writes}")
    stated = Type.of(x.dtype, x.shape) if isinstance(x, Value) else Type("index")
    return f"{stated} {{{', '.join(entries)}}}" if entries else str(stated)


def write_attributes(program: Program, late_sizes: Sequence[Var]) -> str:
    entries = []
    conditions = [c for c in program.signature.conditions if not isinstance(c[1], Implied)]
    if conditions:
        pairs = (f"[{formula(index)}, {quoted(meaning)}]" for index, meaning in conditions)
        entries.append(f"stridewise.conditions = [{', '.join(pairs)}]")
    if symbols := [*(definition.symbol for definition in definitions(program)), *late_sizes]:
        ranges = (f"{_name(symbol)} = {list(symbol.bounds)}" for symbol in symbols)
        entries.append(f"stridewise.sizes = {{{', '.join(ranges)}}}")
    return f" attributes {{{', '.join(entries)}}}" if entries else ""
