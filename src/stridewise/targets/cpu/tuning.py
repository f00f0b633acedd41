"""Searching for better schedules than the cost models' by timing them.

Each round builds the whole model with one change to every product's schedule, and runs it in turns
with the best so far. So one round tries all kernels at once, each in its real surroundings.
"""

from __future__ import annotations

import dataclasses
import json
import time

import numpy as np

from stridewise.coords import variables
from stridewise.coords.arrays import concrete
from stridewise.coords.loops import estimate
from stridewise.dtypes import Array
from stridewise.errors import UnsupportedError
from stridewise.ir.nests import Nest, Nests
from stridewise.ir.scalar import Node, walk
from stridewise.runtime.cpu.cores import working_cores
from stridewise.runtime.cpu.runner import MachineCode
from stridewise.runtime.cpu.timing import Profiler
from stridewise.runtime.plan import Plan
from stridewise.schedules.cpu.gemm_config import as_gemm
from stridewise.schedules.cpu.variant import Variant
from stridewise.support import cache
from stridewise.support.debug_hooks import log
from stridewise.targets.cpu.build import build
from stridewise.targets.cpu.chips import Cpu
from stridewise.targets.options import PassOptions

_SECONDS_PER_RACE = 1.0
_FEWEST_RUNS = 8
_MARGIN = 0.98
"""A challenger must be this much quicker in three runs out of four."""


@dataclasses.dataclass(frozen=True)
class _Search:
    """The best variant for a product after some moves, and the budget that allowed them."""

    best: Variant
    moves: int
    seconds: float

    @staticmethod
    def stored(key: object) -> _Search:
        best, moves, seconds = json.loads(cache.read(key) or "[[], 0, 0]")
        return _Search(Variant(*best), moves, seconds)

    def store(self, key: object) -> None:
        cache.write(key, json.dumps(dataclasses.astuple(self)).encode())


def tuned_variants(nests: Nests, cpu: Cpu, options: PassOptions) -> dict[Nest, Variant]:
    """The best variant for each product: from earlier searches, or found within the budget."""
    if missing := cpu.machine.missing_here():
        raise UnsupportedError(
            f"Tuning runs the code, and this machine lacks {', '.join(missing)}."
        )
    deadline = time.monotonic() + options.tuning_seconds
    gemms = [nest for nest in dict.fromkeys(x.nest for x in nests.launches) if as_gemm(nest)]
    searches = {nest: _Search.stored(problem_key(nest, cpu, options)) for nest in gemms}
    best = {nest: search.best for nest, search in searches.items()}
    moves = len(list(Variant().neighbours()))
    # A search that ran out of time goes on where it stopped, once it is given more.
    tried = {
        nest: search.moves
        for nest, search in searches.items()
        if search.moves < moves and search.seconds < options.tuning_seconds
    }
    if not tried:
        return best

    log.info("tuning")
    champion = build(nests, cpu, options, best, {})
    for move in range(min(tried.values()), moves):
        if time.monotonic() > deadline:
            break
        open_nests = [nest for nest, count in tried.items() if count == move]
        tried |= dict.fromkeys(open_nests, move + 1)
        trial = best | {nest: list(best[nest].neighbours())[move] for nest in open_nests}
        challenger = build(nests, cpu, options, trial, {})
        if challenger.source == champion.source:
            continue
        old, new = _race(nests, champion.plan, challenger.plan)
        winners = {}
        for nest in open_nests:
            steps = [i for i, launch in enumerate(nests.launches) if launch.nest == nest]
            if np.quantile(new[:, steps].sum(1) / old[:, steps].sum(1), 0.75) < _MARGIN:
                winners[nest] = trial[nest]
        if winners:
            best |= winners
            champion = build(nests, cpu, options, best, {})
    for nest, count in tried.items():
        _Search(best[nest], count, options.tuning_seconds).store(problem_key(nest, cpu, options))
    return best


def problem_key(nest: Nest, cpu: Cpu, options: PassOptions) -> object:
    """Sizes, propagated strides, types, fused ops and the chip: all that a result depends on."""
    numbers = {node: i for i, node in enumerate(walk(nest.value))}

    def spelled(field: object) -> object:
        if isinstance(field, tuple):
            return [spelled(x) for x in field]
        return f"%{numbers[field]}" if isinstance(field, Node) else field

    loops = (*nest.axes, *(v for node in numbers for v in node.binds))
    ranges = [(v, v.extent, v.bounds) for v in loops]
    body = [(type(node).__name__, spelled(node.fields)) for node in numbers]
    start = Variant(shares_panels=options.shares_panels)
    return "search", start, cpu, options.fast_algorithms, ranges, nest.offset, body


def _race(nests: Nests, *plans: Plan[MachineCode]) -> list[Array]:
    """Each plan's time for each step, over alternating runs on inputs of typical size."""
    indices = [size for x in (*nests.inputs, *nests.outputs) for size in x.shape]
    indices += [a.offset for plan in plans for step in plan.steps for a in step.arguments]
    sizes = {symbol: estimate(symbol) for index in indices for symbol in variables(index)}
    inputs = [np.ones(concrete(x.shape, sizes), x.dtype.numpy) for x in nests.inputs]
    profilers = [Profiler(plan) for plan in plans]
    deadline, runs = time.monotonic() + _SECONDS_PER_RACE, 0
    while runs <= _FEWEST_RUNS or time.monotonic() < deadline:
        runs += 1
        for profiler in profilers:
            profiler.run(inputs, sizes, working_cores())
    return [profiler.seconds() for profiler in profilers]
