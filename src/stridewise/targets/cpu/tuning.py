"""Searching for better schedules than the cost models' by timing them.

Each round builds the whole model with one change to every product's schedule, and runs it in turns
with the best so far. So one round tries all kernels at once, each in its real surroundings.
"""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Sequence

import numpy as np
from rich.console import Console
from rich.progress import Progress

from stridewise.coords import variables
from stridewise.coords.arrays import concrete
from stridewise.dtypes import Array
from stridewise.errors import UnsupportedError
from stridewise.ir.fused import Graph, typical
from stridewise.ir.scalar import Node, walk
from stridewise.passes.nests import Launch, Nest
from stridewise.runtime import cache
from stridewise.runtime.machine import usable_cores
from stridewise.runtime.plan import Plan
from stridewise.runtime.profiler import Profiler
from stridewise.schedules.gemm import as_gemm
from stridewise.schedules.variant import Variant
from stridewise.targets.cpu.build import Options, build

_SECONDS_PER_RACE = 1.0
_FEWEST_RUNS = 8
_MARGIN = 0.98
"""A challenger must be this much quicker in three runs out of four."""


def tuned_variants(
    graph: Graph, launches: Sequence[Launch], options: Options
) -> dict[Nest, Variant]:
    """The best variant for each product: from earlier searches, or found within the budget."""
    if missing := options.cpu.machine.missing_here():
        raise UnsupportedError(
            f"Tuning runs the code, and this machine lacks {', '.join(missing)}."
        )
    deadline = time.monotonic() + options.tuning_seconds
    nests = [nest for nest in dict.fromkeys(launch.nest for launch in launches) if as_gemm(nest)]
    stored = {nest: cache.read(problem_key(nest, options)) for nest in nests}
    best = {nest: Variant(**json.loads(text or "{}")) for nest, text in stored.items()}
    open_nests = [nest for nest in nests if not stored[nest]]
    if not open_nests:
        return best

    champion = build(graph, launches, options, best)
    moves = len(list(Variant().neighbours()))
    with Progress(console=Console(stderr=True), transient=True) as progress:
        for move in progress.track(range(moves), description="Tuning"):
            if time.monotonic() > deadline:
                break
            trial = best | {nest: list(best[nest].neighbours())[move] for nest in open_nests}
            challenger = build(graph, launches, options, trial)
            if challenger.source == champion.source:
                continue
            old, new = _race(graph, champion.plan, challenger.plan)
            winners = {}
            for nest in open_nests:
                steps = [i for i, launch in enumerate(launches) if launch.nest == nest]
                if np.quantile(new[:, steps].sum(1) / old[:, steps].sum(1), 0.75) < _MARGIN:
                    winners[nest] = trial[nest]
            if winners:
                best |= winners
                champion = build(graph, launches, options, best)
    for nest in open_nests:
        cache.write(problem_key(nest, options), json.dumps(dataclasses.asdict(best[nest])).encode())
    return best


def problem_key(nest: Nest, options: Options) -> object:
    """Sizes, propagated strides, types, fused ops and the chip: all that a result depends on."""
    numbers = {node: i for i, node in enumerate(walk(nest.value))}

    def spelled(field: object) -> object:
        if isinstance(field, tuple):
            return [spelled(x) for x in field]
        return f"%{numbers[field]}" if isinstance(field, Node) else field

    loops = (*nest.axes, *(v for node in numbers for v in node.binds))
    ranges = [(v, v.extent, v.bounds) for v in loops]
    body = [(type(node).__name__, spelled(node.fields)) for node in numbers]
    return "tuning", Variant(), options.cpu, options.fast_algorithms, ranges, nest.offset, body


def _race(graph: Graph, *plans: Plan) -> list[Array]:
    """Each plan's time for each step, over alternating runs on inputs of typical size."""
    indices = [size for x in (*graph.inputs, *graph.outputs) for size in x.shape]
    indices += [a.offset for plan in plans for step in plan.steps for a in step.arguments]
    sizes = {symbol: typical(symbol) for index in indices for symbol in variables(index)}
    inputs = [np.ones(concrete(x.shape, sizes), x.dtype.numpy) for x in graph.inputs]
    profilers = [Profiler(plan) for plan in plans]
    deadline, runs = time.monotonic() + _SECONDS_PER_RACE, 0
    while runs <= _FEWEST_RUNS or time.monotonic() < deadline:
        runs += 1
        for profiler in profilers:
            profiler.run(inputs, sizes, usable_cores())
    return [profiler.seconds() for profiler in profilers]
