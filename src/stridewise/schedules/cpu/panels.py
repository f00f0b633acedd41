"""The weights of a product, cut ahead of time into panels one tile wide.

A weight may be an expression of several constants, such as FP8 codes times the scale of their
block. Each constant is packed in its own type, and the expression is evaluated as they are loaded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, flatten, product
from stridewise.coords.loops import extents
from stridewise.dtypes import f32
from stridewise.ir.nests import Load, load
from stridewise.ir.scalar import Apply, Node, Op, const, substitute, walk
from stridewise.ir.stages import Lookup, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.math.float8 import via_f16
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import plain_load, weights_chain


@dataclass(frozen=True)
class Cuts:
    """Where the right factor is cut: its columns into panels, one axis of its depth into slabs."""

    outer: Sequence[Var]
    depth: Sequence[Var]
    column: Var
    width: int
    cut: Var
    slab: int


@dataclass(frozen=True)
class Panels:
    """The factor is `codes * scale`, in terms of the variables below.

    `scale` stays the same along the innermost axis of the depth, so it can wait for the sum.
    """

    codes: Node
    scale: Node
    stream: Load
    """The read that makes up most of the bytes. It runs straight through its buffer."""
    panel: Var
    slab: Var
    step: Var
    """The position within the slab, which stands in for the cut axis."""
    column: Var
    """The position within the panel."""
    via_f16: bool
    """Whether `codes` widens the stream's FP8 through 16-bit lanes."""

    @property
    def is_plain(self) -> bool:
        """Whether widening is so cheap that each tile may do it again."""
        is_wide = self.stream.dtype.itemsize > 1
        return is_wide and plain_load(self.codes * self.scale) is self.stream

    def slab_start(self, at: Mapping[Var, Index], depth: Sequence[Var]) -> Index:
        corner = dict.fromkeys((*depth, self.step, self.column), 0)
        return coords.substitute(self.stream.offset, {**corner, **at})


def split_scale(factor: Node, inner: Var) -> tuple[Node, Node]:
    """`factor` as codes times a scale that does not vary along `inner`."""
    match factor:
        case Apply(dtype, Op.MUL, pair) if dtype.is_float:
            for codes, scale in (pair, pair[::-1]):
                if inner not in scale.variables:
                    return codes, scale
    return factor, const(1, factor.dtype)


def prepack(b: KernelBuilder, factor: Node, cuts: Cuts, chip: Chip) -> Panels | None:
    """Pack each read as `[outer][panel][slab][depth][column]`, in whole panels and slabs."""
    codes, scale = split_scale(factor, cuts.depth[-1])
    reads = [read for read in find(Load, factor) if read.variables]
    whole = {*cuts.outer, *cuts.depth, cuts.column}
    is_positional = any(node.indices for node in walk(factor) if not isinstance(node, Load))
    stream = next((read for read in find(Load, codes) if read.variables == whole), None)
    if not stream or is_positional or find(Lookup, factor):
        return None
    panels, slabs = ceil_div(cuts.column.extent, cuts.width), ceil_div(cuts.cut.extent, cuts.slab)
    panel, slab, step, column = map(b.placeholder, (panels, slabs, cuts.slab, cuts.width))
    pieces = {cuts.column: (panel, column), cuts.cut: (slab, step)}
    depth = [step if v is cuts.cut else v for v in cuts.depth]
    order = [*cuts.outer, panel, slab, *depth, column]

    chains = {}
    for read in reads:
        axes = [v for v in (*cuts.outer, *cuts.depth, cuts.column) if v in read.variables]
        if not (chain := weights_chain(read, axes)):
            return None
        for v in (v for v in pieces if v in read.variables):
            dim, sizes = axes.index(v), extents(pieces[v])
            chain = chain.pad(dim, 0, product(sizes) - v.extent).unmerge(dim, sizes)
            axes[dim : dim + 1] = pieces[v]
        kept = [v for v in order if v in axes]
        chains[read] = chain.pass_through([axes.index(v) for v in kept]), kept
    packed: dict[Node, Node] = {
        read: load(b.packed(read.buffer, chain), flatten(axes, extents(axes)))
        for read, (chain, axes) in chains.items()
    }
    if is_quick := chip.half_floats and stream.buffer.fits_f16 and codes is stream.to(f32):
        codes, factor_left = via_f16(stream)
        scale *= factor_left
    moved = packed[stream]
    assert isinstance(moved, Load)
    return Panels(
        substitute(codes, packed),
        substitute(scale, packed),
        moved,
        panel,
        slab,
        step,
        column,
        is_quick,
    )
