"""Random index expressions, each beside its value at every point, from plain integer arithmetic."""

import operator
from random import Random
from typing import NamedTuple

import numpy as np

from stridewise.coords import Index, Symbol, Var, axis, evaluate, maximum, minimum

SIZE, MAYBE_ZERO = Symbol("n", 1, 4), Symbol("z", 0, 2)
ROW, LANE, SIGNED = axis(2 * SIZE, "row"), axis(4, "lane"), Var("signed", -3, 2)
UP_TO_ROW = axis(ROW + 1, "column")
VARIABLES = (SIZE, MAYBE_ZERO, ROW, UP_TO_ROW, LANE, SIGNED)

_KINDS = ("+", "-", "*", "scale", "digit", "digit", "divide", "divide", "split", "min", "max")
_ROWS = [
    (n, z, row, column, lane, signed)
    for n in range(1, 5)
    for z in range(3)
    for row in range(2 * n)
    for column in range(row + 1)
    for lane in range(4)
    for signed in range(-3, 3)
]
POINTS = dict(zip(VARIABLES, np.array(_ROWS).T))


class Sample(NamedTuple):
    index: Index
    values: np.ndarray


def computed(index: Index, points=POINTS) -> np.ndarray:
    """What the code under test makes of `index`, at every point."""
    shape = np.broadcast_shapes(*map(np.shape, points.values()))
    return np.broadcast_to(evaluate(index, points, np.minimum), shape)


def random_index(random: Random, depth: int, points=POINTS, zero_divisors=False) -> Sample:
    """The same draws give the same formula, whatever `points` puts in for the variables."""

    def constant(*choices: int) -> Sample:
        value = random.choice(choices)
        return Sample(value, np.full(len(_ROWS), value))

    def variable(*choices: Var) -> Sample:
        chosen = random.choice(choices)
        return Sample(chosen, points[chosen])

    def both(operation, a: Sample, b: Sample) -> Sample:
        return Sample(operation(a.index, b.index), operation(a.values, b.values))

    def size() -> Sample:
        if random.random() < 0.65:
            return constant(1, 2, 2, 3, 4, 4, 6, 8, 12)
        symbol = variable(SIZE, MAYBE_ZERO) if zero_divisors else variable(SIZE)
        scaled = both(operator.mul, symbol, constant(1, 1, 2, 4))
        return both(operator.add, scaled, constant(0, 0, 0, 1, 2))

    def divided(x: Sample, divisor: Sample) -> tuple[Sample, Sample]:
        divisor = divisor._replace(values=np.maximum(divisor.values, 1))
        return both(operator.floordiv, x, divisor), both(operator.mod, x, divisor)

    def build(depth: int) -> Sample:
        if depth == 0:
            return variable(*VARIABLES) if random.random() < 0.75 else constant(*range(-4, 9))
        x = build(depth - 1)
        kind = random.choice(_KINDS)
        if kind == "scale":
            return both(operator.mul, x, constant(-4, -2, -1, 2, 3, 4, 8))
        if kind == "divide":
            return random.choice(divided(x, size()))
        if kind == "split":  # Digits that meet again, in their own places or in wrong ones.
            divisor = size()
            high, low = divided(x, divisor)
            high = random.choice([high, divided(high, size())[1]])
            return both(
                operator.add, both(operator.mul, high, random.choice([divisor, size()])), low
            )
        y = build(random.randrange(depth))
        if kind == "digit":
            return both(operator.add, both(operator.mul, x, size()), y)
        if kind == "min":
            return Sample(minimum(x.index, y.index), np.minimum(x.values, y.values))
        if kind == "max":
            return Sample(maximum(x.index, y.index), np.maximum(x.values, y.values))
        return both({"+": operator.add, "-": operator.sub, "*": operator.mul}[kind], x, y)

    return build(depth)
