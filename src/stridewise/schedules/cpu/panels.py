"""The weights of a contraction, packed ahead of time into panels that are NR columns wide.

A weight may be an expression of several constants, such as FP8 codes times the scale of their
block. Each constant is packed in its own type, and the expression is evaluated as they are loaded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, flatten, product
from stridewise.coords.loops import estimate, extents, trip_count
from stridewise.dtypes import f32
from stridewise.ir.nests import Load, load
from stridewise.ir.quantized import QuantizedOperand
from stridewise.ir.scalar import IndexValue, Node, const, substitute, walk
from stridewise.ir.stages import Lookup, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.math.float8 import via_f16
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.instructions import as_words, group_axis, read_in_words
from stridewise.schedules.cpu.nibbles import from_words, with_table
from stridewise.schedules.operands import weights_chain


@dataclass(frozen=True)
class PanelLayout:
    """The order of a packed right operand: `[outer][panel][K block][K][column][group]`."""

    outer: tuple[Var, ...]
    n_axis: Var
    """The axis that is cut into panels of `nr` columns."""
    nr: int
    k_axes: tuple[Var, ...]
    blocked_axis: Var
    """The K axis that is cut into blocks of `kc` steps."""
    kc: int
    group: int
    """How many neighbours along K make one word: the instruction's `k`."""
    word_axes: tuple[Var, ...] = ()
    """The last K axes, if they run within a word of 4-bit codes that is widened to floats."""

    @property
    def panels(self) -> Index:
        return ceil_div(self.n_axis.extent, self.nr)

    @property
    def k_blocks(self) -> Index:
        return ceil_div(self.blocked_axis.extent, self.kc)

    @property
    def k_block_size(self) -> Index:
        """The words in one K block of one panel."""
        others = (v.extent for v in self.k_axes if v is not self.blocked_axis)
        return product(others) * self.kc * self.nr

    def axes_of(self, read: Load) -> list[Var]:
        axes = (*self.outer, *self.k_axes, self.n_axis, group_axis(self.group))
        return [v for v in axes if v in read.variables]


@dataclass(frozen=True)
class Panels:
    """A packed operand as `codes * scale`, in terms of the variables below.

    `scale` stays the same along the innermost K axis, so it can be applied to the sum.
    """

    codes: Node
    scale: Node
    stream: Load
    """The read that makes up most of the bytes. It runs straight through its buffer."""
    panel: Var
    k_block: Var
    step: Var
    """The position within the K block, which stands in for the blocked axis."""
    column: Var
    """The position within the panel."""
    via_f16: bool
    """Whether `codes` widens the stream's FP8 through 16-bit lanes."""
    beside: Mapping[Node, Node]
    """The packed form of other reads that go with the operand, such as its groups' scales."""
    steps_per_read: int
    """How many steps of K an element of the stream serves."""

    def rows_in(self, size: int) -> int:
        """How many whole rows of a panel the stream has in `size` bytes."""
        return size // (estimate(self.column.extent) * self.stream.dtype.itemsize)

    def start(self, at: Mapping[Var, Index]) -> Index:
        """The stream's offset where the variables that `at` leaves open are zero."""
        zeros = dict.fromkeys(self.stream.variables, 0)
        return coords.substitute(self.stream.offset, {**zeros, **at})


def can_prepack(operand: Node, layout: PanelLayout) -> bool:
    """Whether `operand` is made of constants that it reads by fixed strides."""
    positions = [x for x in walk(operand) if x.indices and not isinstance(x, Load)]
    in_k_block = set(layout.k_axes) - {layout.blocked_axis}
    if not all(isinstance(x, IndexValue) and x.variables <= in_k_block for x in positions):
        return False
    if find(Lookup, operand) or not _stream(operand, layout):
        return False
    return all(weights_chain(x, layout.axes_of(x)) for x in find(Load, operand) if x.variables)


def _stream(operand: Node, layout: PanelLayout) -> Load | None:
    """The read of the codes that has an element, or a part of one, for each of the operand's."""
    codes = QuantizedOperand.of(operand, block=layout.k_axes[-1:]).codes
    in_element = (v for x in find(IndexValue, codes) for v in x.variables)
    axes = {*layout.outer, *layout.k_axes, layout.n_axis}.difference(in_element)
    return next((read for read in find(Load, codes) if read.variables >= axes), None)


def prepack(
    b: KernelBuilder, operand: Node, layout: PanelLayout, chip: Chip, beside: Sequence[Load] = ()
) -> Panels:
    """Pack each of the operand's reads by `layout`, padded to whole panels and K blocks."""
    if layout.word_axes:
        operand = from_words(b, operand, layout.word_axes, chip)
    else:
        operand = with_table(operand, chip)
    in_words = layout.group == 1 or read_in_words(operand, layout.group)
    if in_words:  # Words are quicker to pack than their elements.
        operand = as_words(b, operand, layout.group)
    sizes = layout.panels, layout.k_blocks, layout.kc, layout.nr
    panel, k_block, step, column = map(b.placeholder, sizes)
    splits = {layout.n_axis: (panel, column), layout.blocked_axis: (k_block, step)}
    k_axes = [step if v is layout.blocked_axis else v for v in layout.k_axes]
    order = [*layout.outer, panel, k_block, *k_axes, column, group_axis(layout.group)]

    def packed_read(read: Load) -> Node:
        axes = layout.axes_of(read)
        chain = weights_chain(read, axes)
        assert chain
        for v, parts in splits.items():
            if v in read.variables:
                dim, shape = axes.index(v), extents(parts)
                chain = chain.pad(dim, 0, product(shape) - v.extent).unmerge(dim, shape)
                axes[dim : dim + 1] = parts
        kept = [v for v in order if v in axes]
        buffer = b.packed(read.buffer, chain.pass_through([axes.index(v) for v in kept]))
        return load(buffer, flatten(kept, extents(kept)))

    packed: dict[Node, Node] = {x: packed_read(x) for x in find(Load, operand) if x.variables}
    quantized = QuantizedOperand.of(operand, block=layout.k_axes[-1:])
    codes, scale, stream = quantized.unscaled, quantized.scale, _stream(operand, layout)
    assert stream
    is_via_f16 = chip.widens_f16 and stream.buffer.fits_f16 and codes is stream.to(f32)
    if is_via_f16:
        codes, correction = via_f16(stream)
        scale *= correction
    codes, scale, moved = (substitute(x, packed) for x in (codes, scale, stream))
    if not in_words:
        codes = as_words(b, substitute(operand, packed), layout.group)
        scale, moved = const(1, codes.dtype), as_words(b, moved, layout.group)
    assert isinstance(moved, Load)
    others: dict[Node, Node] = {
        x: packed_read(x) for x in beside if weights_chain(x, layout.axes_of(x))
    }
    steps = trip_count(v for v in k_axes if v not in moved.variables)
    return Panels(codes, scale, moved, panel, k_block, step, column, is_via_f16, others, steps)
