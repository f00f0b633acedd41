"""Machine operations: each gives its index's value, and its flags hold at every point."""

import operator
from collections import Counter

import numpy as np
import pytest

from coords import seeded
from coords.random_indices import computed, random_index
from stridewise.coords import Var, axis
from stridewise.coords.arithmetic import Operation, last_operation

MEANINGS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "smin": np.minimum,
}


def execute(index, bits: int, seen: Counter) -> np.ndarray:
    """The value of `index` from its operations alone, checking what each one promises."""
    if isinstance(index, int | Var):
        return computed(index)
    operation = last_operation(index, bits)
    left, right = execute(operation.left, bits, seen), execute(operation.right, bits, seen)
    if operation.opcode in ("udiv", "urem", "floordiv", "floormod"):
        assert right.min() > 0, operation
    if operation.opcode in ("udiv", "urem"):
        assert left.min() >= 0, operation
    result = MEANINGS[operation.opcode](left, right)
    values = np.stack([left, right, result])
    low, high = int(values.min()), int(values.max())
    if operation.nsw:
        assert -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1), operation
    if operation.nuw:
        assert low >= 0 and high < 2**bits, operation
    seen.update([operation.opcode, *(flag for flag in ("nsw", "nuw") if getattr(operation, flag))])
    return result


@pytest.mark.parametrize("bits", [4, 6, 64])
def test_operations_give_the_value_and_keep_their_promises(bits):
    seen = Counter()
    for random in seeded(300):
        index = random_index(random, random.randint(1, 4), zero_divisors=True).index

        assert (execute(index, bits, seen) == computed(index)).all(), index
    assert seen.keys() == {*MEANINGS, "nsw", "nuw"}


def test_left_padding_is_not_marked_nuw():
    # With the flag, LLVM would fold the check `u - 1 < 7` to true.
    u = axis(8)

    assert last_operation(u - 1) == Operation("sub", u, 1, nsw=True, nuw=False)
    assert last_operation(u + 1) == Operation("add", u, 1, nsw=True, nuw=True)


@pytest.mark.parametrize(
    ("extent", "nsw", "nuw"),
    [(127, True, True), (128, False, True), (255, False, True), (256, False, False)],
)
def test_flags_end_exactly_at_the_limits(extent, nsw, nuw):
    operation = last_operation(axis(extent) + 1, bits=8)

    assert (operation.nsw, operation.nuw) == (nsw, nuw)
