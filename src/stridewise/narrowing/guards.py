"""What may be assumed of integer tensors, because a call in which it is false fails."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from stridewise.coords import Chain, bounds, product
from stridewise.coords.transforms import LOSSLESS, Transform
from stridewise.dtypes import i64, u32
from stridewise.errors import InputError
from stridewise.ir.program import Assert, Constant, Operation, Origin, Program, Value, View
from stridewise.ir.ranges import Range
from stridewise.narrowing.analysis import Analysis
from stridewise.narrowing.expressions import WORD
from stridewise.narrowing.policies import Promises
from stridewise.narrowing.rewriter import is_cheap, is_opaque
from stridewise.support.debug_hooks import compiler_pass

_REARRANGING = LOSSLESS | {Transform.CONST_DIM}


@compiler_pass
def with_promises(program: Program, promises: Promises) -> tuple[Program, dict[Value, Range]]:
    """`program` with a check of each promise ahead of it, and the ranges that were promised."""
    integers = {x.name: x for x in program.inputs if x.dtype.is_integer}
    promised: dict[Value, Range] = {}
    checks = []
    for name, low, high in promises:
        if not (x := integers.get(name)):
            raise InputError(
                f"ranges names {name!r}, which is not an integer tensor that the model takes. "
                f"Those are: {', '.join(map(repr, integers)) or 'none'}."
            )
        checkable = Range.of(x.dtype) & Range.of(i64)
        if low > checkable.high or high < checkable.low:
            raise InputError(f"Argument '{name}' is {x.dtype}, and so never from {low} to {high}.")
        if x.dtype.extremes[1] > checkable.high < high:
            raise InputError(f"The range of '{name}' must end below 2**63, not at {high}.")
        low, high = promised[x] = checkable & Range(low, high)
        message = f"Argument '{name}' is outside the range that was declared for it"
        check = Assert((x,), (), low, high + 1, message, origin=Origin("ranges"))
        checks.append(replace(check, on_host=x.dtype == u32))  # A device may read it as an i32.
    return replace(program, operations=(*checks, *program.operations)), promised


def find_guards(program: Program, unchecked: Analysis) -> set[Operation]:
    """The assertions that the host checks first, so that the device need not emulate."""
    hosted, guards = set(program.inputs), set[Operation]()
    for op in program.operations:
        is_ready = hosted.issuperset(op.operands)
        if is_opaque(op) or isinstance(op, Constant) or (is_ready and is_cheap(op)):
            hosted.update(op.results)
        elif is_ready and isinstance(op, Assert):
            (x,) = op.operands
            if x.dtype.bits == 64 and (x in program.inputs or not unchecked[x].within(WORD)):
                guards.add(op)
    return guards


def assumptions(
    program: Program, guards: set[Operation], given: Mapping[Value, Range]
) -> dict[Value, Range]:
    """What is `given`, and what the assertions say of their operands.

    The host checks `guards` in 64 bits, whatever the device assumes. So a guard on a view that
    only rearranges a tensor holds for that tensor too.
    """
    views = {op.results[0]: op for op in program.operations if isinstance(op, View)}
    assumed = dict(given)
    for op in program.operations:
        if isinstance(op, Assert):
            (x,) = op.operands
            held = Range(bounds(op.low)[0], bounds(op.high)[1] - 1)
            if held.low > held.high or (held.low < 0 and x.dtype.extremes[1] >= 1 << 63):
                continue  # An assertion reads a u64 as an i64.
            _assume(assumed, x, held)
            while op in guards and x in views and _keeps_all(views[x].chain):
                (x,) = views[x].operands
                _assume(assumed, x, held)
    return assumed


def _assume(assumed: dict[Value, Range], x: Value, held: Range) -> None:
    assumed[x] = assumed.get(x, held) & held


def _keeps_all(chain: Chain) -> bool:
    return all(
        step.transform in _REARRANGING and product(step.upper) == product(step.lower)
        for step in chain.maps
    )
