"""Strides and vector lengths, against the addresses that a chain really reaches."""

import numpy as np
import pytest

from coords import seeded
from coords.random_chains import INVALID, N, Recipe, random_recipe
from coords.random_indices import computed
from stridewise.coords import Var, stride, vector_length

LIMIT = 16


def is_safe(recipe: Recipe, dim: int, length: int) -> bool:
    """Whether each aligned group is all invalid, or all valid and at consecutive addresses."""
    for _, table in recipe.instances():
        lines = np.moveaxis(table, dim, -1)
        for start in range(0, lines.shape[-1], length):
            group = lines[..., start : start + length]
            plain = (group != INVALID).all(-1) & (np.diff(group) == 1).all(-1)
            if not (plain | (group == INVALID).all(-1)).all():
                return False
    return True


def best_length(recipe: Recipe, dim: int) -> int:
    return next(length for length in (16, 8, 4, 2, 1) if is_safe(recipe, dim, length))


def found_length(recipe: Recipe, dim: int) -> int:
    return vector_length(*recipe.address, recipe.loops[dim], LIMIT)


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_a_stride_separates_all_valid_neighbours(symbolic):
    found = []
    for random in seeded(200):
        recipe = random_recipe(random, symbolic)
        for dim, loop in enumerate(recipe.loops):
            step = stride(recipe.address[0], loop)
            found.append(step is not None)
            for sizes, table in recipe.instances() if found[-1] else ():
                points = sizes | dict(zip(recipe.loops, np.indices(table.shape)))
                lines, steps = (np.moveaxis(x, dim, 0) for x in (table, computed(step, points)))
                valid = (lines[1:] != INVALID) & (lines[:-1] != INVALID)

                assert (lines[1:] - lines[:-1] == steps[:-1])[valid].all(), (recipe, dim)
    assert np.mean(found) > 0.7


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
def test_vector_length_is_never_overstated_and_usually_the_best(symbolic):
    is_best = []
    for random in seeded(300):
        recipe = random_recipe(random, symbolic)
        for dim in range(len(recipe.loops)):
            found, best = found_length(recipe, dim), best_length(recipe, dim)

            assert is_safe(recipe, dim, found), (recipe, dim)
            # Any length is safe for a dimension with no two valid neighbours, and none is useful.
            lines = (np.moveaxis(table, dim, 0) != INVALID for _, table in recipe.instances())
            if best > 1 and any((valid[1:] & valid[:-1]).any() for valid in lines):
                is_best.append(found == best)
    print(f"the best length for {np.mean(is_best):.1%} of {len(is_best)} vectorizable dimensions")
    assert np.mean(is_best) > 0.8


KNOWN = {
    # rocMLIR's rules overstate these three, as 2, 4 and 4.
    "uneven pad": (Recipe((7,), (("pad", 0, 2, 3),)), 1),
    "misaligned merge": (
        Recipe((2, 8), (("slice", 1, 0, 4), ("merge", 0, 2), ("slice", 0, 1, 5))),
        1,
    ),
    "misaligned broadcast": (Recipe((4,), (("broadcast", 0, 8), ("slice", 0, 1, 5))), 1),
    # The digits of sizes 4 and 3 meet again, so 4 is safe though it does not divide 3.
    "re-merging": (Recipe((5, 8, 3), (("slice", 1, 0, 4), ("merge", 0, 3))), 4),
    "aligned pad": (Recipe((8,), (("pad", 0, 4, 4),)), 4),
    "aligned broadcast": (Recipe((8,), (("broadcast", 0, 24),)), 8),
    "symbolic rows": (Recipe((N, 8), (("pad", 0, 1, 1), ("merge", 0, 2)), (N,)), 8),
    "symbolic columns": (Recipe((3, 4 * N), (("pad", 1, 4, 0), ("merge", 0, 2)), (N,)), 4),
}


@pytest.mark.parametrize(("recipe", "length"), KNOWN.values(), ids=KNOWN)
def test_known_vector_lengths(recipe, length):
    assert found_length(recipe, 0) == best_length(recipe, 0) == length


def test_groups_are_aligned_to_where_the_dimension_starts():
    for start, length in [(1, 1), (2, 2), (4, 4)]:
        dim = Var("i", start, start + 7)

        assert vector_length(dim % 4, (), dim, LIMIT) == length
