"""Attention with online softmax: scores exist only for a few queries and one block of keys.

    for task in this thread's share:      # some queries of one head
        find the range of keys that the mask lets any of them see
        for block of those keys:
            scores = queries @ keys
            weights = exp(scores - running maximum); rescale what was summed so far
            sums += weights @ values
        store sums / total weight

`softmax.py` has this loop. Its two products run on `packed` keys and values. A query or two, as in
decoding, would not repay the packing, so they read them `in_place`. With many keys,
they take those in `parts`.
"""

from __future__ import annotations

from stridewise.coords import ceil_div, product
from stridewise.coords.loops import extents
from stridewise.dtypes import boolean
from stridewise.ir.nests import Nest
from stridewise.ir.scalar import const
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.attention.in_place import InPlace, has_few_queries
from stridewise.schedules.cpu.attention.packed import Packed
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.heads import Heads


def schedule_attention(nest: Nest, chip: Chip) -> Kernel:
    b = KernelBuilder(nest.buffers, chip.expand)
    heads = Heads(b, nest)
    packed, are_few = Packed(b, heads, chip), has_few_queries(heads, chip)
    per_head = (*extents(heads.repeats), ceil_div(heads.row.extent, packed.block_rows))
    tasks = (*extents(heads.heads), *per_head)
    steps = packed.block_rows * heads.position.extent * heads.head_dim.extent // packed.lanes
    # Every thread that has a part of a head reads all of it, so heads are best kept whole.
    with b.parallel(product(tasks), steps, grain=product(per_head)) as task:
        *place, block = b.unflattened(task, tasks)
        at, top = dict(zip(heads.heads + heads.repeats, place)), block * packed.block_rows
        if are_few is not const(False, boolean):
            with b.when(are_few):
                InPlace(b, heads, chip).task(at, top, packed.block_rows)
        if are_few is not const(True, boolean):
            with b.when(~are_few):
                with b.once_for(task // product(per_head)):
                    packed.pack_head(at)
                packed.task(at, top)
    return b.finish("attention", f"{heads}{packed}")
