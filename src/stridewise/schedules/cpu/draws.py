"""Random booleans from a Mersenne Twister, a block at a time. `ir/twister.py` defines them."""

from __future__ import annotations

from stridewise.coords import Index, ceil_div, minimum
from stridewise.dtypes import u32
from stridewise.ir.nests import Buffer, Nest, load
from stridewise.ir.scalar import Node, const, index_value, select, substitute
from stridewise.ir.stages import Drawn
from stridewise.ir.twister import BLOCK, FRACTION_BITS, WORDS, threshold
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, first_of
from stridewise.schedules.cpu.chip import Chip

_MIDDLE, _MATRIX = 397, 0x9908B0DF


def schedule_draws(nest: Nest, drawn: Drawn, chip: Chip) -> Kernel:
    b = KernelBuilder(nest.buffers, chip.expand)
    twister, draws = Twister(b, drawn, chip), nest.axes[0].extent if nest.axes else 1
    with b.parallel(ceil_div(draws, BLOCK), BLOCK, grain=drawn.period) as block:
        twister.move_to(block)
        count = b.bind(minimum(BLOCK, draws - block * BLOCK), 1, BLOCK)
        twister.store(nest.buffers[0], block * BLOCK, count)
    return b.finish("draw", f"{draws} in {drawn.stream.extent} streams")


class Twister:
    """One run's generator. It is quickest if the run asks for blocks in their order."""

    def __init__(self, b: KernelBuilder, drawn: Drawn, chip: Chip) -> None:
        self.b, self.drawn, self.lanes = b, drawn, chip.lanes(u32)
        self.words = b.scratch(u32, 2 * WORDS)
        """The state. New words also go after it, where those that wrap around look for them."""
        self.block = b.cell(index_value(-2))

    def move_to(self, block: Index) -> None:
        b, drawn = self.b, self.drawn
        stream = b.bind(block // drawn.period, 0, drawn.stream.high)
        start, current = index_value(stream * drawn.period), b.get(self.block)
        with b.when((current > index_value(block)) | (current < start)):
            for i in b.vectors(WORDS, self.lanes):
                word = substitute(drawn.state, {drawn.stream: stream, drawn.word: i})
                b.store(self.words, i, word.bitcast(u32))
            b.set(self.block, start)
        with b.loop(b.locate(index_value(block) - b.get(self.block), 0, drawn.period)):
            self._twist()
        b.set(self.block, index_value(block))

    def store(self, into: Buffer, offset: Index, count: Index = BLOCK) -> None:
        """Store the first `count` draws of the current block."""
        b, lanes = self.b, self.lanes
        limits = divmod(threshold(self.drawn.probability), 1 << 32)
        for i in b.vectors(count, lanes):
            pairs = b.load_whole(self.words, 2 * first_of(i), 2 * lanes)
            halves = (b.shuffle(pairs, pairs, range(j, 2 * lanes, 2)) for j in range(2))
            upper, lower = map(_tempered, halves)
            upper &= (1 << (FRACTION_BITS - 32)) - 1
            limit = select(lower < limits[1], const(limits[0] + 1, u32), limits[0])
            b.store(into, offset + i, upper < limit)

    def _twist(self) -> None:
        b = self.b
        for i in b.vectors(WORDS, self.lanes):
            first, second, far = (load(self.words, i + step) for step in (0, 1, _MIDDLE))
            joined = first & 0x80000000 | second & 0x7FFFFFFF
            word = b.hold(far ^ joined >> 1 ^ -(second & 1) & _MATRIX)
            b.store(self.words, i + WORDS, word)
            b.store(self.words, i, word)


def _tempered(word: Node) -> Node:
    word ^= word >> 11
    word ^= word << 7 & 0x9D2C5680
    word ^= word << 15 & 0xEFC60000
    return word ^ word >> 18
