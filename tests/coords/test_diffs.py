"""Index diffs, by running their counters along the loop and comparing with real division."""

import numpy as np
import pytest

from coords import seeded
from coords.random_chains import Recipe, random_recipe
from coords.random_indices import LANE, POINTS, SIGNED, computed, random_index
from stridewise.coords import MAX_SIZE, Symbol, atoms, axis, substitute
from stridewise.coords.diffs import index_diffs
from stridewise.coords.expr import Div, Mod


def check_stepping(indices, loop, steps: range, fixed: dict) -> int:
    """Divide once, before the loop, then only add and compare. Returns the number of counters."""
    counters, replaced = index_diffs(indices, loop)
    stepped = [substitute(index, replaced) for index in indices]
    state = fixed | {loop: steps.start}
    for counter in counters:
        start = divmod(computed(counter.dividend, state), computed(counter.divisor, state))
        state[counter.quotient], state[counter.remainder] = start
    for position in steps:
        state[loop] = position
        for index, cheap in zip(indices, stepped):
            assert (computed(cheap, state) == computed(index, state)).all(), (index, loop)
        for counter in counters:
            divisor = computed(counter.divisor, state)
            remainder = state[counter.remainder] + computed(counter.remainder_step, state)
            carry = state[counter.carry] = (remainder >= divisor).astype(int)
            state[counter.remainder] = remainder - carry * divisor
            state[counter.quotient] = (
                state[counter.quotient] + computed(counter.quotient_step, state) + carry
            )
    return len(counters)


def divisions_left(indices, loop) -> list:
    replaced = index_diffs(indices, loop)[1]
    left = (atom for index in indices for atom in atoms(substitute(index, replaced)))
    steppers = {loop, *replaced.values()}
    return [atom for atom in left if isinstance(atom, Div | Mod) and atom.variables & steppers]


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_counters_follow_chains_in_steps_of_either_sign(symbolic):
    counters = 0
    for random in seeded(300):
        recipe = random_recipe(random, symbolic)
        sizes, table = random.choice(list(recipe.instances()))
        if table.size == 0 or table.ndim == 0:
            continue
        dim = int(np.argmax(table.shape))
        walked, step = recipe.loops[dim], random.choice([1, 1, 2, 3, 7, -1, -1, -2, -5])
        loop = axis(walked.high // abs(step) + 1)
        walk = {walked: step * loop + (walked.high if step < 0 else 0)}
        offset, checks = recipe.address
        indices = [substitute(x, walk) for x in (offset, *(check.value for check in checks))]
        others = (*table.shape[:dim], 1, *table.shape[dim + 1 :])
        fixed = sizes | dict(zip(recipe.loops, np.indices(others)))
        trips = len(range(0, table.shape[dim], abs(step)))

        counters += check_stepping(indices, loop, range(min(trips, 40)), fixed)
    assert counters > 50


def test_counters_follow_random_expressions():
    counters = 0
    for random in seeded(300):
        indices = [random_index(random, random.randint(2, 5)).index for _ in range(2)]
        loop = random.choice([LANE, SIGNED])

        counters += check_stepping(indices, loop, range(loop.low, loop.high + 1), POINTS)
    assert counters > 50


@pytest.mark.parametrize("width", [7, Symbol("width", 1, MAX_SIZE)], ids=str)
@pytest.mark.parametrize("step", [1, 16, -1])
def test_a_padded_convolution_steps_without_dividing(width, step):
    windows = (
        ("pad", 1, 1, 1),
        ("embed", 1, (3, 9), (1, 1)),
        ("pad", 3, 1, 1),
        ("embed", 3, (3, width), (1, 1)),
    )
    as_matrix = ("pass_through", (0, 1, 3, 2, 4)), ("merge", 0, 3), ("merge", 1, 2)
    recipe = Recipe((8, 9, width), windows + as_matrix)
    offset, checks = recipe.address
    for walked in recipe.loops:
        loop = axis(walked.high // abs(step) + 1)
        walk = {walked: step * loop + (walked.high if step < 0 else 0)}
        indices = [substitute(x, walk) for x in (offset, *(check.value for check in checks))]

        assert divisions_left(indices, loop) == []
