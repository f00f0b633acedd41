"""What a tiling asks of a processor, and about how many cycles a kernel then takes.

The model only has to rank tilings. Its figures are round numbers for a recent NVIDIA processor:
four units that each issue for 32 threads a cycle, and that share the memories.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from stridewise.kernel.gpu.banks import BANK_BYTES, BANKS
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.schedules.gpu.staging import Feed
from stridewise.schedules.gpu.tiling import Side, Tiling

_UNITS, _LANES = 4, 32
_GLOBAL_BYTES_A_CYCLE = 32
_LAUNCH_LATENCY, _GLOBAL_LATENCY, _BARRIER_LATENCY = 5000, 600, 80
_INSTRUCTIONS_A_LOAD, _INSTRUCTIONS_A_ROUND = 6, 24
_REQUEST_BYTES = 16
"""Each separate stretch of global memory costs as much as this many more bytes."""
_REGISTER_FILE, _ADDRESS_REGISTERS, _RESIDENT_THREADS = 1 << 16, 32, 2048
_IMPERFECT_OVERLAP = 0.25


class Usage(NamedTuple):
    """What a workgroup occupies, and the cycles for which it keeps each part of a processor."""

    shared_bytes: int = 0
    held: int = 0
    """The registers of each thread that are in use throughout."""
    passing: int = 0
    """The registers that are in use for a moment, which other work can use again."""
    issue: float = 0
    matrix: float = 0
    banks: float = 0
    memory: float = 0
    stalls: float = 0
    """The cycles in which the workgroup only waits. Other workgroups can fill them."""

    def repeated(self, count: int) -> Usage:
        return Usage._make((*self[:3], *(cycles * count for cycles in self[3:])))

    def fits(self, gpu: Gpu) -> bool:
        return self.shared_bytes <= gpu.shared_bytes and self.held + self.passing <= gpu.registers


def total(*parts: Usage) -> Usage:
    return Usage._make(map(sum, zip(*parts)))._replace(passing=max(x.passing for x in parts))


GLOBAL_WAIT = Usage(stalls=_GLOBAL_LATENCY)


def issuing(instructions: float) -> float:
    """The cycles to issue a number of instructions, counted thread by thread."""
    return instructions / _UNITS / _LANES


def barrier(tiling: Tiling) -> Usage:
    """The cost of a barrier, with the counting and addressing that a round starts with."""
    return Usage(issue=issuing(tiling.threads * _INSTRUCTIONS_A_ROUND), stalls=_BARRIER_LATENCY)


def multiplying(tiling: Tiling, gpu: Gpu) -> Usage:
    """The cost of multiplying one K block from workgroup memory."""
    instruction = tiling.instruction
    multiplies = tiling.left.size * tiling.right.size * tiling.kc
    count = multiplies // (instruction.m * instruction.n * instruction.k)
    elements = sum(side.repeats * side.fragment.count for side in tiling.sides) * tiling.steps
    strip_bytes = elements * instruction.a.dtype.itemsize
    read = strip_bytes * tiling.strips * tiling.threads
    reads_ahead = gpu.pipeline_stages == 4 and not gpu.copies_asynchronously
    strips_held = tiling.strips + 1 if reads_ahead else 1
    # For sm_90 the assembler makes f16 of FP8, and holds both for a while.
    widening = 3 if instruction.a.dtype.bits == 8 else 1
    passing = strip_bytes * strips_held * widening // 4
    if instruction.truncates_sums:  # Strips that are summed apart all run at once.
        passing = (strip_bytes // 4 + tiling.sums) * tiling.strips
    return Usage(
        held=tiling.sums * instruction.c.dtype.itemsize // 4,
        passing=passing,
        issue=issuing(count * instruction.wave + read / VECTOR_BYTES),
        matrix=0 if tiling.is_scalar else count * gpu.matrix_cycles / _UNITS,
        # With no matrix unit, neighbouring threads read the same rows of the left operand.
        banks=read / (BANKS * BANK_BYTES) / (2 if tiling.is_scalar else 1),
    )


def staging(tiling: Tiling, side: Side, feed: Feed, gpu: Gpu) -> Usage:
    """The cost of bringing one K block of one operand to workgroup memory."""
    itemsize, width = side.fragment.dtype.itemsize, feed.width(tiling, side)
    size, vectors = side.size * tiling.kc * itemsize, side.size * tiling.kc // width
    is_copied = feed.is_copied(tiling, side, gpu)
    in_flight = 2 if gpu.pipeline_stages > 2 else 1
    words = 0 if is_copied else math.ceil(width * itemsize / 4) * in_flight
    lines = side.size if feed.is_k_major else tiling.kc
    return Usage(
        shared_bytes=size * (gpu.pipeline_stages if is_copied else min(gpu.pipeline_stages, 2)),
        held=math.ceil(vectors / tiling.threads) * (1 + words),
        issue=issuing(vectors * _INSTRUCTIONS_A_LOAD),
        banks=size / (BANKS * BANK_BYTES),
        memory=(size + lines * _REQUEST_BYTES) / _GLOBAL_BYTES_A_CYCLE,
    )


def streaming(size: int, gpu: Gpu) -> float:
    """The cycles of a further kernel, which reads `size` bytes."""
    return _LAUNCH_LATENCY + size / _GLOBAL_BYTES_A_CYCLE / gpu.processors


def cycles(usage: Usage, tiling: Tiling, groups: int, rounds: int, gpu: Gpu) -> float:
    """The cycles of a kernel whose workgroups each run `rounds` of `usage`, and store a tile."""
    registers = usage.held + usage.passing
    share = max(math.ceil(groups / gpu.processors), 1)
    resident = min(
        share,
        _RESIDENT_THREADS // tiling.threads,
        _REGISTER_FILE // tiling.threads // (registers + _ADDRESS_REGISTERS),
        2 * gpu.shared_bytes // usage.shared_bytes,
    )
    parts = usage.issue, usage.matrix, usage.banks, usage.memory
    busy = max(parts) + _IMPERFECT_OVERLAP * (sum(parts) - max(parts))
    idle = max(_UNITS * max(gpu.wave, _LANES) / tiling.threads, 1)  # A wave stays on one unit.
    alone = (usage.issue + usage.matrix) * idle + usage.banks + usage.stalls
    stages = gpu.pipeline_stages if gpu.copies_asynchronously else min(gpu.pipeline_stages, 2)
    loaded = _GLOBAL_LATENCY / (stages - 1) if stages > 1 else _GLOBAL_LATENCY + alone
    stored = resident * tiling.sums * tiling.threads * 4 / _GLOBAL_BYTES_A_CYCLE
    one_round = max(resident * busy, alone, loaded)
    return share / resident * (_GLOBAL_LATENCY + rounds * one_round + stored)
