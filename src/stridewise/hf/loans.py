"""The f32 copies of quantized weights that are lent to whoever reads them outside a trace.

A copy becomes the module's parameter if it turns out to have been edited. A model that PyTorch runs
keeps its copies.
"""

from __future__ import annotations

import contextvars
import math
import operator
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stridewise.frontend.threads import tracing
from stridewise.hf.codes import Codes, buffer_names
from stridewise.hf.guards import Guard, GuardSet
from stridewise.hf.weight_guards import WeightGuard, aliases, is_marked, layout_guards, mark
from stridewise.support.contexts import setting

_IDLE_CALLS = 256
_REQUIRES_GRAD = operator.attrgetter("requires_grad")

_loans: list[Loan] = []
"""Those that no `WideCopies` keeps."""
_keepers: weakref.WeakSet[WideCopies] = weakref.WeakSet()
_keeper = contextvars.ContextVar["WideCopies | None"]("keeper", default=None)


class Loan:
    """The f32 copy of a quantized weight, for as long as anyone can write to it."""

    def __init__(
        self, lender: nn.Module, name: str, source: Codes, install: Callable[[Loan], None]
    ) -> None:
        """`install` makes the copy the parameter of each module that shares the codes."""
        self.lender, self.name, self.source, self._install = lender, name, source, install
        with torch.inference_mode(False):
            self.weight = nn.Parameter(source.dequantized(), requires_grad=False)
        mark(self.weight)
        self._placement = self._place()

    def is_of(self, module: nn.Module, name: str) -> bool:
        return getattr(module, buffer_names(name)[0], None) is self.source.quantized.codes

    def is_touched(self) -> bool:
        return not is_marked(self.weight) or self._place() != self._placement

    def guards(self) -> list[Guard]:
        """Any later edit of the copy breaks one of these."""
        is_frozen = Guard(_REQUIRES_GRAD, self.weight, False)
        return [Guard(is_marked, self.weight, True), is_frozen, *layout_guards(self.weight)]

    def _place(self) -> list[Any]:
        return [x.value for x in layout_guards(self.weight)]  # A guard would hold the copy.

    def is_edited(self) -> bool:
        if self.weight.requires_grad or self.weight.dtype is not torch.float32:
            return True
        if not self.is_touched():
            return False
        original = self.source.dequantized()
        return not torch.equal(self.weight.view(torch.int32), original.view(torch.int32))

    def is_returned(self) -> bool:
        """Whether no one else holds the copy, or a view of it. If so, it is freed."""
        if aliases(self.weight):
            return False
        reference = weakref.ref(self.weight)
        del self.weight
        if (weight := reference()) is not None:
            self.weight = weight
        return weight is None

    def adopt(self) -> None:
        """End the loan, and keep the copy in place of the codes."""
        if self in _loans:
            _loans.remove(self)
        self._install(self)


class WideCopies:
    """The f32 copies that a model reads in PyTorch, which take longer to make than to use."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._room = most_bytes
        self.loans: dict[tuple[int, ...], Loan] = {}
        self._read: set[tuple[int, ...]] = set()
        self._calls = 0
        self._watch()

    def _watch(self) -> None:
        sources = (x for loan in self.loans.values() for x in loan.source.quantized)
        self._sources = dict(enumerate(x for x in sources if x is not None))
        self._guard = WeightGuard(self._sources)
        self._untouched = GuardSet(x for loan in self.loans.values() for x in loan.guards())

    def settle(self) -> None:
        if not self._untouched.hold():
            self._adopt_edits()

    def _adopt_edits(self) -> None:
        edited = {key for key, loan in self.loans.items() if loan.is_edited()}
        for key in edited:
            self.loans[key].adopt()
        self._keep_only(self.loans.keys() - edited)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._guard.written(self._sources):
            self._keep_only(())
        count = len(self.loans)
        try:
            with setting(_keeper, self):
                yield
        finally:
            if len(self.loans) != count:
                self._adopt_edits()

    def weight(self, source: Codes, lend: Callable[[], Loan]) -> nn.Parameter | None:
        """The copy of `source`, unless there is no room for it."""
        if (key := tuple(map(id, source.quantized))) not in self.loans:
            if self._room <= 0:
                return None
            self.loans[key] = lend()
            self._room -= self.loans[key].weight.nbytes
            _keepers.add(self)
        self._read.add(key)
        return self.loans[key].weight

    def count_call(self) -> None:
        """Now and then, free the copies that no call has read since the last time."""
        self._calls += 1
        if self.loans and not self._calls % _IDLE_CALLS:
            with tracing:
                self._keep_only(self._read)
                self._read = set()

    def _keep_only(self, keys: Collection[tuple[int, ...]]) -> None:
        if self._guard.written(self._sources):  # The next guard would not know of that write.
            keys = ()
        self.loans = {key: x for key, x in self.loans.items() if key in keys}
        self._watch()


def settle_loans() -> None:
    """Keep the edits that were made to stored matrices, and free the copies that were only read."""
    with tracing:
        for loan in [*_loans]:
            if loan.is_edited():
                loan.adopt()
            elif loan.is_returned():
                _loans.remove(loan)
        for keeper in _keepers:
            keeper.settle()


def kept_copy(source: Codes, lend: Callable[[], Loan]) -> nn.Parameter | None:
    """The copy that the `WideCopies` in use has for `source`, if it has room for one."""
    return keeper.weight(source, lend) if (keeper := _keeper.get()) else None


def open_loan(loan: Loan) -> Loan:
    _loans.append(loan)
    return loan


def find_loan(module: nn.Module, name: str) -> Loan | None:
    # A tracer may have copied the module, or swapped its buffers, but not both.
    for loan in _loans:
        if (loan.lender is module and loan.name == name) or loan.is_of(module, name):
            return loan
    return None


def loan_of(weight: nn.Parameter | None) -> Loan | None:
    kept = (x for keeper in _keepers for x in keeper.loans.values())
    return next((x for x in (*_loans, *kept) if x.weight is weight), None)


def cancel_loans(module: nn.Module, name: str) -> None:
    """Forget the copies of codes that are about to be overwritten."""
    _loans[:] = [x for x in _loans if not x.is_of(module, name)]
