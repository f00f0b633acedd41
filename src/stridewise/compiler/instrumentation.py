"""Verifying and dumping between passes, as `STRIDEWISE_DEBUG` asks.

Its value is a list of words, with commas between them. A form's name or a pass's name selects what
is dumped to stderr, and `all` selects everything. `verify` dumps nothing. Any word turns on the
verifiers.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stridewise.errors import InputError, VerificationError
from stridewise.ir.loop_verifier import verify_graph, verify_nests
from stridewise.ir.nests import Nests
from stridewise.ir.program import Program
from stridewise.ir.stages import Graph
from stridewise.ir.text import graph_text, nests_text
from stridewise.ir.verifier import verify
from stridewise.kernel.ir import Kernel
from stridewise.kernel.text import kernel_text
from stridewise.kernel.verifier import verify_kernel
from stridewise.mlir.program import mlir_text
from stridewise.support.debug_hooks import PASS_NAMES, PassRun, debug_words, observing
from stridewise.targets.families import FAMILIES, family


class Form(NamedTuple):
    name: str
    kind: type
    verify: Callable[[Any], object]
    text: Callable[[Any], str]


FORMS = (
    Form("program", Program, verify, functools.partial(mlir_text, elide_weights=True)),
    Form("stages", Graph, verify_graph, graph_text),
    Form("nests", Nests, verify_nests, nests_text),
    Form("kernel", Kernel, verify_kernel, kernel_text),
)


@contextlib.contextmanager
def instrumented() -> Iterator[None]:
    """Watch the passes that this thread runs, if the environment asks for that."""
    words = debug_words()
    for name in FAMILIES if words else ():
        family(name)  # Its passes get their names as they are imported.
    known = ["all", "verify", *(form.name for form in FORMS), *sorted(PASS_NAMES)]
    if unknown := sorted(words.difference(known)):
        raise InputError(f"STRIDEWISE_DEBUG has {unknown[0]!r}. It takes: {', '.join(known)}.")
    with observing(_Instrument(words)) if words else contextlib.nullcontext():
        yield


@dataclass
class _Instrument:
    words: frozenset[str]
    _dumped: set[str] = field(default_factory=set, compare=False)

    def __call__(self, event: object) -> None:
        if isinstance(event, PassRun):
            self._dump(event)  # First, so that a broken form can be seen.
            _verify(event)

    def _dump(self, run: PassRun) -> None:
        """Write what the pass took, unless that was written already, and what it changed it to."""
        before, after = self._text(run.before, run.name), self._text(run.after, run.name)
        if before and before not in self._dumped:
            self._write(f"before {run.name}", before)
        if after and after != before:
            self._write(f"after {run.name}", after)

    def _text(self, x: object, pass_name: str) -> str:
        """The text of `x` if it is a form and is selected, and else nothing."""
        form = _form_of(x)
        is_selected = form and not self.words.isdisjoint(("all", form.name, pass_name))
        return form.text(x).rstrip() if form and is_selected else ""

    def _write(self, heading: str, text: str) -> None:
        self._dumped.add(text)
        sys.stderr.write(f"// ----- {heading} -----\n{text}\n\n")


def _form_of(x: object) -> Form | None:
    return next((form for form in FORMS if isinstance(x, form.kind)), None)


def _verify(run: PassRun) -> None:
    form = _form_of(run.after)
    assert form, f"the pass {run.name} did not return a form"
    try:
        if run.after is not run.before:
            form.verify(run.after)
    except VerificationError as error:
        # The fault is the compiler's own, so it must not pass for a reason to fall back to eager.
        raise AssertionError(f"{run.name} broke a rule of the {form.name} form. {error}") from error
