"""Scans along the loop that is contiguous, where the lanes of a vector depend on each other."""

from __future__ import annotations

from collections.abc import Callable

from stridewise import coords
from stridewise.coords import product, unflatten
from stridewise.coords.loops import estimate, extents
from stridewise.dtypes import DType, Kind, f64, i32, i64
from stridewise.ir.nests import Load, Nest
from stridewise.ir.ranges import Range, Ranges
from stridewise.ir.scalar import Node, Op, apply, identity, select, substitute
from stridewise.ir.stages import InclusiveScan, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, first_of
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import is_contiguous


def is_row_scan(nest: Nest, scan: InclusiveScan, chip: Chip) -> bool:
    """Whether vectors should run along the scan, which regroups its terms.

    A float sum may, where its total is wider than its terms and so hides the order. A product may
    not, as that could turn a zero or an infinity into a NaN.
    """
    is_exact = not scan.dtype.is_float or scan.combiner in (Op.MAX, Op.MIN)
    may_regroup = is_exact or (scan.combiner is Op.ADD and scan.dtype != f64)
    is_long = estimate(scan.along.extent) >= 2 * chip.lanes(scan.dtype)
    is_dense = all(is_contiguous(x, scan.along, 4) for x in find(Load, scan.term))
    return may_regroup and is_long and is_dense and coords.stride(nest.offset, scan.along) == 1


def schedule_row_scan(nest: Nest, scan: InclusiveScan, chip: Chip) -> Kernel:
    """Each vector is scanned in a register, so one step for all its lanes waits for the last."""
    b, output, combiner = KernelBuilder(nest.buffers, chip.expand), nest.buffers[0], scan.combiner
    rows = [v for v in nest.in_stored_order(nest.axes) if v is not scan.along]
    (running, result), length = _running_form(scan), scan.along.extent
    dtype, lanes = running.dtype, chip.lanes(running.dtype)

    def scanned(terms: Node) -> Node:
        """Each step joins the last lane of a run to all the lanes of the run after it."""
        neutral = b.get(b.cell(identity(combiner, dtype), lanes))
        for run in (1 << level for level in range(lanes.bit_length() - 1)):
            picks = [i // run * run - 1 if i & run else lanes + i for i in range(lanes)]
            terms = b.hold(apply(combiner, b.shuffle(terms, neutral, picks), terms))
        return terms

    with b.parallel(product(extents(rows)), length) as task:
        row = dict(zip(rows, unflatten(task, extents(rows))))
        term, offset = substitute(running, row), coords.substitute(nest.offset, row)
        carry = b.cell(identity(combiner, dtype), lanes)
        with b.loop(length // lanes) as i:
            at = b.lanes(i * lanes, lanes)
            own = scanned(b.get(b.cell(substitute(term, {scan.along: at}), lanes)))
            before, start = b.get(carry), coords.substitute(offset, {scan.along: first_of(at)})
            b.store_whole(output, start, result(apply(combiner, before, own)), lanes)
            b.set(carry, apply(combiner, before, b.shuffle(own, own, [lanes - 1] * lanes)))
        total = b.cell(b.shuffle(b.get(carry), b.get(carry), [0]))
        with b.loop(length % lanes) as i:
            here = {scan.along: length // lanes * lanes + i}
            b.set(total, apply(combiner, b.get(total), substitute(term, here)))
            b.store(output, coords.substitute(offset, here), result(b.get(total)))
    return b.finish("scan", f"{product(extents(rows))} rows of {length}, vectors of {lanes}")


def _running_form(scan: InclusiveScan) -> tuple[Node, Callable[[Node], Node]]:
    """The term in the type that it is combined in, and the way back to the result's."""
    if scan.dtype.is_float and scan.combiner is not Op.ADD:
        # The maximum of two floats takes several instructions, and that of two integers one.
        x = scan.term.to(scan.dtype.arithmetic)
        integer = DType(Kind.INT, x.dtype.bits)
        nan = integer.extremes[scan.combiner is Op.MAX]
        term = select(x.ne(x), nan, _flipped(x.bitcast(integer)))
        return term, lambda total: _flipped(total).bitcast(x.dtype).to(scan.dtype)
    # Eager keeps a running sum of floats in f64. Counts and positions often fit 32 bits.
    fits = scan.dtype == i64 and Ranges({})(scan).within(Range.of(i32))
    dtype = f64 if scan.dtype.is_float else i32 if fits else scan.dtype
    return scan.term.to(dtype), lambda total: total.to(scan.dtype)


def _flipped(bits: Node) -> Node:
    """A float's bits as an integer in the same order, or the reverse."""
    return bits ^ bits >> bits.dtype.bits - 1 & bits.dtype.extremes[1]
