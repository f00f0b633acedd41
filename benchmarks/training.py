"""Time a step of training, compiled and eager: forward, backward and the optimizer."""

from __future__ import annotations

import argparse
import copy
import functools
import sys
from collections.abc import Sequence

from rich.console import Console

from benchmarks import duel, fine_tuning
from benchmarks.learners import LEARNERS, trainer
from benchmarks.race import TOLERANCE
from benchmarks.report import new_table

CHECKED_STEPS = 5
MODELS = (*LEARNERS, "distilbert")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    group, engines = parser.add_argument_group("distilbert"), fine_tuning.ENGINES
    group.add_argument("--engines", nargs="+", choices=engines, default=engines)
    layers = range(1, fine_tuning.LAYERS + 1)
    group.add_argument("--layers", type=int, choices=layers, default=fine_tuning.LAYERS)
    parser.set_defaults(rounds=3)


def race_learners(console: Console, names: Sequence[str], rounds: int) -> bool:
    """Print the table. Returns whether the losses follow eager's."""
    table = new_table("A training step", "model", ["eager ms", "compiled ms", "speed", "error"])
    errors = []
    for name in names:
        learner = LEARNERS[name]
        model, batch = learner.build(), learner.draw(learner.batch)
        eager, compiled = steps = [
            functools.partial(trainer(copy.deepcopy(model), is_compiled), *batch)
            for is_compiled in (False, True)
        ]
        errors.append(max(abs(compiled() / eager() - 1) for _ in range(CHECKED_STEPS)))
        theirs, ours = duel.median_milliseconds(steps, rounds)
        cells = f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x", f"{errors[-1]:.1e}"
        table.add_row(name, *cells)
    console.print(table)
    return all(error <= TOLERANCE for error in errors)


def main() -> int:
    """Returns 1 if the losses do not follow eager's."""
    console, options = duel.start_with(__doc__, configure)
    agreements = []
    if small := [name for name in options.models if name in LEARNERS]:
        agreements.append(race_learners(console, small, options.rounds))
    if "distilbert" in options.models:
        agreements.append(
            fine_tuning.race(console, options.engines, options.layers, options.rounds)
        )
    return 0 if all(agreements) else 1


if __name__ == "__main__":
    sys.exit(main())
