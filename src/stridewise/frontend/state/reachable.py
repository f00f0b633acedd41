"""The Python objects that a model can reach, found without running it.

The search follows attributes, items, closures and globals. It follows only the names that the code
found so far mentions, so it stays out of the rest of a library, and of the user's program.
"""

from __future__ import annotations

import argparse
import collections
import dis
import functools
import itertools
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise.support.source_files import is_installed
from stridewise.torch_private import (
    BUFFERS,
    MEMBER_DICTS,
    PARAMETERS,
    READ_BY_MODULE_CALL,
    OperatorBase,
    OpOverloadPacket,
    global_forward_hook_dicts,
    has_storage,
    is_alias_of,
)

_STATELESS_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "sympy", "stridewise", "_pytest"}
"""Packages that keep no state on a model's behalf, apart from random generators."""
_DRAW_RANDOM_NUMBERS = {"random", "numpy", "numpy.random"}
SCHEDULES = torch.optim.lr_scheduler.LRScheduler
_RECORDS = (
    SCHEDULES,
    torch.optim.Optimizer,
    torch.nn.Module,
    types.SimpleNamespace,
    argparse.Namespace,
    threading.local,
    collections.UserDict,
    collections.UserList,
)
_USED_IMPLICITLY = {
    *MEMBER_DICTS,
    *("forward", "training", "data"),
    *READ_BY_MODULE_CALL,
    *("__call__", "__getattr__", "__getitem__", "__setitem__", "__iter__", "__next__", "__len__"),
    *("optimizer", "param_groups", "__enter__", "__exit__", "__wrapped__"),
}
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
_GROWS = {"append", "extend", "add"}
_LOCAL_OPERANDS = ("LOAD_FAST", "LOAD_DEREF", "BINARY_SUBSCR", "BINARY_OP", "CALL")
_TELL_IDENTITY = {"id", "is_", "is_not", "is_set_to", is_alias_of.__name__, "set"}
_ENTROPY = {
    *("default_rng", "RandomState", "Random", "SystemRandom", "urandom", "rvs", "uuid4"),
    *("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now"),
}
"""Functions whose results differ from call to call, though no reachable object changes."""

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MEMOIZED: Any = type(functools.cache(len))


class Found(NamedTuple):
    value: Any
    name: str
    """The path as the user would write it, such as `layers.0.cache['keys']`."""
    is_owned: bool
    """Whether the object is part of the model or of a module, and not only used by their code."""


class Member(NamedTuple):
    """A parameter or a buffer, in one of the places where it is registered."""

    name: str
    holder: dict[str, Any]
    key: str
    tensor: torch.Tensor
    is_buffer: bool


