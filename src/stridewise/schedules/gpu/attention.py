"""Attention with online softmax: two tiled contractions, with no scores in global memory.

    for workgroup:                    # a tile of one head's queries, and of its features
        for block of keys:
            scores = queries @ keys
            weights = exp(scores - running maximum); rescale what was summed so far
            sums += weights @ values
        store sums / total weight

Where there is room, the queries stay in workgroup memory, and the loop over blocks is pipelined.
Otherwise each contraction is a pipelined loop over K blocks, so that heads of any size fit.

Where the keys are split, a workgroup takes only the blocks of one part, and divides by no total.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.coords import Chain, Check, Index, ceil_div, clamp, product, round_up, unproved
from stridewise.coords.loops import estimate, extents, trip_count
from stridewise.dtypes import f32
from stridewise.ir.nests import Buffer, Nest, load
from stridewise.ir.scalar import Node, const, select, substitute
from stridewise.ir.stages import AttendToPart, inside
from stridewise.kernel.gpu.builder import GpuBuilder
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.ir import Kernel
from stridewise.kernel.matrix import MatrixInstruction, multiply_add
from stridewise.schedules.gpu import costs
from stridewise.schedules.gpu.accumulators import Sums
from stridewise.schedules.gpu.costs import Usage
from stridewise.schedules.gpu.instructions import best_instruction, unwidened, widened
from stridewise.schedules.gpu.mainloop import INTERVAL, Staged, Times, bring, multiply
from stridewise.schedules.gpu.shared_tiles import Access, Layout, SharedTile
from stridewise.schedules.gpu.staging import GemmOperand, Stager
from stridewise.schedules.gpu.tiling import Tiling, in_tiles, tilings
from stridewise.schedules.heads import Heads, greater
from stridewise.support.forking import cached_property

_INSTRUCTIONS_A_WEIGHT, _INSTRUCTIONS_AN_EXP, _INSTRUCTIONS_AN_EXCHANGE = 8, 16, 4
_ANY_K_BLOCK_BYTES = 64
"""Every instruction has tilings with this K block. Resident plans are derived from those."""
_SOFTMAX_REGISTERS = 3
"""The registers that softmax holds for each of a thread's rows."""


def schedule_attention(nest: Nest, gpu: Gpu) -> Kernel:
    return _Attention(nest, gpu).kernel()


class _Plan(NamedTuple):
    """Tilings of the two contractions under which a thread has the same rows in both."""

    scoring: Tiling
    summing: Tiling
    is_resident: bool
    """Whether each contraction is a single K block."""

    @staticmethod
    def resident(scoring: Tiling, summing: Tiling, head_dim: int) -> _Plan:
        scoring = replace(scoring, kc=estimate(round_up(head_dim, scoring.strip)))
        # Weights in registers set the order of the keys, and reading matrices would need another.
        return _Plan(scoring, replace(summing, kc=scoring.right.size, reads_matrices=False), True)

    @property
    def peers(self) -> int:
        """How many threads share a row. Their numbers are consecutive."""
        instruction = self.scoring.instruction
        return self.scoring.right.waves * instruction.n // instruction.c.shape[1]

    @property
    def keeps_weights(self) -> bool:
        """Whether the weights go from one contraction to the other in registers."""
        return self.is_resident and self.summing.instruction.feeds_itself


