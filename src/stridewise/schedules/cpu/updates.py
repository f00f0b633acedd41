"""Several maps along one loop, whose results may take the place of their operands."""

from __future__ import annotations

from stridewise import coords
from stridewise.coords import ceil_div, minimum
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import substitute
from stridewise.ir.stages import Stores
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip

_CHUNK = 4096


def schedule_updates(nest: Nest, stores: Stores, chip: Chip) -> Kernel:
    b, (loop,) = KernelBuilder(nest.buffers, chip.expand), stores.loops
    lanes = chip.lanes(stores.dtype)
    with b.parallel(ceil_div(loop.extent, _CHUNK), _CHUNK) as task:
        start = task * _CHUNK
        for i in b.vectors(b.bind(minimum(_CHUNK, loop.extent - start), 1), lanes):
            at = {loop: start + i}
            values = [b.hold(substitute(value, at)) for value in stores.values]
            for target, value in zip(stores.targets, values):
                assert isinstance(target, Load)
                b.store(target.buffer, coords.substitute(target.offset, at), value)
    return b.finish("map", f"{loop.extent}, vectors of {lanes}, updates {len(stores.values)}")