class Reachable:
    def __init__(self, model: Any) -> None:
        self.objects: dict[int, Found] = {}
        self.variables: dict[tuple[int, str], Any] = {}
        """The dict or the class that holds each global or class attribute, by its id and a name."""
        self.words: set[str] = set(_USED_IMPLICITLY)
        """The identifiers and the string constants that the reachable code mentions."""
        self.code: set[types.CodeType] = set()
        self._unmentioned: dict[str, list[Found]] = collections.defaultdict(list)
        self._queue = collections.deque([Found(model, "", True)])
        for table in global_forward_hook_dicts():
            self._queue += (Found(hook, "", False) for hook in table.values())
        while self._queue:
            found = self._queue.popleft()
            if type(found.value) not in _ATOMS and id(found.value) not in self.objects:
                is_owned = found.is_owned or is_a(found.value, torch.nn.Module)
                found = self.objects[id(found.value)] = found._replace(is_owned=is_owned)
                self._queue += self._inside(*found)

    @property
    def modules(self) -> dict[torch.nn.Module, str]:
        return {x: name for x, name, _ in self.objects.values() if is_a(x, torch.nn.Module)}

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The reachable tensors that have a storage and are of no subclass."""
        plain = (
            x for x, _, _ in self.objects.values() if type(x) in (torch.Tensor, torch.nn.Parameter)
        )
        return [x for x in plain if has_storage(x)]

    @property
    def tensor_classes(self) -> tuple[str, ...]:
        """The subclasses of `Tensor` that the code names, and so may test an argument for."""
        kinds = (
            x for x, _, _ in self.objects.values() if is_a(x, type) and torch.Tensor in x.__mro__
        )
        return tuple(sorted(x.__name__ for x in kinds if not is_stateless(x.__module__)))

    def name_of(self, tensor: torch.Tensor) -> str:
        found = self.objects.get(id(tensor))
        return f"'{found.name}'" if found and found.name else "a tensor from outside it"

    def members(self) -> Iterator[Member]:
        for module, prefix in self.modules.items():
            for kind in (PARAMETERS, BUFFERS):
                holder: Any = own_dict(module).get(kind)
                if not is_a(holder, dict):
                    continue
                for key, tensor in holder.items():
                    if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                        yield Member(joined(prefix, key), holder, key, tensor, kind == BUFFERS)

    def entropy(self) -> str | None:
        """A name and line where the user's code may read a clock or make a random generator."""
        own = [x for x in self.code if not is_installed(x.co_filename)]
        names = sorted(_ENTROPY.intersection(name for x in own for name in x.co_names))
        return f"'{names[0]}'{line_naming(names[0], own)}" if names else None

    def measures(self, name: str) -> bool:
        """Whether any code may take the length of the variable or attribute `name`."""
        return any({"len", name} <= {*x.co_names, *x.co_freevars} for x in self.code)

    def reads(self, name: str) -> bool:
        """Whether any code does more with this variable or attribute than set or append to it."""
        for code in self.code:
            if name in code.co_consts:
                return True
            if name in (*code.co_names, *code.co_freevars):
                for this, following in itertools.pairwise(dis.get_instructions(code)):
                    is_read = this.argval == name and this.opname.startswith("LOAD")
                    is_append = type(following.argval) is str and following.argval in _GROWS
                    if is_read and not is_append:
                        return True
        return False

    @property
    def compares_identities(self) -> bool:
        """Whether the code may be able to tell one tensor passed twice from two equal ones."""
        return any(map(_compares_identities, self.code))

    def _inside(self, value: Any, name: str, is_owned: bool) -> Iterator[Found]:
        if is_a(value, types.FunctionType):
            yield from self._used_by(value)
        elif is_a(value, types.MethodType):
            yield Found(value.__self__, name, is_owned)
            yield Found(value.__func__, name, False)
        elif is_a(value, types.ModuleType | type):
            yield from self._open(value)
        elif is_a(value, types.CellType):
            yield from (Found(x, name, False) for x in attributes(value).values())
        elif is_a(value, functools.partial):
            for x in (value.func, *value.args, *value.keywords.values()):
                yield Found(x, name, False)
        elif is_a(value, property | classmethod | staticmethod | functools.cached_property):
            for key in ("fget", "fset", "__func__", "func"):
                yield Found(getattr(value, key, None), name, False)
        elif is_a(value, dict):
            is_members = name.rpartition(".")[2] in MEMBER_DICTS
            for key, x in [*dict.items(value)]:
                if type(x) not in _ATOMS:
                    path = joined(name.rpartition(".")[0], key) if is_members else item(name, key)
                    yield Found(x, path, is_owned)
        elif is_a(value, list | tuple | collections.deque):
            items = enumerate([*value])
            yield from (
                Found(x, item(name, i), is_owned) for i, x in items if type(x) not in _ATOMS
            )
        elif callable(value) and not is_record(value):
            yield from self._behind(value, name)
        if is_record(value):
            yield Found(type(value), "", False)
            for key, x in attributes(value).items():
                found = Found(x, joined(name, key), is_owned)
                if key in self.words or is_a(x, torch.Tensor):
                    yield found
                else:
                    self._unmentioned[key].append(found)

    def _behind(self, function: Any, name: str) -> Iterator[Found]:
        """The object that a builtin method is bound to, or the function behind a wrapper."""
        if is_a(owner := getattr(function, "__self__", None), (*GENERATORS, list, dict, Iterator)):
            yield Found(owner, name, False)
        if not is_a(function, OperatorBase | OpOverloadPacket):
            yield Found(attributes(function).get("__wrapped__"), name, False)

    def _used_by(self, function: types.FunctionType) -> Iterator[Found]:
        code, namespace = function.__code__, function.__globals__
        cells = zip(function.__closure__ or (), code.co_freevars)
        if is_stateless(namespace.get("__name__")):  # Skip all but a function that it decorates.
            for cell, name in cells:
                held = attributes(cell).values()
                yield from (Found(x, name, False) for x in held if callable(x))
            return
        yield from (Found(cell, name, False) for cell, name in cells)
        positional = zip(
            code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1]
        )
        for name, x in (*positional, *(function.__kwdefaults__ or {}).items()):
            yield Found(x, name, False)
        if vars(function):
            yield Found(vars(function), function.__name__, False)
        for inner in nested(code):
            self.code.add(inner)
            for name in inner.co_names:
                self.variables[id(namespace), name] = namespace
                value = namespace.get(name, sys.modules.get(name))
                if not is_dependency(value, namespace):
                    yield Found(value, name, False)
            strings = (x for x in inner.co_consts if type(x) is str and x.isidentifier())
            for word in {*inner.co_names, *strings} - self.words:
                self.words.add(word)
                yield from self._unmentioned.pop(word, ())

    def _open(self, namespace: Any) -> Iterator[Found]:
        is_class = is_a(namespace, type)
        package = namespace.__module__ if is_class else vars(namespace).get("__name__")
        if is_stateless(package) and (is_class or package not in _DRAW_RANDOM_NUMBERS):
            return
        yield from (Found(base, "", False) for base in (namespace.__bases__ if is_class else ()))
        for key, x in [*vars(namespace).items()]:
            if not (callable(x) or key.startswith("__")):
                holder = namespace if is_class else vars(namespace)
                self.variables[id(holder), key] = holder
            found = Found(x, joined(namespace.__name__, key), False)
            if key in self.words:
                yield found
            else:
                self._unmentioned[key].append(found)


