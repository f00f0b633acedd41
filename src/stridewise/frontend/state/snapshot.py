"""The Python state that a model can reach: what a call has changed in it, and how to undo that."""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import gc
import itertools
import operator
import pickle
import queue
import random
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise.frontend.state import reachable
from stridewise.frontend.state.reachable import Found, Reachable, is_a
from stridewise.frontend.threads import outside_the_trace
from stridewise.support.collector import collector_paused
from stridewise.torch_private import MEMBER_DICTS, FakeTensor

ABSENT: Any = object()

_LARGEST_ARRAY = 1 << 20
"""In bytes. A larger NumPy array is assumed to be read-only data, and is not copied."""
_ticks = itertools.count()
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Cell(NamedTuple):
    """A mutable object or variable, seen as a mapping from keys to its current parts."""

    found: Found
    label: Callable[[Any], str]
    """Gives the name of the part with a key, for error messages."""
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object] | None
    """Sets the part with a key. It is None for what cannot be rewound, such as an iterator."""
    has_attributes: bool = False


class Change(NamedTuple):
    cell: Cell
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        return self.cell.label(self.key)

    @property
    def variable(self) -> str:
        """The name of the attribute or variable by which code reaches the changed object."""
        return self.name.partition("[")[0].rpartition(".")[2]

    @property
    def is_growth(self) -> bool:
        """Whether a list has only had items added at its end."""
        is_list = is_a(self.cell.found.value, list | collections.deque)
        return (
            is_list and all(map(operator.is_, self.old, self.new)) and len(self.old) < len(self.new)
        )

    @property
    def is_draw(self) -> bool:
        return is_a(self.cell.found.value, reachable.GENERATORS)

    def from_now(self) -> Change:
        """A change of the same part from its present value, to detect when it changes again."""
        return self._replace(old=self.cell.read().get(self.key, ABSENT))

    def is_in_effect(self) -> bool:
        return not _same(self.cell.read().get(self.key, ABSENT), self.old)

    def undo(self) -> None:
        if self.cell.write:
            self.cell.write(self.key, self.old)


class Snapshot:
    @collector_paused()
    def __init__(self, model: Any) -> None:
        self.reach = Reachable(model)
        cells = [cell for found in self.reach.objects.values() for cell in _cells(found)]
        variables = self.reach.variables.items()
        cells += (_variable(space, key) for (_, key), space in variables if key in self.reach.words)
        self._before = [(cell, cell.read()) for cell in cells]

    def changes(self) -> list[Change]:
        changes = []
        for cell, before in self._before:
            now = cell.read()
            for key in {**before, **now}:
                old, new = before.get(key, ABSENT), now.get(key, ABSENT)
                if _same(old, new):
                    continue
                # An attribute that the model's code never names was set by another thread.
                is_named = key in self.reach.words or is_a(cell.found.value, reachable.SCHEDULES)
                if not cell.has_attributes or is_named or holds(new, is_tensor):
                    changes.append(Change(cell, key, old, new))
        return changes

    def undo(self) -> None:
        for change in self.changes():
            change.undo()

    def restore(self, is_leftover: Callable[[Any], bool]) -> None:
        """Undo the changes to the model, and those outside it if any of them holds a leftover.

        Changes outside the model are otherwise kept: a global flag may record work that cannot be
        done twice, such as registering an op.
        """
        changes = self.changes()
        is_littered = any(holds(x.new, is_leftover) for x in changes if not x.cell.found.is_owned)
        for change in changes:
            if is_littered or change.cell.found.is_owned:
                change.undo()


def is_tensor(value: Any) -> bool:
    return is_a(value, (torch.Tensor, *_SYMBOLS))


def is_traced(value: Any) -> bool:
    return is_a(value, (FakeTensor, *_SYMBOLS))


def holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    return any(map(is_wanted, contents(value)))


def contents(value: Any) -> Iterator[Any]:
    """`value` and the data in it, at any depth."""
    seen, pending = set(), [value]
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            pending += parts(value).values()


def parts(value: Any) -> dict[Any, Any]:
    found: dict[Any, Any] = reachable.attributes(value) if _has_data(value) else {}
    if is_a(value, dict):
        found |= dict.items(value)
    elif is_a(value, list | tuple | set | frozenset | collections.deque):
        found |= enumerate([*value])
    elif is_a(value, types.FunctionType):
        found |= enumerate(reachable.attributes(cell) for cell in value.__closure__ or ())
    elif is_a(value, types.GeneratorType) and value.gi_frame:
        found |= value.gi_frame.f_locals
    elif is_a(value, functools.partial):
        found |= enumerate((value.args, value.keywords))
    return found


def _has_data(value: Any) -> bool:
    """Whether the attributes of `value` may hold tensors. Torch's objects lead to the tracer."""
    return reachable.is_record(value) or is_a(value, torch.distributions.Distribution)


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return type(old) in (int, float, str, bytes) and bool(old == new)


