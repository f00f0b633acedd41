"""Attention to a part of the keys, so that decoding has a task for more threads than it has heads.

The parts count back from the last key. Texts are padded on the left, so a text then has the same
parts however long its neighbours are.
"""

from __future__ import annotations

from stridewise.coords import at_most, minimum, product, round_up
from stridewise.coords.loops import estimate, extents
from stridewise.ir.nests import Nest
from stridewise.ir.stages import AttendToPart
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.passes.nests.split_keys import KeySplit
from stridewise.schedules.cpu.attention.in_place import (
    FEWEST_KEYS_A_PART,
    InPlace,
    can_read_in_place,
    most_rows_in_place,
)
from stridewise.schedules.cpu.attention.softmax import Keys
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.heads import Heads

_PART_ELEMENTS = 1 << 14
"""A part takes a few microseconds, which pays for a barrier and for its partial results."""
_ENOUGH_HEADS = 64


def best_key_split(nest: Nest, chip: Chip) -> KeySplit | None:
    heads = Heads(KernelBuilder(nest.buffers), nest)
    has_enough = at_most(_ENOUGH_HEADS, product(extents(heads.heads)))
    if has_enough or heads.sees_no_key_past_its_row or not can_read_in_place(heads, chip):
        return None
    elements = estimate(heads.head_dim.extent + heads.feature.extent)
    length = estimate(round_up(max(_PART_ELEMENTS // elements, 1), FEWEST_KEYS_A_PART))
    return KeySplit(length, heads.row, most_rows_in_place(heads))


def schedule_parts(nest: Nest, attend: AttendToPart, chip: Chip) -> Kernel:
    b = KernelBuilder(nest.buffers, chip.expand)
    heads = Heads(b, nest)
    in_place, keys = InPlace(b, heads, chip), heads.position.extent
    outer = [v for v in heads.heads if v is not attend.part]
    tasks = *extents(outer), attend.part.extent, heads.row.extent // in_place.group
    steps = in_place.group * attend.length * heads.head_dim.extent
    with b.parallel(product(tasks), steps) as task:
        *place, number, group = b.unflattened(task, tasks)
        # A thread's tasks run forward through the keys, so that each prefetches for the next.
        part = b.bind(attend.part.high - number, 0, attend.part.high)
        end = b.bind(keys - part * attend.length, 1, keys)
        count = b.bind(minimum(end, attend.length), 1, attend.length)
        own = Keys(b.bind(end - count, 0, keys - 1), count)
        at = dict(zip(outer, place)) | {attend.part: part}
        in_place.attend_together(at, group * in_place.group, own)
    return b.finish("attention", f"{heads}, in parts of {attend.length} keys")