def line_naming(name: str, code: Iterable[types.CodeType]) -> str:
    """A line that loads the variable or attribute `name`, as " at file:line", or ""."""
    for function in (x for x in code if name in (*x.co_names, *x.co_freevars)):
        for step in dis.get_instructions(function):
            if step.argval == name and step.opname.startswith("LOAD") and step.positions:
                return f" at {function.co_filename}:{step.positions.lineno}"
    return ""


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` without reading `__class__`, which would make a lazy proxy load its target."""
    return issubclass(type(value), kinds)


def is_record(value: Any) -> bool:
    """Whether the attributes of `value` may hold the model's state, and so must be searched."""
    if is_a(value, type | types.ModuleType | torch.Tensor):
        return False
    return is_a(value, _RECORDS) or not is_stateless(type(value).__module__)


def attributes(value: Any) -> dict[str, Any]:
    """The attributes in the `__dict__` and the slots of `value`, read without running its code."""
    found = {}
    for key, slot in slots(value).items():
        try:
            found[key] = slot.__get__(value)
        except (AttributeError, ValueError):  # The slot is empty.
            continue
    return found | own_dict(value)


def own_dict(value: Any) -> dict[str, Any]:
    try:
        getter = threading.local if is_a(value, threading.local) else object
        return getter.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def slots(value: Any) -> Mapping[str, Any]:
    kind = type(value)
    if kind is types.CellType:
        return {"cell_contents": vars(kind)["cell_contents"]}
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return {key: x for key, x in members if is_a(x, types.MemberDescriptorType)}


def joined(name: str, attribute: str) -> str:
    return f"{name}.{attribute}" if name else attribute


def item(name: str, key: Any) -> str:
    return f"{name}[{key!r}]" if type(key) in _ATOMS else f"{name}[...]"


def is_stateless(package: Any) -> bool:
    return str(package).partition(".")[0] in _STATELESS_PACKAGES


def is_dependency(value: Any, namespace: Mapping[str, Any]) -> bool:
    """Whether `value` is code that the installed package `namespace` imports from another one."""
    if not is_installed(str(namespace.get("__file__"))):
        return False
    if is_a(value, types.FunctionType | type):
        home = str(value.__module__)
    elif is_a(value, types.ModuleType):
        home = str(vars(value).get("__name__"))
    else:
        return False
    is_own = home.partition(".")[0] == str(namespace.get("__name__")).partition(".")[0]
    return not (is_own or home in _DRAW_RANDOM_NUMBERS)


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@functools.lru_cache(maxsize=4096)
def _compares_identities(code: types.CodeType) -> bool:
    # Libraries and generated methods use `is` on all kinds of things, and each hit costs a trace.
    is_library = is_installed(code.co_filename)
    is_generated = code.co_filename == "<string>" and code.co_name.startswith("__")
    if is_generated or (is_library and code.co_name != "forward"):
        return False
    if not (is_library or _TELL_IDENTITY.isdisjoint(code.co_names)):
        return True
    steps = dis.get_instructions(code) if dis.opmap["IS_OP"] in code.co_code[::2] else ()
    return any(
        this.opname == "IS_OP" and before.opname.startswith(_LOCAL_OPERANDS)
        for before, this in itertools.pairwise(steps)
    )