def _cells(found: Found) -> Iterator[Cell]:
    value, name, _ = found

    def whole(read: Callable[[], Any], write: Callable[[Any], object] | None) -> Cell:
        setter = (lambda _, old: write(old)) if write else None
        return Cell(found, lambda _: name, lambda: {None: read()}, setter)

    if is_a(value, dict):
        yield _entries(found)
    elif is_a(value, list | set | collections.deque | array.array | bytearray):
        yield whole(lambda: tuple(value), functools.partial(_refill, value))
    elif is_a(value, reachable.GENERATORS) and not is_a(value, random.SystemRandom):
        found = found._replace(is_owned=True)
        yield whole(lambda: _generator_state(value), lambda old: _set_generator_state(value, old))
    elif type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        if value.nbytes <= _LARGEST_ARRAY:
            yield whole(value.tobytes, functools.partial(_overwrite, value))
    elif is_a(value, queue.Queue | queue.SimpleQueue):
        yield whole(value.qsize, None)
    elif is_a(value, reachable.MEMOIZED):
        yield whole(functools.partial(_memoized, value), lambda _: value.cache_clear())
    elif is_a(value, Iterator) and not reachable.is_record(value):
        yield whole(functools.partial(_position, value), None)
    if is_a(value, types.CellType) or reachable.is_record(value):
        yield _attributes(found)


def _entries(found: Found) -> Cell:
    value, name, _ = found
    base: Any = collections.OrderedDict if is_a(value, collections.OrderedDict) else dict
    owner, _, last = name.rpartition(".")

    def label(key: Any) -> str:
        return reachable.joined(owner, key) if last in MEMBER_DICTS else reachable.item(name, key)

    def write(key: Any, old: Any) -> None:
        if old is ABSENT:
            base.__delitem__(value, key)
        else:
            base.__setitem__(value, key, old)

    return Cell(found, label, lambda: dict(dict.items(value)), write)


def _attributes(found: Found) -> Cell:
    value, name, _ = found

    def write(key: str, old: Any) -> None:
        if not (slot := reachable.slots(value).get(key)):
            _put(reachable.own_dict(value), key, old)
        elif old is ABSENT:
            slot.__delete__(value)
        else:
            slot.__set__(value, old)

    read = functools.partial(reachable.attributes, value)
    if is_a(value, types.CellType):
        return Cell(found, lambda _: name, read, write)
    return Cell(found, functools.partial(reachable.joined, name), read, write, has_attributes=True)


def _variable(namespace: Any, key: str) -> Cell:
    is_class = is_a(namespace, type)
    name = f"{namespace.__name__}.{key}" if is_class else key
    entries = vars(namespace) if is_class else namespace
    write = functools.partial(setattr if is_class else _put, namespace)
    found = Found(namespace, name, False)
    return Cell(found, lambda _: name, lambda: {key: entries.get(key, ABSENT)}, write, True)


def _put(entries: dict[str, Any], key: str, value: Any) -> None:
    if value is ABSENT:
        del entries[key]
    else:
        entries[key] = value


def _refill(container: Any, items: Sequence[Any]) -> None:
    if is_a(container, set):
        container.clear()
        container.update(items)
    elif is_a(container, collections.deque):
        container.clear()
        container.extend(items)
    else:  # An `array.array` has no `clear`.
        del container[:]
        container.extend(items)


def _overwrite(target: Any, content: bytes) -> None:
    target[...] = np.frombuffer(content, target.dtype).reshape(target.shape)


def _generator_state(generator: Any) -> bytes:
    if is_a(generator, torch.Generator):
        with outside_the_trace():
            return bytes(generator.get_state().tolist())
    return pickle.dumps(getattr(generator, "bit_generator", generator).__getstate__())


def _set_generator_state(generator: Any, state: bytes) -> None:
    if is_a(generator, torch.Generator):
        with outside_the_trace():
            generator.set_state(torch.tensor([*state], dtype=torch.uint8))
    else:
        getattr(generator, "bit_generator", generator).__setstate__(pickle.loads(state))


def _memoized(function: Any) -> tuple[Any, ...]:
    """The fake tensors in an `lru_cache`, whose entries only the garbage collector can list."""
    entries = (x for x in gc.get_referents(function) if not callable(x) and x is not vars(function))
    return tuple(x for entry in entries for x in contents(entry) if is_traced(x))


def _position(iterator: Any) -> Any:
    """A value that changes when `iterator` advances."""
    if is_a(iterator, itertools.count):
        return repr(iterator)
    if is_a(iterator, types.GeneratorType) and (frame := iterator.gi_frame):
        return frame.f_lasti, *frame.f_locals.values()
    with contextlib.suppress(TypeError, AttributeError):
        return iterator.__length_hint__()
    # These do not expose their position, so they are assumed to advance on every call.
    return next(_ticks) if is_a(iterator, itertools.cycle | map | zip | enumerate) else None
