"""What a user asks of narrowing: a policy for each kind of value, and promised ranges."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias, get_args

from stridewise.errors import InputError

Policy: TypeAlias = Literal["keep", "safe", "force"]
Promises: TypeAlias = tuple[tuple[str, int, int], ...]
"""The name of an input, and the least and the greatest value that it may hold."""


@dataclass(frozen=True, kw_only=True)
class Narrow:
    """What becomes of each kind of 64-bit value.

    "keep" leaves it. "safe" makes it 32-bit and changes no result, or raises a `NarrowingError`.
    "force" makes it 32-bit even where that changes results, and says so in the report.
    """

    sizes: Policy = "safe"
    scalar_floats: Policy = "safe"
    int_tensors: Policy = "safe"
    float_tensors: Policy = "safe"

    def __post_init__(self) -> None:
        for case, policy in asdict(self).items():
            if not isinstance(policy, str) or policy not in get_args(Policy):
                raise InputError(f'{case} must be "keep", "safe" or "force", not {policy!r}.')


KEEP = Narrow(sizes="keep", scalar_floats="keep", int_tensors="keep", float_tensors="keep")


def read_promises(ranges: Any) -> Promises:
    """The `ranges` option, checked."""
    if not isinstance(ranges, Mapping | None):
        raise InputError(f"ranges must map argument names to (low, high), not {ranges!r}.")
    promises = []
    for name, ends in (ranges or {}).items():
        try:
            low, high = map(operator.index, ends)
        except (TypeError, ValueError):
            low, high = 1, 0
        if low > high:
            raise InputError(
                f"ranges[{name!r}] must be two integers, the least first, not {ends!r}."
            )
        promises.append((str(name), low, high))
    return tuple(promises)
