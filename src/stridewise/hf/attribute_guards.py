"""Guards on everything that a model's `forward` can reach in Python, except tensors' contents.

That is its modules, their configs and classes, and their functions with closures and globals. Data
is compared by value, so a setting that is restored counts as unchanged. Other objects are compared
by identity, and each has a `_Record` of its own.
"""

from __future__ import annotations

import contextlib
import dis
import gc
import inspect
import operator
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stridewise.frontend.state.reachable import is_record, nested
from stridewise.hf.guards import Guard, GuardSet, Probe
from stridewise.support.contexts import setting
from stridewise.torch_private import (
    DYNAMO_PACKAGE,
    PARAMETERS,
    SUBMODULES,
    buffer_dict,
    dict_version,
    forward_hook_dicts,
)
from stridewise.torch_private.fields import dict_address

_OPAQUE = {*sys.stdlib_module_names, "numpy", "stridewise", "torch"}
"""The packages whose functions and helper objects hold nothing that decides a model's results."""
_EVERY_NAME = "__dict__"
REQUIRES_GRAD = "Tensor.requires_grad"
"""Among the names that are read, this says that the model asks it of some tensor."""
_requires_grad = operator.attrgetter("requires_grad")
_ALWAYS_READ = {"__call__", "forward", "training"}
_BOOKKEEPING = vars(nn.Module()).keys() - _ALWAYS_READ
_NUMBERS = (int, float, complex, np.generic, range, torch.dtype, torch.device)


_read: ContextVar[set[str] | None] = ContextVar("read", default=None)


@contextlib.contextmanager
def recording_reads(names: set[str]) -> Iterator[None]:
    """Add to `names` the name of each attribute that is read from any module or config."""
    with contextlib.ExitStack() as patches:
        patches.callback(note_reads, names)
        patches.enter_context(setting(_read, names))
        for kind in (nn.Module, PreTrainedConfig):
            recorder = _Recorder(kind.__getattribute__, names)
            patches.enter_context(mock.patch.object(kind, "__getattribute__", recorder))
        yield


def note_reads(names: Iterable[str]) -> None:
    """Tell the recording that is under way of reads that it has not seen itself."""
    if (recorded := _read.get()) is not None:
        recorded.update(names)


class _Recorder:
    """A descriptor, since Dynamo refuses to trace a `cond` if `__getattribute__` is a function."""

    def __init__(self, original: Callable[[Any, str], Any], names: set[str]) -> None:
        self.__wrapped__, self._names = original, names

    def __get__(self, holder: Any, kind: type) -> Any:
        return self.__wrapped__ if holder is None else MethodType(self._get, holder)

    def _get(self, holder: Any, name: str) -> Any:
        if name != _EVERY_NAME or _reads_by_name(sys._getframe(1).f_globals):
            self._names.add(name)
        return self.__wrapped__(holder, name)


def _reads_by_name(reader: Mapping[str, Any]) -> bool:
    """Whether code that reads `__dict__` may look up settings in it, which we would not record."""
    is_dynamo = str(reader.get("__name__")).startswith(DYNAMO_PACKAGE)
    return is_dynamo or _package(reader) not in _OPAQUE


