"""Whether what a call changes in Python's objects matters to the next call.

A compiled model repeats none of it. That is harmless for a note, a log or a cache. Anything else
is refused, by its name and its line.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any

from torch._subclasses import FakeTensor

from stridewise.errors import UnsupportedError
from stridewise.frontend import reach, runs
from stridewise.frontend.memory import storages
from stridewise.frontend.runs import Meanings, Run
from stridewise.frontend.snapshot import ABSENT, Change, Snapshot, contents, holds, is_tensor, parts

_DEEPEST = 8


def is_log(change: Change, snapshot: Snapshot) -> bool:
    """Whether it is a list that the model only adds to."""
    variable = change.name.partition("[")[0].rpartition(".")[2]
    return change.is_growth and not snapshot.reach.reads(variable)


def find_state(
    model: Any,
    snapshot: Snapshot,
    changes: Sequence[Change],
    first: Run,
    run_again: Callable[[], Run],
    live: Collection[int],
) -> Change | None:
    """The one of the first run's `changes` that makes calls depend on each other, if any does."""
    between = Snapshot(model)
    try:
        second = run_again()
    except Exception:
        return changes[0]
    finally:
        later = between.changes()
        between.undo()
    if leaked := runs.carried(first, second, live):
        return next((x for x in changes if _storages_in(x.new) & leaked), changes[0])
    for change in later:
        is_note = change.cell.has_attributes and not snapshot.reach.reads(change.key)
        if not (is_note or is_log(change, snapshot) or _alike(change.old, change.new)):
            return next((x for x in changes if change.name.startswith(x.name)), changes[0])
    earlier = set(first.nodes)
    read = (x for node in second.nodes for x in node.all_input_nodes if x in earlier)
    caches = {x for node in read for x in storages(node)} - set(live)
    meanings, positions = Meanings(), range(len(first.inputs))
    if meanings.of(first, positions, caches) != meanings.of(second, positions):
        return next((x for x in changes if not holds(x.new, is_tensor)), changes[0])
    return None


def refusal(change: Change, snapshot: Snapshot, run_again: Callable[[], Any]) -> UnsupportedError:
    snapshot.undo()
    line = _line_of(change, snapshot.reach.code, run_again)
    if reach.is_a(change.cell.found.value, reach.GENERATORS):
        return UnsupportedError(
            f"The model draws random numbers in Python, from '{change.name}'{line}. A compiled "
            "model would repeat the first draw. Use torch.rand, or pass them in as an argument."
        )
    verb = "assigns to" if change.cell.has_attributes or holds(change.old, is_tensor) else "changes"
    return UnsupportedError(
        f"The model reads '{change.name}' and {verb} it{line}, so each call depends on the one "
        "before. To carry state between calls, use a buffer whose shape and dtype stay, or pass "
        "it in and return it."
    )


def _storages_in(value: Any) -> set[int]:
    fakes = (x for x in contents(value) if isinstance(x, FakeTensor))
    return {x.untyped_storage()._cdata for x in fakes}


def _alike(old: Any, new: Any, depth: int = 0) -> bool:
    """Whether they differ at most in their tensors, which the graph accounts for."""
    if old is new or (is_tensor(old) and is_tensor(new)) or depth == _DEEPEST:
        return True
    if type(old) is not type(new) or ABSENT is old:
        return False
    ours, theirs = parts(old), parts(new)
    if not (ours or theirs):
        return " at 0x" in repr(old) or repr(old) == repr(new)
    return ours.keys() == theirs.keys() and all(
        _alike(x, theirs[k], depth + 1) for k, x in ours.items()
    )


def _line_of(change: Change, code: Collection[CodeType], run: Callable[[], Any]) -> str:
    """Run the model line by line, to see which one makes the change."""
    reading = change.cell.read().get(change.key, ABSENT)
    change, latest, found = change._replace(old=reading), "", ""

    def step(frame: Any, event: str, _: Any) -> Any:
        nonlocal latest, found
        if found or frame.f_code not in code:
            return None
        if change.is_in_effect():
            found = latest
        here = frame.f_back if event == "return" else frame
        if here.f_code in code:
            latest = f" at {here.f_code.co_filename}:{here.f_lineno}"
        return step

    debugger = sys.gettrace()
    sys.settrace(step)
    try:
        with contextlib.suppress(Exception):
            run()
    finally:
        sys.settrace(debugger)
    return found
