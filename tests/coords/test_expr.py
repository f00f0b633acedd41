"""The simplifier and the prover, against integer arithmetic at every point."""

import itertools
import pickle
from random import Random

import numpy as np
import pytest

from coords import seeded
from coords.random_indices import LANE, POINTS, ROW, SIGNED, SIZE, UP_TO_ROW, computed, random_index
from stridewise.coords import (
    MAX_SIZE,
    Symbol,
    Var,
    at_most,
    axis,
    bounds,
    ceil_div,
    flatten,
    minimum,
    round_up,
    substitute,
    unflatten,
    within,
)
from stridewise.coords.expr import rejoin

LENGTH, HEADS = Symbol("length", 1, MAX_SIZE), Symbol("heads", 1, MAX_SIZE)


def test_simplifying_keeps_the_value():
    for random in seeded(600):
        x, values = random_index(random, depth=random.randint(1, 5))

        assert (computed(x) == values).all(), x
        assert (computed(rejoin(x)) == values).all(), x


def test_substituting_keeps_the_value():
    for random in seeded(400):
        seed, depth = random.random(), random.randint(1, 4)
        new = {}
        for var in random.sample([UP_TO_ROW, LANE, SIGNED], random.randint(1, 3)):
            # A formula is simplified under its variables' ranges, so replacements stay in them.
            new[var] = random_index(random, random.randint(0, 2)).index % var.extent + var.low
        moved = POINTS | {var: computed(index) for var, index in new.items()}
        x, expected = random_index(Random(seed), depth, moved)

        assert (computed(substitute(x, new)) == expected).all(), (x, new)


def test_bounds_hold_even_where_a_divisor_is_zero():
    for random in seeded(600):
        x = random_index(random, depth=random.randint(1, 5), zero_divisors=True).index
        low, high = bounds(x)

        assert low <= computed(x).min() and computed(x).max() <= high, x


def test_prover_claims_nothing_false_and_most_that_is_tight():
    proofs = []
    for random in seeded(500):
        a, b = (random_index(random, random.randint(0, 4), zero_divisors=True).index for _ in "ab")
        gaps = computed(b) - computed(a)
        least, most = int(gaps.min()), int(gaps.max())

        # Each claim is false by exactly one, where an unsound rule shows first.
        assert not at_most(a + least + 1, b), (a, b)
        assert not at_most(b, a + most - 1), (a, b)
        proofs += [at_most(a + least, b), at_most(b, a + most)]
    assert np.mean(proofs) > 0.6


def test_equal_polynomials_are_one_object():
    # Python hashes -1 and -2 alike, which must not leave two atoms without an order.
    wide = axis(100)
    atoms = [minimum(SIGNED, -1), minimum(SIGNED, -2), -wide // 7, -2 * wide // 7, ROW, SIZE]
    atoms += [Var("x", -1, 5), Var("x", -2, 5), Var("n", 1, 4)]
    for a, b in itertools.combinations(atoms, 2):
        assert a + b is b + a
        assert a * b is b * a
        assert pickle.loads(pickle.dumps(a * b)) is a * b


@pytest.mark.parametrize("shape", [(5, 4, 3), (2, 7, 6, 2), (HEADS, LENGTH, 8), (3, HEADS, LENGTH)])
def test_flatten_and_unflatten_cancel(shape):
    coords = tuple(map(axis, shape))
    offset = axis(np.prod(shape, dtype=object))

    assert unflatten(flatten(coords, shape), shape) == coords
    assert flatten(unflatten(offset, shape), shape) is offset


def test_prover_settles_what_tiling_needs():
    whole_tile, any_tile, lane = axis(LENGTH // 8), axis(ceil_div(LENGTH, 8)), axis(8)
    lane_in_tail = axis(minimum(8, LENGTH - 8 * any_tile))

    assert within(8 * whole_tile + lane, LENGTH)
    assert within(8 * any_tile, LENGTH)
    assert within(8 * any_tile + lane_in_tail, LENGTH)
    assert within(8 * any_tile + lane, round_up(LENGTH, 8))
    assert not within(8 * any_tile + lane, LENGTH)
    assert within(axis(HEADS) * LENGTH + axis(LENGTH), HEADS * LENGTH)
