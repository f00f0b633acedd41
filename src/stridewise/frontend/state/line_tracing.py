"""Runs a model under `sys.settrace`, to find where it changes state and how it uses a value."""

from __future__ import annotations

import contextlib
import dis
import sys
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any

from stridewise.frontend.state.snapshot import Change


def line_of(change: Change, code: Collection[CodeType], run: Callable[[], Any]) -> str:
    """The line at which `run` first makes `change`, as " at file:line", or ""."""
    change, latest, found = change.from_now(), "", ""

    def step(frame: FrameType, event: str) -> None:
        nonlocal latest, found
        if not found and change.is_in_effect():
            found = latest
        here = frame.f_back if event == "return" else frame
        if here and here.f_code in code:
            latest = f" at {here.f_code.co_filename}:{here.f_lineno}"

    with contextlib.suppress(Exception):
        _step_through(run, code, step)
    return found


def are_draws_unused(change: Change, code: Collection[CodeType], run: Callable[[], Any]) -> bool:
    """Whether each number that `run` draws from the generator goes to a variable that is not read.

    LayerDrop draws one for each layer, and looks at it only in training.
    """
    change, is_used = change.from_now(), False
    lines: dict[FrameType, int] = {}
    holders: set[tuple[FrameType, str]] = set()

    def step(frame: FrameType, event: str) -> None:
        nonlocal change, is_used
        if event != "opcode" and change.is_in_effect():
            change, variable = change.from_now(), _variable_set(frame.f_code, lines.get(frame))
            is_used |= not variable
            holders.add((frame, variable))
            frame.f_trace_opcodes = True
        if event == "line":
            lines[frame] = frame.f_lineno
        elif event == "opcode":
            at = next(x for x in dis.get_instructions(frame.f_code) if x.offset == frame.f_lasti)
            names = at.argval if type(at.argval) is tuple else (at.argval,)
            is_used |= "LOAD_FAST" in at.opname and any((frame, x) in holders for x in names)

    _step_through(run, code, step)
    return not (is_used or change.is_in_effect())


def _variable_set(code: CodeType, line: int | None) -> str:
    """The local variable `v`, if this line has the form `v = f(...)` with one call, or else ""."""
    steps = [x for x in dis.get_instructions(code) if x.positions and x.positions.lineno == line]
    names = [x.opname for x in steps]
    is_plain = names[-2:] == ["CALL", "STORE_FAST"] and names.count("CALL") == 1
    return steps[-1].argval if is_plain else ""


def _step_through(
    run: Callable[[], Any], code: Collection[CodeType], step: Callable[[FrameType, str], None]
) -> None:
    def follow(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code not in code:
            return None
        step(frame, event)
        return follow

    debugger = sys.gettrace()
    sys.settrace(follow)
    try:
        run()
    finally:
        sys.settrace(debugger)
