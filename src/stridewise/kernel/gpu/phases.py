"""A loop whose iterations may overlap, as schedules write it and before it is pipelined."""

from __future__ import annotations

from stridewise.coords import Var
from stridewise.kernel import ir


class Phase(ir.Block):
    """A part of an iteration. It may use earlier phases' registers, but not their variables."""

    time: int
    """When it runs, counted from the start of its iteration."""


class Pipeline(ir.Block):
    """A loop from zero that starts an iteration every `interval` units of time: once a round.

    Its body is phases. Any other statement among them runs in every round, for no iteration.
    An iteration must write all that it reads of the workgroup buffers that the loop writes.
    """

    variable: Var
    interval: int

    @property
    def phases(self) -> list[Phase]:
        return [statement for statement in self.body if isinstance(statement, Phase)]

    def delay(self, phase: Phase) -> int:
        """How many rounds after its iteration began `phase` runs."""
        return phase.time // self.interval

    def in_round_order(self) -> list[Phase]:
        """The phases as one round meets them. At equal times, the older iteration goes first."""
        return sorted(self.phases, key=lambda x: (x.time % self.interval, -self.delay(x)))
