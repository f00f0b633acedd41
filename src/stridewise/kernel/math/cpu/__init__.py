"""The math library of CPUs, which is written once for f32 and f64.

It needs a fused multiply-add. The tests hold each function to the bound in
`docs/reference/numerics.md`.
"""

from __future__ import annotations

from collections.abc import Callable

from stridewise.dtypes import f32, f64
from stridewise.ir.scalar import Apply, Node, Op
from stridewise.kernel.math import elementary
from stridewise.kernel.math.cpu import circular, division, exponentials, logarithms

_FUNCTIONS: dict[Op, Callable[..., Node]] = {
    Op.EXP: exponentials.exp,
    Op.EXP2: exponentials.exp2,
    Op.EXPM1: exponentials.expm1,
    Op.SINH: exponentials.sinh,
    Op.COSH: exponentials.cosh,
    Op.TANH: exponentials.tanh,
    Op.ERF: exponentials.erf,
    Op.ERFC: exponentials.erfc,
    Op.LOG: logarithms.log,
    Op.LOG2: logarithms.log2,
    Op.LOG10: logarithms.log10,
    Op.LOG1P: logarithms.log1p,
    Op.POW: logarithms.power,
    Op.SIN: circular.sin,
    Op.COS: circular.cos,
    Op.TAN: circular.tan,
    Op.ASIN: circular.asin,
    Op.ACOS: circular.acos,
    Op.ATAN: circular.atan,
    Op.ATAN2: circular.atan2,
    Op.REM: division.fmod,
}
_ACTIVATIONS = frozenset([Op.EXP, Op.TANH, Op.ERF])
"""In f32 these have shorter forms, which every target shares."""
_BY_LOG1P = frozenset([Op.ASINH, Op.ACOSH, Op.ATANH])
ELEMENTARY = frozenset([*_FUNCTIONS, *_BY_LOG1P]) - {Op.REM}
"""The ops that become long chains of arithmetic."""


def expand(node: Apply) -> Node | None:
    """Like `elementary.expand`, but only extreme arguments are left to the C library."""
    op, dtype = node.op, node.dtype
    if dtype.is_integer and op in (Op.DIV, Op.REM):
        return division.of_integers(node)
    if dtype in (f32, f64) and op in _BY_LOG1P:
        return node.expanded()
    if op in _FUNCTIONS and (dtype == f64 or (dtype == f32 and op not in _ACTIVATIONS)):
        return _FUNCTIONS[op](*node.operands)
    return elementary.expand(node)
