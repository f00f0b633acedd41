"""Time a step of training, compiled and eager: forward, backward and the optimizer."""

from __future__ import annotations

import copy
import functools
import sys

from benchmarks import duel
from benchmarks.learners import LEARNERS, trainer
from benchmarks.race import TOLERANCE
from benchmarks.report import new_table

CHECKED_STEPS = 5


def main() -> int:
    """Returns 1 if the losses do not follow eager's."""
    console, rounds = duel.start(__doc__)
    table = new_table("A training step", "model", ["eager ms", "compiled ms", "speed", "error"])
    errors = []
    for name, learner in LEARNERS.items():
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
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
