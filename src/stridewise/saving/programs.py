"""Programs as JSON. Values are numbered: the inputs first, then each operation's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from stridewise import dtypes
from stridewise.coords import dims
from stridewise.errors import BadIndexError, DivisionError, InputError
from stridewise.ir.program import (
    Assert,
    Cond,
    Constant,
    Loop,
    Operation,
    Origin,
    Program,
    Scan,
    Scatter,
    Sort,
    Structured,
    Value,
    View,
)
from stridewise.ir.scalar import Const
from stridewise.saving.expressions import SCALAR_OPS, Reader, Writer
from stridewise.saving.places import without_folders
from stridewise.signature import Signature

ERRORS = {"input": InputError, "index": BadIndexError, "division": DivisionError}
ERROR_WORDS = {error: word for word, error in ERRORS.items()}


def write_program(w: Writer, program: Program, weights: Mapping[str, int]) -> dict[str, Any]:
    """`weights` gives each weight's number in the file, by its name."""
    numbers = {x: i for i, x in enumerate(program.inputs)}
    count, operations = len(program.inputs), []
    for op in program.operations:
        operations.append(
            {
                **_details(w, op, weights),
                "operands": [numbers[x] for x in op.operands],
                "results": [[x.dtype.name, w.indices(x.shape)] for x in op.results],
                "origin": [op.origin.op, without_folders(op.origin.line), op.origin.module],
            }
        )
        numbers.update((x, i) for i, x in enumerate(op.results, count))
        count += len(op.results)
    return {
        "inputs": [[x.dtype.name, w.indices(x.shape), x.name] for x in program.inputs],
        "operations": operations,
        "results": [numbers[x] for x in program.results],
    }


def _details(w: Writer, op: Operation, weights: Mapping[str, int]) -> dict[str, Any]:
    match op:
        case Constant():
            return {"op": "weight", "weight": weights[op.name]}
        case View():
            return {"op": "view", "chain": w.chain(op.chain), "fill": op.fill.bits}
        case Structured():  # A name adds nothing to the meaning, and would tie us to linalg's.
            return {
                "op": "generic",
                "extents": w.indices(loop.extent for loop in op.loops),
                "reduced": [i for i, loop in enumerate(op.loops) if loop in op.reduced],
                "maps": [None if at is None else w.indices(at) for at in op.maps],
                "result_maps": [*map(w.indices, op.result_maps)],
                "body": [*map(w.scalar, op.body)],
                "accumulates": bool(op.accumulates),
            }
        case Scan():
            return {"op": "scan", "combiner": op.combiner.name.lower(), "dim": op.dim}
        case Sort():
            return {"op": "sort", "dim": op.dim, "descending": bool(op.descending)}
        case Scatter():
            return {"op": "scatter", "combiner": op.combiner and op.combiner.name.lower()}
        case Cond():
            return {"op": "cond", "branches": [write_program(w, x, weights) for x in op.branches]}
        case Loop():
            return {
                "op": "loop",
                "body": write_program(w, op.body, weights),
                "carried": op.carried,
                "scanned": op.scanned,
                "reverse": bool(op.reverse),
            }
        case Assert():
            return {
                "op": "assert",
                "range": w.indices((op.low, op.high)),
                "message": without_folders(op.message),
                "error": ERROR_WORDS[op.error],
            }
    raise AssertionError(f"the format has no operation like {type(op).__name__}")


def read_program(r: Reader, entry: Any, names: Sequence[str]) -> Program:
    """A program that is bound to no data. `names` are those of the weights, in their order."""

    def value(dtype: str, shape: Any, name: str = "") -> Value:
        return Value(dtypes.BY_NAME[dtype], r.indices(shape), name)

    inputs = tuple(value(*x) for x in entry["inputs"])
    values, operations = [*inputs], []
    for op in entry["operations"]:
        operands = tuple(values[i] for i in op["operands"])
        results = tuple(value(*x) for x in op["results"])
        kind, *details = _read_details(r, op, results, names)
        operations.append(kind(operands, results, *details, origin=Origin(*op["origin"])))
        values += results
    results = tuple(values[i] for i in entry["results"])
    signature = Signature.plain([x.name for x in inputs], len(results))
    return Program(inputs, tuple(operations), results, signature)


def _read_details(
    r: Reader, op: Any, results: tuple[Value, ...], names: Sequence[str]
) -> tuple[Any, ...]:
    """The class of an operation, and what it takes after its operands and results."""
    match op["op"]:
        case "weight":
            return Constant, names[op["weight"]]
        case "view":
            return View, r.chain(op["chain"]), Const(results[0].dtype, op["fill"])
        case "generic":
            loops = dims(r.indices(op["extents"]))
            return (
                Structured,
                loops,
                frozenset(loops[i] for i in op["reduced"]),
                tuple(None if at is None else r.indices(at) for at in op["maps"]),
                tuple(map(r.indices, op["result_maps"])),
                tuple(r.scalars[i] for i in op["body"]),
                op["accumulates"],
            )
        case "scan":
            return Scan, SCALAR_OPS[op["combiner"]], op["dim"]
        case "sort":
            return Sort, op["dim"], op["descending"]
        case "scatter":
            return Scatter, op["combiner"] and SCALAR_OPS[op["combiner"]]
        case "cond":
            return Cond, tuple(read_program(r, branch, names) for branch in op["branches"])
        case "loop":
            body = read_program(r, op["body"], names)
            return Loop, body, op["carried"], op["scanned"], op["reverse"]
        case "assert":
            return Assert, *r.indices(op["range"]), op["message"], ERRORS[op["error"]]
    raise KeyError(op["op"])
