"""From the text of a module to a program."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stridewise import coords
from stridewise.coords import MAX_SIZE, Shape, Symbol, Var
from stridewise.dtypes import Kind
from stridewise.errors import VerificationError
from stridewise.ir.program import Call, Value
from stridewise.ir.scalar import Node, as_index, index_value
from stridewise.ir.signless import with_sign
from stridewise.mlir import interface
from stridewise.mlir.interface import Port
from stridewise.mlir.program import Program
from stridewise.mlir.read import (
    control,
    iteration,
    linalg,
    scalars,
    tensor,
    tm_tensor,
    tosa,
    tosa_maps,
    tosa_windows,
)
from stridewise.mlir.read.importer import Importer
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.syntax.parser import ParsedOp, Parser
from stridewise.mlir.syntax.scanner import decode
from stridewise.mlir.syntax.types import FunctionType
from stridewise.signature import Branch, Leaf, Signature, Size, Tree

_DIALECTS = control, iteration, linalg, scalars, tensor, tm_tensor, tosa, tosa_maps, tosa_windows
_READERS = {name: reader for module in _DIALECTS for name, reader in module.READERS.items()}

_HIDDEN = "private", "nested"
_ROUNDS = 6
"""The most times that a function is read to infer its sizes. Calls check what is still open."""


def parse(text: str | bytes) -> Program:
    """The program that some MLIR holds: linalg on tensors or TOSA, as MLIR's tools print them.

    The entry point is `@main`, or else the only public function. Raises a `ParseError`.
    """
    parser = Parser(decode(text), _READERS)
    symbols: dict[str, ParsedOp] = {}
    for op in _members(parser.file()):
        name = op.attributes.get("sym_name")
        if op.name not in ("func.func", "ml_program.global") or not isinstance(name, str):
            raise parser.error(f"{op.name} must be inside a function", op.position)
        if symbols.setdefault(name, op) is not op:
            raise parser.error(f"@{name} is defined twice", op.position)
    entry = _entry(parser, symbols)
    try:
        return _import(parser, symbols, Site(entry, ()))
    except VerificationError as error:
        raise parser.error(f"func.func: {error}", entry.position) from None


def _members(ops: Sequence[ParsedOp]) -> Iterator[ParsedOp]:
    for op in ops:
        if op.name == "builtin.module":
            yield from _members([member for region in op.regions for member in region.ops])
        else:
            yield op


def _entry(parser: Parser, symbols: dict[str, ParsedOp]) -> ParsedOp:
    defined = {name: op for name, op in symbols.items() if any(r.ops for r in op.regions)}
    public = [op for op in defined.values() if op.attributes.get("sym_visibility") not in _HIDDEN]
    candidates = [defined["main"]] if "main" in defined else public or list(defined.values())
    if not candidates:
        raise parser.error("there is no function with a body")
    if len(candidates) > 1:
        message = "there are several functions: name one @main, or make the others private"
        raise parser.error(message, candidates[1].position)
    return candidates[0]


def _import(parser: Parser, symbols: dict[str, ParsedOp], function: Site) -> Program:
    types = function.attribute("function_type", FunctionType)
    sizes = interface.read_sizes(function.op.attributes)
    arguments = interface.read_ports(types.inputs, function.op.attributes.get("arg_attrs"))
    results = interface.read_ports(types.results, function.op.attributes.get("res_attrs"))
    if len(arguments) != len(function.region.arguments):
        raise VerificationError("its arguments are not those of its type")
    if function.region.ops[-1].name != "func.return":
        raise VerificationError("it must end with a return")
    names = [port.name or name[1:] for port, name in zip(arguments, function.region.arguments)]
    if len(set(names)) != len(names):
        raise VerificationError("two arguments have the same name")
    shapes = list(_shapes(arguments, sizes))
    for _ in range(_ROUNDS):
        im = Importer(parser, _READERS, symbols)
        im.sizes = sizes
        program = _program(im, function, list(zip(names, arguments, shapes)), results)
        free = {v for shape in shapes for size in shape for v in coords.variables(size)}
        if not (values := im.demands.refinements(free.difference(sizes.values()))):
            break
        shapes = [tuple(coords.substitute(size, values) for size in shape) for shape in shapes]
    known = {definition.symbol for definition in interface.definitions(program)}
    conditions = [c for c in program.signature.conditions if coords.variables(c[0]) <= known]
    has_fallback = any(isinstance(op, Call) for op in program.operations)
    if len(conditions) < len(program.signature.conditions) and not has_fallback:
        raise VerificationError("it uses a size that no argument's shape determines")
    return replace(program, signature=replace(program.signature, conditions=tuple(conditions)))


def _shapes(arguments: Sequence[Port], declared: dict[str, Var]) -> Iterator[Shape]:
    """Each argument's shape, with a new symbol for each undeclared `?`. An `index` is one size."""
    names = (f"s{i}" for i in range(1 << 62) if f"s{i}" not in declared)
    for port in arguments:
        stated = port.type._replace(shape=(None,)) if port.is_size else port.type
        if port.shape is not None:
            yield interface.read_shape(declared, stated, port.shape)
        else:
            yield tuple(
                Symbol(next(names), 0, MAX_SIZE) if n is None else n for n in stated.shape or ()
            )


def _program(
    im: Importer,
    function: Site,
    arguments: Sequence[tuple[str, Port, Shape]],
    ports: Sequence[Port],
) -> Program:
    inputs: list[Value] = []
    parameters: list[tuple[str, Tree]] = []
    data: list[Datum] = []
    for name, port, shape in arguments:
        parameters.append((name, Size(shape[0]) if port.is_size else Leaf(len(inputs))))
        if port.is_size:
            data.append(index_value(shape[0]))
        else:
            inputs.append(Value(with_sign(port.type.dtype, port.sign), shape, name))
            x = im.with_sign(inputs[-1], Kind.INT)
            data.append(im.read(x, []) if port.type.shape is None else x)
    returned = im.run(function.region, data, isolated=True)
    if len(returned) != len(ports):
        raise VerificationError(f"it must return {len(ports)} values")
    results: list[Value] = []
    trees: list[Tree] = []
    writes = []
    for datum, port in zip(returned, ports):
        im.conform(datum, port.type)
        if port.is_size and isinstance(datum, Node) and (size := as_index(datum)) is not None:
            trees.append(Size(size))
            continue
        results.append(im.with_sign(im.as_tensor(datum), port.sign))
        if port.writes is None:
            trees.append(Leaf(len(results) - 1))
            continue
        target = dict(enumerate(tree for _, tree in parameters)).get(port.writes)
        if not isinstance(target, Leaf) or inputs[target.position].dtype != results[-1].dtype:
            raise VerificationError("a result can only be written to an argument of its own type")
        im.equate(inputs[target.position].shape, results[-1].shape)
        writes.append((len(results) - 1, target.position))
    conditions = interface.read_conditions(im.sizes, function.op.attributes)
    signature = replace(
        Signature.plain([], 0),
        parameters=tuple(parameters),
        positional=len(parameters),
        returns=trees[0] if len(trees) == 1 else Branch(tuple, (*range(len(trees)),), (*trees,)),
        writes=tuple(writes),
        conditions=tuple({**conditions, **im.demands.conditions, **conditions}.items()),
    )
    program = Program(tuple(inputs), (), tuple(results), signature)
    return program.with_operations(im.b.operations, im.b.weights)