def foreign_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The forward hooks of `module`, except those by which `transformers` collects outputs."""
    hooks = (x for table in forward_hook_dicts(module) for x in table.values())
    return [x for x in hooks if not str(getattr(x, "__module__", "")).startswith("transformers.")]


def home(holder: Mapping[str, Any], name: str) -> Hashable:
    """A key for the slot that holds a buffer, which is unchanged if another tensor is assigned."""
    return id(holder), name


class AttributeGuard:
    """A snapshot of the attributes in `names` of every reachable module, config and class.

    Setting an attribute that the model never reads therefore invalidates nothing. `names` gains the
    names that the user's functions mention, which covers reads that `recording_reads` cannot see.
    """

    def __init__(self, model: nn.Module, forward: Any, names: set[str]) -> None:
        while True:
            self._names = frozenset(names | _ALWAYS_READ)
            self._records = self._reachable(model, forward)
            for record in self._records:
                names |= record.mentions
            if names <= self._names:
                break
        self.tensors: dict[Hashable, torch.Tensor] = {}
        """The reachable tensors by id. Buffers are keyed by `home`, as they may be assigned."""
        self._gather()

    def are_current(self) -> bool:
        if self._guards.hold():
            return True
        for position, old in enumerate(self._records):
            if not all(guard.holds() for guard in old.guards):
                new = _Record(old.subject, self._names, old.is_root)
                if new.value != old.value:
                    return False
                self._records[position] = new
        self._gather()
        return True

    def first_change(self, model: nn.Module) -> str:
        """Names something that differs from the snapshot."""
        for old in self._records:
            if (new := _Record(old.subject, self._names, old.is_root)).value != old.value:
                before, after = (dict(_named_values(x.value)) for x in (old, new))
                names = (x for x in before | after if before.get(x, ()) != after.get(x, ()))
                return _described(old.subject, next(names, None), model)
        return "the model"

    def _reachable(self, model: nn.Module, forward: Any) -> list[_Record]:
        records: dict[int, _Record] = {}
        pending = [forward, model]
        while pending:
            if id(subject := pending.pop()) not in records:
                record = records[id(subject)] = _Record(subject, self._names, subject is model)
                pending += record.references
        return [*records.values()]

    def _gather(self) -> None:
        guards = {(x.probe, id(x.subject)): x for r in self._records for x in r.guards}
        self._guards = GuardSet(guards.values())
        tensors = {key: x for record in self._records for key, x in record.buffers.items()}
        buffers = {*map(id, tensors.values())}
        others = (x.subject for x in self._records if isinstance(x.subject, torch.Tensor))
        tensors |= {id(x): x for x in others if id(x) not in buffers}
        if [*map(id, tensors.values())] != [*map(id, self.tensors.values())]:
            self.tensors = tensors


class _Record:
    """One object's fields as a comparable `value`, and cheap guards that it has not changed."""

    def __init__(self, subject: Any, names: Collection[str], is_root: bool) -> None:
        self.subject, self.is_root, self._names = subject, is_root, names
        self.guards: list[Guard] = []
        self.references: list[Any] = []
        self.buffers: dict[Hashable, torch.Tensor] = {}
        self.mentions: set[str] = set()
        self._seen: list[Any] = []
        """Keeps objects alive, so that no other object reuses an id that a guard compares."""
        self.value = self._frozen(self._fields(), ())

    def _fields(self) -> tuple[Any, ...]:
        match x := self.subject:
            case nn.Module():
                return self._module(x)
            case PreTrainedConfig():
                return self._instance(x, self._read(vars(x), x.attribute_map.values()))
            case FunctionType() if _package(x.__globals__) not in _OPAQUE:
                return self._function(x)
            case ModuleType() if _package(vars(x)) not in _OPAQUE | {"transformers"}:
                return self._selected(vars(x), self._read(vars(x)))
            case type() if (
                issubclass(x, nn.Module) or x.__module__.partition(".")[0] not in _OPAQUE
            ):
                (namespace,) = gc.get_referents(vars(x))  # The dict behind the read-only view.
                return x.__bases__, self._selected(namespace, self._read(namespace))
            case torch.Tensor() if REQUIRES_GRAD in self._names:
                self._probe(_requires_grad, x)
                return (("requires_grad", x.requires_grad),)
            case torch.Tensor() | ModuleType() | type():
                return ()
            case _ if is_record(x):
                if hasattr(x, "__dict__"):
                    return self._instance(x, vars(x))
                self._probe(_member_ids, x)
                return tuple(gc.get_referents(x))
        return (getattr(x, "__wrapped__", None),) if callable(x) else ()

    def _module(self, module: nn.Module) -> tuple[Any, ...]:
        names = (self._read(vars(module)) - _BOOKKEEPING) | {SUBMODULES, PARAMETERS}
        self._watch(held := buffer_dict(module), dict_version)
        buffers = {name: x for name, x in held.items() if x is not None}
        self.buffers = {home(held, name): x for name, x in buffers.items()}
        types = tuple((name, x.dtype, x.shape) for name, x in buffers.items())
        if self.is_root:  # The root's hooks and `forward` wrappers run outside the compiled code.
            return self._instance(module, names - {"forward"}), types, self._patchable(module)
        for hooks in forward_hook_dicts(module):
            self._watch(hooks, dict_version)
        return self._instance(module, names), types, bool(foreign_hooks(module))

    def _patchable(self, model: nn.Module) -> tuple[Any, ...]:
        """The attention functions and those of `nn.functional`, which users may monkey-patch."""
        chosen = {"sdpa", str(getattr(vars(model).get("config"), "_attn_implementation", None))}
        registries = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
        tables = [table for x in registries for table in (x._local_mapping, x._global_mapping)]
        functional = vars(nn.functional)
        public = [name for name, x in functional.items() if callable(x) and name[0].islower()]
        return *(self._selected(x, chosen) for x in tables), self._selected(functional, public)

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        space = function.__globals__
        codes = [*nested(function.__code__)]
        mentions = {name for code in codes for name in code.co_names}
        if _package(space) == "transformers":
            # Users patch its functions. Its global data is registries, which other models add to.
            helpers = [name for name in mentions if inspect.isfunction(space.get(name))]
            return self._selected(space, helpers), getattr(function, "__wrapped__", None)
        self.mentions = mentions
        steps = (step for code in codes for step in dis.get_instructions(code))
        loaded = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
        # A script's other globals change all the time, so a guard on the dict's version would fail.
        self._probe(_global_ids, (space, loaded))
        self._probe(_member_ids, function)
        used = tuple(map(space.get, loaded))
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__code__, defaults, function.__closure__, used

    def _instance(self, instance: Any, names: Iterable[str]) -> tuple[Any, ...]:
        self._probe(type, instance)
        self._probe(dict_address, instance)
        return type(instance), self._selected(vars(instance), names)

    def _read(self, namespace: Mapping[str, Any], aliased: Iterable[str] = ()) -> set[str]:
        if _EVERY_NAME in self._names and not isinstance(self.subject, type | ModuleType):
            return {*namespace}
        return {*filter(self._names.__contains__, namespace), *aliased}

    def _selected(self, namespace: dict[str, Any], names: Iterable[str]) -> tuple[Any, ...]:
        self._probe(dict_version, namespace)
        return tuple((name, namespace[name]) for name in sorted(names) if name in namespace)

    def _frozen(self, x: Any, within: tuple[int, ...]) -> Any:
        if x is None or isinstance(x, str | bytes):
            return x
        self._seen.append(x)
        if isinstance(x, _NUMBERS):
            return type(x), repr(x)  # `==` would take -0.0 for 0.0, and a NaN for a change.
        if isinstance(x, np.ndarray):
            self._probe(_digest, x)
            return _digest(x)
        if id(x) in within:
            return type(x), within.index(id(x))
        if (parts := self._parts(x)) is None:
            self.references.append(x)
            return id(x)
        within = *within, id(x)
        return type(x), *[self._frozen(part, within) for part in parts]

    def _parts(self, x: Any) -> Iterable[Any] | None:
        """The parts of `x` if it is compared by value, or None if by identity."""
        match x:
            case tuple() | frozenset():
                return x
            case dict():
                self._watch(x, dict_version)
                return *x.keys(), *x.values()
            case list() | set() | deque():
                self._watch(x, _member_ids)
                return x
            case CellType():
                self._probe(_member_ids, x)
                return gc.get_referents(x)
            case MethodType() | partial() | property() | staticmethod() | classmethod():
                return gc.get_referents(x)
        return None

    def _probe(self, probe: Probe, subject: Any) -> None:
        self.guards.append(Guard.of(probe, subject))

    def _watch(self, container: Collection[Any], probe: Probe) -> None:
        """Most of a module's containers are empty, and their length is the cheapest probe."""
        self._probe(probe if container else len, container)


def _named_values(frozen: Any) -> Iterator[tuple[str, Any]]:
    """The outermost pairs of a name and a value in a record's `value`."""
    match frozen:
        case (kind, str(name), value) if kind is tuple:
            yield name, value
        case tuple():
            for part in frozen:
                yield from _named_values(part)


def _described(subject: Any, attribute: str | None, model: nn.Module) -> str:
    paths = {id(x): path for path, x in model.named_modules(prefix="model")}
    own = subject if isinstance(subject, type | FunctionType | ModuleType) else type(subject)
    holder = paths.get(id(subject)) or getattr(own, "__qualname__", own.__name__)
    if attribute in (SUBMODULES, PARAMETERS):
        return f"one of the {attribute.strip('_')} of {holder}"
    return f"{holder}.{attribute}" if attribute else holder


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _member_ids(holder: Any) -> list[int]:
    return [*map(id, gc.get_referents(holder))]


def _global_ids(used: tuple[dict[str, Any], Collection[str]]) -> list[int]:
    space, names = used
    return [*map(id, map(space.get, names))]


def _digest(array: np.ndarray[Any, Any]) -> tuple[Any, ...]:
    return array.dtype, array.shape, zlib.crc32(array.tobytes())
