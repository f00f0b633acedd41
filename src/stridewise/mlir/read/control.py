"""Control flow. Calls are inlined, and a branch on tensors is a `Cond`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from stridewise.coords import Var
from stridewise.dtypes import Array, Kind, boolean
from stridewise.errors import UnsupportedError, VerificationError
from stridewise.ir.program import Call, Cond, Program, Value
from stridewise.ir.scalar import index_value, select
from stridewise.mlir import interface, loops
from stridewise.mlir.read.importer import Importer, Reader
from stridewise.mlir.read.scalars import constant
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.syntax.formats import TERMINATORS
from stridewise.mlir.syntax.parser import ParsedOp, Region
from stridewise.signature import Signature


def _symbol(im: Importer, site: Site, attribute: str, kind: str) -> ParsedOp:
    name = site.attribute(attribute, str)
    if name not in im.symbols or im.symbols[name].name != kind:
        raise VerificationError(f"there is no {kind} named @{name[:80]}")
    return im.symbols[name]


def _load_global(im: Importer, site: Site) -> list[Datum]:
    return [constant(im, _symbol(im, site, "global", "ml_program.global").attributes.get("value"))]


def _call(im: Importer, site: Site) -> Sequence[Datum]:
    callee = Site(_symbol(im, site, "callee", "func.func"), site.operands)
    if "stridewise.size" in callee.op.attributes:
        if not any(isinstance(op, Call) for op in im.b.operations):
            raise VerificationError("a size that depends on data must follow a fallback")
        formula = callee.attribute("stridewise.size", str)
        return [index_value(interface.read_index(im.sizes, formula))]
    if not callee.region.ops:
        return _fallback(im, site, callee)
    if "stridewise.op" in callee.op.attributes and (op := loops.recognise(im, callee)):
        return [im.with_sign(result, Kind.INT) for result in im.b.add(op)]
    return im.run(callee.region, site.operands, isolated=True)


def _missing(name: str, arrays: Sequence[Array], sizes: dict[Var, int]) -> Sequence[Array]:
    raise UnsupportedError(
        f"The program calls {name}, which its MLIR only declares. "
        "To run a fallback, compile the PyTorch model itself."
    )


def _fallback(im: Importer, site: Site, callee: Site) -> Sequence[Datum]:
    name = callee.attribute(
        "stridewise.op" if "stridewise.op" in callee.op.attributes else "sym_name", str
    )
    shapes = site.op.attributes.get("stridewise.shapes")
    results = []
    for i, stated in enumerate(site.op.result_types):
        shape = shapes[i] if isinstance(shapes, list) and i < len(shapes) else None
        if stated.shape is None or (shape is None and None in stated.shape):
            raise VerificationError("a function with no body must give tensors of known sizes")
        results.append(Value(stated.dtype, interface.read_shape(im.sizes, stated, shape)))
    operands = tuple(map(im.as_tensor, site.operands))
    return im.b.add(Call(operands, tuple(results), name, functools.partial(_missing, name)))


def _if(im: Importer, site: Site) -> Sequence[Datum]:
    condition, types = site.scalar(0), site.op.result_types
    regions = [*site.op.regions, Region([], [], [])][:2]
    if condition.dtype != boolean or len(regions) != 2:
        raise VerificationError("it needs an i1 and a region")
    if not im.body and (not types or any(stated.shape is not None for stated in types)):
        return _cond(im, site, im.as_tensor(condition), regions)
    sides = []
    for region, taken in zip(regions, (condition, ~condition)):
        with im.changed(guard=im.guard & taken, is_conditional=True):
            sides.append(im.scalars(region, [], [stated.dtype for stated in types]))
    return [select(condition, a, b) for a, b in zip(*sides)]


def _tosa_if(im: Importer, site: Site) -> Sequence[Datum]:
    condition = site.tensor(0)
    if condition.dtype != boolean or condition.size != 1 or len(site.op.regions) != 2:
        raise VerificationError("it needs a tensor of one i1, and two regions")
    return _cond(im, site, im.b.reshape(condition, ()), site.op.regions, site.operands[1:])


def _cond(
    im: Importer,
    site: Site,
    condition: Value,
    regions: Sequence[Region],
    arguments: Sequence[Datum] = (),
) -> Sequence[Datum]:
    types, bodies = site.op.result_types, []
    for region in regions:
        with im.changed(b=im.b.fresh(), is_conditional=True):
            results = tuple(map(im.as_tensor, im.run(region, arguments)))
            if len(results) != len(types):
                raise VerificationError(f"each branch must yield {len(types)} values")
            body = Program((), (), results, Signature.plain([], len(results)))
            bodies.append(body.with_operations(im.b.operations, im.b.weights))
    for a, b in zip(*(body.results for body in bodies)):
        im.equate(a.shape, b.shape, "its branches give tensors of different sizes")
    operations = [op for body in bodies for op in body.operations]
    inner = {x for op in operations for x in op.results}
    used = [*(x for op in operations for x in op.operands), *(x for b in bodies for x in b.results)]
    captured = tuple(dict.fromkeys(x for x in used if x not in inner))
    signature = Signature.plain([f"arg{i}" for i in range(len(captured))], len(types))
    if_true, if_false = (replace(b, inputs=captured, signature=signature) for b in bodies)
    results = tuple(Value(x.dtype, x.shape) for x in if_true.results)
    im.b.add(Cond((condition, *captured), results, (if_true, if_false)))
    return [im.read(x, []) if t.shape is None else x for x, t in zip(results, types)]


def _misplaced(im: Importer, site: Site) -> Sequence[Datum]:
    raise VerificationError("it belongs at the top of a module")


READERS: dict[str, Reader] = {
    **dict.fromkeys(TERMINATORS, lambda im, site: site.operands),
    **dict.fromkeys(["builtin.module", "func.func", "ml_program.global"], _misplaced),
    **dict.fromkeys(["ml_program.global_load", "ml_program.global_load_const"], _load_global),
    "func.call": _call,
    "scf.if": _if,
    "tosa.cond_if": _tosa_if,
}