class _Attention(Heads):
    def __init__(self, nest: Nest, gpu: Gpu) -> None:
        self.b = GpuBuilder(nest.buffers, gpu)
        super().__init__(self.b, nest)
        self.outer = self.heads + self.repeats
        self.part = self.attend if isinstance(self.attend, AttendToPart) else None
        scoring, summing = self._instructions()
        self.operands = (
            GemmOperand(widened(self.query, scoring.a.dtype), self.row, self.head_dim),
            GemmOperand(widened(self.key, scoring.b.dtype), self.position, self.head_dim),
            GemmOperand(widened(self.value, summing.b.dtype), self.feature, self.position),
        )
        self.feeds = [operand.feed() for operand in self.operands]
        keys = self.part.length if self.part else self.position.extent
        self.sizes = [*map(estimate, (self.row.extent, keys, self.feature.extent))]
        usages = ((plan, self._usage(plan)) for plan in self._plans(scoring, summing))
        self.plan, _ = min((x for x in usages if x[1].fits(gpu)), key=lambda x: self._cycles(*x))
        self.scoring, self.summing, _ = self.plan

    # The plan

    def _instructions(self) -> tuple[MatrixInstruction, MatrixInstruction]:
        # Weights are rounded to the values' 16 bits only if the result will be, as in eager.
        stored = unwidened(self.value).dtype
        final = self.part.final_dtype if self.part else self.nest.value.dtype
        is_rounded = stored.is_float and stored.bits == 16 and final == stored
        weight = load(Buffer("weights", stored if is_rounded else f32), 0).to(f32)
        scoring = best_instruction(self.query, self.key, self.b.gpu)
        summing = best_instruction(weight, self.value, self.b.gpu)
        if scoring.wave != summing.wave:
            return multiply_add(self.query.dtype), multiply_add(f32)
        return scoring, summing

    def _plans(self, first: MatrixInstruction, second: MatrixInstruction) -> Iterator[_Plan]:
        """The pairs of tilings that agree. With a matrix unit, a row stays within one wave."""
        (rows, keys, features), head_dim = self.sizes, self.head_dim.extent
        summings: dict[tuple[int, ...], list[Tiling]] = {}

        def shape(x: Tiling) -> tuple[int, ...]:
            return x.left.size, x.left.waves, x.right.waves, x.kc_bytes

        for x in tilings(second, self.b.gpu):
            if x.suits(rows, features) and (x.is_scalar or x.right.waves == 1):
                summings.setdefault(shape(x), []).append(x)
        for scoring in (x for x in tilings(first, self.b.gpu) if x.suits(rows, keys)):
            for summing in summings.get(shape(scoring), ()):
                if summing.kc > scoring.right.size:
                    continue
                yield _Plan(scoring, summing, is_resident=False)
                if isinstance(head_dim, int) and scoring.kc_bytes == _ANY_K_BLOCK_BYTES:
                    yield _Plan.resident(scoring, summing, head_dim)

    def _cycles(self, plan: _Plan, usage: Usage) -> float:
        gpu, (rows, keys, features) = self.b.gpu, self.sizes
        tiles = math.ceil(rows / plan.scoring.left.size)
        groups = trip_count(self.outer) * tiles * math.ceil(features / plan.summing.right.size)
        blocks = math.ceil(keys / plan.scoring.right.size)
        return costs.cycles(usage, plan.summing, groups, blocks, gpu)

    def _usage(self, plan: _Plan) -> Usage:
        """The resources that one block of keys uses."""
        (scoring, summing, is_resident), gpu, peers = plan, self.b.gpu, plan.peers
        rows, keys, barrier = scoring.left.size, scoring.right.size, costs.barrier(scoring)
        queries = costs.staging(scoring, scoring.left, self.feeds[0], gpu)
        scores, sums = (
            costs.total(costs.multiplying(x, gpu), costs.staging(x, x.right, feed, gpu))
            for x, feed in zip((scoring, summing), self.feeds[1:])
        )
        if is_resident:
            kept = Usage(shared_bytes=rows * scoring.kc * scoring.instruction.a.dtype.itemsize)
            parts = [kept, scores, sums, barrier]
        else:
            k_blocks = math.ceil(estimate(self.head_dim.extent) / scoring.kc)
            parts = [
                costs.total(queries, scores, barrier).repeated(k_blocks),
                costs.total(sums, barrier).repeated(keys // summing.kc),
                costs.GLOBAL_WAIT.repeated(2),
            ]
        if not plan.keeps_weights:
            parts += [Usage(rows * keys * summing.instruction.a.dtype.itemsize), barrier]
        if peers > gpu.wave:
            parts += [Usage(rows * peers * f32.itemsize), barrier]
        each = _INSTRUCTIONS_A_WEIGHT + (0 if gpu.has_exp2 else _INSTRUCTIONS_AN_EXP)
        exchanges = peers * peers.bit_length() * _INSTRUCTIONS_AN_EXCHANGE
        softmax = Usage(
            held=rows * peers // scoring.threads * _SOFTMAX_REGISTERS,
            issue=costs.issuing(rows * ((keys + peers) * each + exchanges)),
        )
        return costs.total(*parts, softmax)

    # The kernel

    def kernel(self) -> Kernel:
        b, scoring, summing = self.b, self.scoring, self.summing
        height, width = (side.size for side in scoring.sides)
        tiles = ceil_div(self.row.extent, height), ceil_div(self.feature.extent, summing.right.size)
        groups = *extents(self.outer), *tiles
        group, _ = b.grid(product(groups), scoring.threads)
        *outer, top, first = b.unflattened(group, groups)
        self.at = dict(zip(self.outer, outer))
        # Weights that stay in registers lie in runs of as many keys as a strip of `summing` has.
        run = summing.strip // scoring.instruction.n if self.plan.keeps_weights else 0
        self.queries = Stager(b, scoring, scoring.left, self.operands[0], self.at)
        self.keys = Stager(b, scoring, scoring.right, self.operands[1], self.at, run)
        self.values = Stager(b, summing, summing.right, self.operands[2], self.at)
        self.rows = in_tiles(self.row.extent, height).const_dim(0, top)
        self.features = in_tiles(self.feature.extent, summing.right.size).const_dim(0, first)
        self.blocks = in_tiles(self.position.extent, width)

        self.sums = sums = Sums(b, summing, self.queries.tile.run, self.values.tile.run)
        self.peaks = [b.cell(const(-math.inf, f32)) for _ in sums.rows]
        self.totals = [b.cell(const(0, f32)) for _ in sums.rows]  # Over the thread's own columns.
        visible = self.visible_keys(self.at, top * height + height - 1)
        count = b.bind(ceil_div(visible, width), high=self.blocks.shape[0])
        self.first_block: Index = 0
        if self.part:
            most = self.part.length // width
            self.first_block = self.at[self.part.part] * most
            count = b.bind(clamp(count - self.first_block, 0, most), 0, most)
        emit_loop = self._by_key_blocks if self.plan.is_resident else self._by_k_blocks
        emit_loop(count)

        totals = self._across_peers(Node.__add__, [*map(b.get, self.totals)])
        if self.part:
            self._store_statistics(totals, first)
        else:
            hidden = 0 if self.attend.masked_is_zero else math.nan
            sums.scale([select(total.eq(0), hidden, 1 / total) for total in totals])
        tile = {self.row: self.rows, self.feature: self.features}
        sums.store(self.nest, self.attend, self.at, tile)
        sizes = f"{self}, in parts of {self.part.length} keys" if self.part else str(self)
        loop = "blocks" if self.plan.is_resident else "slabs"  # The manual shows these words.
        words = f"{sizes}, {scoring} and {summing}, depth {b.gpu.pipeline_stages} over {loop}"
        return b.finish("attention", words)

    def _store_statistics(self, totals: Sequence[Node], feature_tile: Index) -> None:
        """All the threads that share a row have its peak and its total. The first stores them."""
        b = self.b
        is_first = unproved([Check(b.thread % self.plan.peers, 1), Check(feature_tile, 1)])
        for own, peak, total in zip(self.sums.rows, self.peaks, totals):
            (row,), exists = self.rows.apply((own,))
            offsets = self.statistics({**self.at, self.row: row})
            for offset, value in zip(offsets, (b.get(peak), total)):
                b.store(self.nest.buffers[0], offset, value, exists + is_first)

    def _by_key_blocks(self, count: Index) -> None:
        b, time = self.b, Times.of(self.b.gpu).shared_read
        k = in_tiles(self.head_dim.extent, self.scoring.kc).const_dim(0, 0)
        self.queries.store(self.queries.fetch(self.rows, k))
        with b.pipeline(count, INTERVAL) as i:
            block = self.blocks.const_dim(0, self.first_block + i)
            bring(b, Staged(self.keys, block, k), Staged(self.values, self.features, block))
            with b.phase(time):
                dots = Sums(b, self.scoring, self.queries.tile.run, self.keys.tile.run)
                for strip in range(self.scoring.strips):
                    dots.add_products(self.queries.tile.read(strip), self.keys.tile.read(strip))
                weights = self._weights(dots, block)
                if self.plan.keeps_weights:
                    read = functools.partial(dots.as_operand, weights, self.summing)
                else:
                    read = functools.partial(self._shared(dots, weights).read)
            with b.phase(time):
                for strip in range(self.summing.strips):
                    self.sums.add_products(read(strip), self.values.tile.read(strip))

    def _by_k_blocks(self, count: Index) -> None:
        b, kc = self.b, self.summing.kc
        k = in_tiles(self.head_dim.extent, self.scoring.kc)
        with b.loop(count) as i:
            block = self.blocks.const_dim(0, self.first_block + i)
            dots = Sums(b, self.scoring, self.queries.tile.run, self.keys.tile.run)
            multiply(dots, Staged(self.queries, self.rows, k), Staged(self.keys, block, k))
            weights = self._shared(dots, self._weights(dots, block))
            k_blocks = block.unmerge(0, (block.shape[0] // kc, kc))
            multiply(self.sums, weights, Staged(self.values, self.features, k_blocks))

    def _scores(self, dots: Sums, block: Chain) -> Iterator[Node]:
        """A vector for each of the thread's rows. Keys past the last score -inf."""
        places = dots.places({self.row: self.rows, self.position: block})
        for place, dot in zip(places, dots.vectors()):
            score = place.of(substitute(self.score, {**self.at, self.dot: dot}))
            yield self.b.hold(select(inside(place.checks[self.position]), score, -math.inf))

    def _weights(self, dots: Sums, block: Chain) -> list[Node]:
        """A block's weights for each of the thread's rows. This updates the running softmax."""
        b, scores = self.b, list(self._scores(dots, block))

        def over_columns(combine: Callable[[Node, Node], Node], vector: Node) -> Node:
            return b.across_lanes(combine, b.cell(vector, dots.columns))

        peaks = self._across_peers(greater, [over_columns(greater, x) for x in scores])
        rows, decays = [], []
        for score, here, peak, total in zip(scores, peaks, self.peaks, self.totals):
            before = b.get(peak)
            b.set(peak, now := greater(here, before))
            # While every score so far is -inf, subtracting their maximum would give NaN.
            shift = select(now.eq(-math.inf), 0, now)
            weights, decay = (b.quick_exp(x - shift) for x in (score, before))
            b.set(total, b.get(total) * decay + over_columns(Node.__add__, weights))
            rows.append(b.hold(weights.to(self.summing.instruction.a.dtype)))
            decays.append(decay)
        self.sums.scale(decays)
        return rows

    def _shared(self, dots: Sums, weights: Sequence[Node]) -> SharedTile:
        side = self.summing.left
        layout = Layout(side.fragment.dtype, side.size, self.scoring.right.size, True)
        write = Access(dots.rows[0], dots.column(0), dots.neighbours)
        tile = SharedTile(self.b, self.summing, side, layout, write, self.sums.runs[0])
        for row, vector in zip(dots.rows, weights):
            self.b.store(tile.buffer, tile.layout.offset(row, dots.column(dots.lane)), vector)
        return tile

    def _across_peers(
        self, combine: Callable[[Node, Node], Node], values: list[Node]
    ) -> list[Node]:
        """Each row's value, combined over the threads that share the row."""
        b, peers, rows = self.b, self.plan.peers, self.sums.rows
        if peers <= b.gpu.wave:
            for distance in (1 << bit for bit in range(peers.bit_length() - 1)):
                values = [combine(x, b.exchange(x, distance)) for x in values]
            return values
        for row, value in zip(rows, values):
            b.store(self._partials, row * peers + b.thread % peers, value)
        b.barrier()
        parts = (load(self._partials, b.lanes(row * peers, peers)) for row in rows)
        return [b.across_lanes(combine, b.cell(part, peers)) for part in parts]

    @cached_property
    def _partials(self) -> Buffer:
        return self.b.shared(f32, self.scoring.left.size * self.plan.peers)
