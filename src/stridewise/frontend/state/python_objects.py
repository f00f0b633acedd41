"""Refuses a model whose calls depend on each other through the state of Python objects.

A compiled model repeats none of a call's changes to Python objects. That is harmless for an
attribute that is never read (a "note"), a log or a cache. Any other change is refused, with its
name and its line.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any

from stridewise.errors import UnsupportedError
from stridewise.frontend.state import line_tracing, reachable, runs
from stridewise.frontend.state.runs import Run, ValueNumbering
from stridewise.frontend.state.snapshot import (
    ABSENT,
    Change,
    Snapshot,
    contents,
    holds,
    is_tensor,
    parts,
)
from stridewise.support.contexts import setting
from stridewise.torch_private import BUFFERS, FakeTensor, storage_id

_DEEPEST = 8
_refuses_records = ContextVar("refuses_records", default=False)


def records_refused() -> contextlib.AbstractContextManager[None]:
    """Also refuse a model that only logs tensors, for a caller that can fall back to eager."""
    return setting(_refuses_records, True)


def refuse_state(
    model: Any, snapshot: Snapshot, first: Run, run_again: Callable[[], Run], live: Collection[int]
) -> None:
    """Raise if a later call would differ from `first`, the run that has just been traced.

    `live` has the storages of the buffers that the model writes.
    """
    code, entropy, changes = snapshot.reach.code, snapshot.reach.entropy(), snapshot.changes()
    if changes and _refuses_records.get():
        varying = runs.varying(first, live)
        for change in changes:
            is_record = not change.cell.has_attributes and BUFFERS not in change.cell.found.name
            if is_record and _storages_in(change.new) & varying:
                raise UnsupportedError(f"it records tensors in '{change.name}'.")
    changes = [x for x in changes if not x.is_growth or snapshot.reach.reads(x.variable)]
    for draw in (x for x in changes if x.is_draw):
        if not line_tracing.are_draws_unused(draw, code, run_again):
            raise UnsupportedError(
                f"The model draws random numbers in Python, from '{draw.name}'"
                f"{line_tracing.line_of(draw, code, run_again)}. A compiled model would "
                "repeat the first draw. Use torch.rand, or pass them in as an argument."
            )
    changes = [x for x in changes if not x.is_draw]
    if not (changes or entropy):
        return
    suspects = _suspects(model, snapshot, changes, first, run_again, live)
    if suspects is None:
        return
    if not (suspects := suspects or changes):
        raise UnsupportedError(
            f"The model computes something else on each call, probably by {entropy}. A compiled "
            "model would repeat the first value. Use torch.rand, or pass it in as an argument."
        )
    change = suspects[0]
    snapshot.undo()
    if change.cell.write:
        line = line_tracing.line_of(change, code, run_again)
    else:  # An iterator cannot be rewound, so we cannot watch it advance again.
        line = reachable.line_naming(change.variable, code)
    verb = "assigns to" if change.cell.has_attributes or holds(change.old, is_tensor) else "changes"
    raise UnsupportedError(
        f"The model reads '{change.name}' and {verb} it{line}, "
        "so each call depends on the one before. To carry state between calls, use a buffer whose "
        "shape and dtype stay, or pass it in and return it."
    )


def _suspects(
    model: Any,
    snapshot: Snapshot,
    changes: Sequence[Change],
    first: Run,
    run_again: Callable[[], Run],
    live: Collection[int],
) -> list[Change] | None:
    """Run again. Return None if calls are independent, or else the changes likely to blame."""
    between = Snapshot(model)
    try:
        second = run_again()
    except Exception:
        return []
    finally:
        later = [x for x in between.changes() if not x.is_draw]
        between.undo()
    kept = runs.kept(first, second) - set(live) - runs.scratch(second)
    if leaked := kept & (runs.varying(first, live) | runs.written_storages(second.nodes)):
        return [x for x in changes if _storages_in(x.new) & leaked]
    for change in later:
        is_note = (
            change.cell.has_attributes
            and change.key in snapshot.reach.words
            and not snapshot.reach.reads(change.key)
        )
        is_log = change.is_growth and not snapshot.reach.measures(change.variable)
        if not (is_note or is_log or _alike(change.old, change.new)):
            return [x for x in changes if change.name.startswith(x.name)]
    numbering, positions = ValueNumbering(), range(len(first.inputs))
    if numbering.of(first, positions, caches=kept) != numbering.of(second, positions):
        return [x for x in changes if not holds(x.new, is_tensor)]
    return None


def _storages_in(value: Any) -> set[int]:
    fakes = (x for x in contents(value) if isinstance(x, FakeTensor))
    return {storage_id(x) for x in fakes}


def _alike(old: Any, new: Any, depth: int = 0) -> bool:
    """Whether `old` and `new` differ at most in their tensors, which `ValueNumbering` compares."""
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
