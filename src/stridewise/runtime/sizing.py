"""Putting the sizes of a call into a plan, once for each set of sizes."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from stridewise.coords import Index, Var, evaluate
from stridewise.dtypes import DType
from stridewise.runtime.allocation import aligned
from stridewise.runtime.plan import Code, Plan

CACHED_SHAPES = 256
"""For how many sets of sizes a model keeps what it has worked out."""

Prepared = TypeVar("Prepared")


class SizedPlan(NamedTuple):
    """The numbers that a plan's sizes and offsets come to in one call."""

    sizes: Mapping[Var, int]
    value: Callable[[Index], int]
    """Evaluates any other index at these sizes."""
    arguments: list[list[tuple[int, int]]]
    """For each step, the region and the offset of each argument."""
    arena_bytes: int
    outputs: tuple[tuple[tuple[int, ...], DType], ...]


def size_plan(plan: Plan[Code], sizes: Mapping[Var, int]) -> SizedPlan:
    value = functools.cache(lambda index: evaluate(index, sizes))
    arguments = [[(region, value(x)) for region, x in step.arguments] for step in plan.steps]
    outputs = tuple((tuple(map(value, shape)), dtype) for dtype, shape in plan.outputs)
    return SizedPlan(sizes, value, arguments, value(plan.arena_bytes), outputs)


class PlanRunner(ABC, Generic[Code, Prepared]):
    """Runs a plan on one kind of device, from launch tables that it caches by the sizes."""

    def __init__(self, plan: Plan[Code]) -> None:
        self.plan = plan
        self._prepared: dict[tuple[tuple[Var, int], ...], Prepared] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(aligned(x.data.size) for x in self.plan.weights)

    @property
    def arena_bytes(self) -> Index:
        return self.plan.arena_bytes

    def prepared(self, sizes: Mapping[Var, int]) -> Prepared:
        key = tuple(sizes.items()) if sizes else ()
        if (prepared := self._prepared.get(key)) is None:
            prepared = self._prepare(size_plan(self.plan, dict(key)))
            if len(self._prepared) >= CACHED_SHAPES:
                self._prepared.clear()
            self._prepared[key] = prepared
        return prepared

    @abstractmethod
    def _prepare(self, sized: SizedPlan) -> Prepared:
        """All that a call at these sizes needs besides its tensors."""
