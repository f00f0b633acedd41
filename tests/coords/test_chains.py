"""Chains of transforms, against tables of the element that each coordinate shows."""

import math

import numpy as np
import pytest

from coords import seeded
from coords.random_chains import INVALID, Recipe, concrete, random_recipe
from coords.random_indices import computed
from stridewise.coords import MAX_SIZE, Chain, Symbol, dims
from stridewise.coords.arrays import view

LENGTH = Symbol("length", 3, MAX_SIZE)

either_sizes = pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])


@either_sizes
def test_coordinates_and_validity(symbolic):
    for random in seeded(300):
        recipe = random_recipe(random, symbolic)
        coords, checks = recipe.chain.apply(recipe.loops)
        for sizes, table in recipe.instances():
            points = sizes | dict(zip(recipe.loops, np.indices(table.shape)))
            valid = np.ones(table.shape, bool)
            for check in checks:
                value, size = (computed(side, points) for side in check)
                holds = (value >= 0) & (value < size)
                assert not (check.never_holds and holds.any()), recipe
                valid &= holds

            assert concrete(recipe.chain.shape, sizes) == table.shape, recipe
            assert (valid == (table != INVALID)).all(), recipe
            if valid.any():
                expected = np.unravel_index(table[valid], concrete(recipe.source, sizes))
                found = [computed(coord, points)[valid] for coord in coords]
                assert np.array_equal(found, expected), recipe
                assert (computed(recipe.address[0], points) == table)[valid].all(), recipe


@either_sizes
def test_array_views(symbolic):
    for random in seeded(200):
        recipe = random_recipe(random, symbolic)
        for sizes, table in recipe.instances():
            shape = concrete(recipe.source, sizes)
            array = np.arange(math.prod(shape), dtype=random.choice(["i4", "f8"])).reshape(shape)
            backward = np.flip(np.flip(array).copy())
            array = random.choice([array, np.asfortranarray(array), backward])

            seen = view(array, recipe.chain, INVALID, sizes)

            assert seen.dtype == array.dtype, recipe
            assert np.array_equal(seen, table), recipe


def test_random_chains_use_all_nine_transforms():
    chains = [random_recipe(random, symbolic=False).chain for random in seeded(50)]

    assert len({step.transform for chain in chains for step in chain.maps}) == 9


def test_strided_views_share_memory():
    array = np.zeros((4, 10), np.float32)
    windows = Chain(array.shape).embed(1, (3, 4), (1, 2)).pass_through([2, 0, 1]).add_dim(0, 5)

    assert np.shares_memory(view(array, windows), array)


@pytest.mark.parametrize("size", [7, LENGTH], ids=str)
def test_only_checks_that_can_fail_are_kept(size):
    def count(chain):
        return len(chain.apply(dims(chain.shape))[1])

    line = Chain((size,))
    padded = line.pad(0, 1, 2)

    assert count(line.pad(0, 0, 0)) == 0
    assert count(padded) == 1
    assert count(padded.slice(0, 1, size + 1)) == 0
    assert count(padded.slice(0, 1, size + 2)) == 1
    assert count(padded.const_dim(0, 1)) == 0
    assert count(line.embed(0, (3, size - 2), (1, 1))) == 0
    assert count(line.embed(0, (3, size - 1), (1, 1))) == 1  # Only the sum leaves the tensor.
    assert count(line.embed(0, (3, (size - 3) // 2 + 1), (1, 2))) == 0
    assert count(line.embed(0, (size, 2), (1, -1))) == 1
    assert count(line.embed(0, (size, 2), (1, -1)).slice(0, 1, size)) == 0
    assert count(padded.embed(0, (3, size + 1), (1, 1)).const_dim(0, 1).slice(0, 0, size)) == 0


@pytest.mark.parametrize("length", [5, LENGTH], ids=str)
def test_splitting_heads_and_joining_them_needs_no_division(length):
    split = ("reshape", (2, length, 4, 8)), ("pass_through", (0, 2, 1, 3))
    join = ("pass_through", (0, 2, 1, 3)), ("reshape", (2 * length, 32))
    recipe = Recipe((2, length, 32), split + join)
    row, column = recipe.loops

    assert recipe.address == (32 * row + column, ())
