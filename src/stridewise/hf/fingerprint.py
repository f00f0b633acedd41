"""A digest of all that decides what a model's code does, which is the same in every process.

It covers every attribute of the model's modules and configs, their classes, and the functions that
those can reach, with their bytecode, closures and globals. Of a class or a Python module, it covers
the members that some code names. It leaves out the values of parameters and buffers.

It follows the user's code, and that of the libraries which define the model's modules. What those
libraries take from others, such as an HTTP client, is known by its name and its own bytecode.
The user's code may use only those parts of Python that are known to read nothing else.
"""

from __future__ import annotations

import builtins
import collections
import contextvars
import enum
import functools
import hashlib
import logging
import os
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig

from stridewise.frontend.modes import Modes
from stridewise.frontend.state import reachable
from stridewise.frontend.state.reachable import is_a, is_stateless
from stridewise.hf.bytecode import (
    IMPURE_NAMES,
    code_digest,
    imported,
    imports,
    impure_package,
    instructions,
    is_a_library,
    is_the_users_function,
    package_of,
)
from stridewise.runtime.tensors import own_behaviour, to_host
from stridewise.support.collector import collector_paused
from stridewise.support.source_files import is_installed
from stridewise.torch_private import (
    NATIVE_FUNCTION_MODULES,
    OperatorBase,
    OpOverloadPacket,
    active_modes,
    buffer_dict,
    parameter_dict,
    storage_id,
)
from stridewise.weights.packing import as_bytes

_ATOMS = {
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_CONTAINERS = {dict, collections.OrderedDict, list, set, frozenset}
_NAMED = (
    *(OperatorBase, OpOverloadPacket, np.ufunc, np.dtype, np.generic),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
"""The objects that their `repr` identifies."""
_PROVENANCE = {
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "architectures"),
    *("generation_config", "generate", "_is_hf_initialized"),
}
"""Attributes in which copies of a model differ. They count only if a model's code names them."""
_PATCHABLE = {
    *("math", "numpy", "operator", "torch", "torch.fft", "torch.linalg", "torch.special"),
    *("torch.nn", "torch.nn.functional", *NATIVE_FUNCTION_MODULES),
}
"""The modules of Python and PyTorch whose functions models compute with."""
_ALWAYS_NAMED = "forward", "get_encoder", "_can_record_outputs"
"""What Stridewise calls, and what `transformers` copies into a registry."""
_ONLY_ASSIST = "mpmath", "typing_extensions", "namedtuple_", "huggingface_hub.dataclasses"
"""How the names begin of the other modules that run in a trace, and decide nothing in it."""
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__"}


class Uncertain(Exception):
    """The model depends on something that cannot be compared between processes."""


class Fingerprint:
    @collector_paused()
    def __init__(self, model: nn.Module) -> None:
        self.objects: list[Any] = []
        """All that was reached. Models with equal digests have their like at equal positions."""
        self.positions: dict[int, int] = {}
        self.members: dict[int, torch.Tensor] = {}
        """The parameters and buffers, by id."""
        self.code: set[types.CodeType] = set()
        self._libraries, self._loaded = {"transformers"}, {*sys.modules}
        for module in model.modules():
            held = *parameter_dict(module).values(), *buffer_dict(module).values()
            self.members |= {id(x): x for x in held if x is not None}
        for kind in {base for x in model.modules() for base in type(x).__mro__}:
            forward = getattr(vars(kind).get("forward"), "__globals__", {})  # It may be decorated.
            self._libraries |= {package_of(kind.__module__), package_of(forward.get("__name__"))}
        self._storages: dict[int, int] = {}
        self._words = {*_ALWAYS_NAMED}
        self._unnamed: dict[str, list[tuple[int, Any, bool]]] = collections.defaultdict(list)
        self._pending: collections.deque[tuple[Any, bool]] = collections.deque()
        self._rows: list[Any] = [sys.version, torch.__version__, Modes.current()]
        self._rows.append(self._ref((torch.Tensor, os.environ), True))
        self._rows.append(self._ref((model, *active_modes()), False))
        while self._pending:
            value, is_librarys = self._pending.popleft()
            self._rows.append((type(value).__qualname__, *self._row(value, is_librarys)))
        packages = (sys.modules.get(x) for x in sorted(self._libraries))
        self._rows += [str(vars(x).get("__version__")) for x in packages if x]
        self.digest = hashlib.sha256(repr(self._rows).encode()).hexdigest()

    def covers(self, code: types.CodeType, home: str) -> bool:
        """Whether a change to this function of the Python module `home` would change the digest."""
        if code in self.code or is_stateless(home) or home.startswith(_ONLY_ASSIST):
            return True
        # A module that was not loaded had not been patched, so the library's version covers it.
        return (
            home not in self._loaded and package_of(home) in self._libraries and is_a_library(home)
        )

    def _ref(self, value: Any, is_librarys: bool) -> Any:
        """`value` in a row. It `is_librarys` if it is reached through a library's own code."""
        kind = type(value)
        if kind in _ATOMS:
            if kind is str and value.isidentifier() and (value.isupper() or not is_librarys):
                self._mention([value])  # It may be for `getattr`, or for `os.environ`.
            return value
        if kind is tuple:
            return tuple([self._ref(x, is_librarys) for x in value])
        if kind in _CONTAINERS and not value:
            return [kind.__name__]
        if not is_librarys and (package := impure_package(value)):
            raise Uncertain(f"it uses {package}")
        if id(value) not in self.positions:
            self.positions[id(value)] = len(self.objects)
            self.objects.append(value)
            self._pending.append((value, is_librarys))
        return [self.positions[id(value)]]

    def _mention(self, words: Iterable[str]) -> None:
        for word in words:
            if word not in self._words:
                self._words.add(word)
                for owner, value, is_librarys in self._unnamed.pop(word, ()):
                    self._rows.append((owner, word, self._ref(value, is_librarys)))

    def _named(self, owner: Any, members: Iterable[tuple[str, Any]], is_librarys: bool) -> Any:
        """The user's members, and those that code has named. The others get rows once it does."""
        named, position = [], self.positions[id(owner)]
        for key, value in members:
            if key in self._words or not is_librarys or is_the_users_function(value):
                named.append((key, value))
            else:
                self._unnamed[key].append((position, value, is_librarys))
        return [(key, self._ref(x, is_librarys)) for key, x in sorted(named, key=lambda x: x[0])]

    def _follows(self, home: Any, is_librarys: bool) -> bool:
        """Whether to look into the code of the Python module called `home`."""
        if is_stateless(home):
            return str(home).startswith("torch.nn.")
        if not is_librarys:
            self._libraries.add(package_of(home))
        return package_of(home) in self._libraries or not is_a_library(home)

    def _row(self, x: Any, is_librarys: bool) -> Iterator[Any]:
        ref = functools.partial(self._ref, is_librarys=is_librarys)
        if type(x).__name__ == "_LazyModule":
            yield x.__name__
        elif is_librarys and _is_a_registry(x):
            yield ref(type(x))
        elif is_a(x, types.FunctionType):
            yield from self._function(x, is_librarys)
        elif is_a(x, type):
            yield from self._class(x, is_librarys)
        elif is_a(x, types.ModuleType):
            yield from self._module(x, is_librarys)
        elif x is os.environ:
            yield self._named(x, x.items(), True)
        elif is_a(x, torch.Tensor):
            yield from self._tensor(x)
        elif is_a(x, np.ndarray) and not x.dtype.hasobject:
            yield x.dtype.name, x.shape, zlib.crc32(as_bytes(x).data)
        elif is_a(x, _NAMED):
            yield repr(x).partition(" at 0x")[0]
        elif is_a(x, enum.Enum):
            yield ref((type(x), x.name, x.value, *(y for k, y in vars(x).items() if k[0] != "_")))
        elif is_a(x, types.BuiltinFunctionType):
            owner = None if is_a(x.__self__, types.ModuleType) or is_librarys else x.__self__
            yield x.__module__, x.__qualname__, ref(owner)
        elif is_a(x, types.MethodType):
            yield ref((x.__func__, x.__self__))
        elif is_a(x, property | classmethod | staticmethod | functools.cached_property):
            yield ref(tuple(getattr(x, key, None) for key in ("fget", "fset", "__func__", "func")))
        elif is_a(x, weakref.ref):
            yield ref(x())
        elif is_a(x, contextvars.ContextVar):
            yield ref(x.get(None))
        elif not is_a(x, logging.Logger):
            yield from self._instance(x, is_librarys)

    def _function(self, function: types.FunctionType, is_librarys: bool) -> Iterator[Any]:
        space, code = function.__globals__, function.__code__
        home = str(space.get("__name__"))
        is_library = is_a_library(home) or is_installed(code.co_filename)
        cells = (reachable.attributes(x).values() for x in function.__closure__ or ())
        held = tuple(x for cell in cells for x in cell)
        yield home, function.__qualname__, code_digest(code)
        if is_library and is_stateless(home) and not self._follows(home, True):
            yield self._ref(tuple(filter(callable, held)), True)  # It may be a decorator's wrapper.
            return
        defaults = function.__defaults__, function.__kwdefaults__
        yield self._ref((held, *defaults, vars(function)), is_library)
        if is_library and not self._follows(home, is_librarys):
            return
        codes = [*reachable.nested(code)]
        self.code.update(codes)
        names = dict.fromkeys(name for x in codes for name in x.co_names)
        strings = [y for x in codes for y in x.co_consts if type(y) is str and y.isidentifier()]
        is_a_models = not is_library or ".modeling_" in home.removeprefix("transformers.")
        self._mention(x for x in (*names, *strings) if is_a_models or x not in _PROVENANCE)
        if not is_library:
            if unknown := next(filter(IMPURE_NAMES.fullmatch, names), None):
                raise Uncertain(f"{function.__qualname__} uses {unknown}")
            # An attribute's name may also be that of a script's variable, such as a loop's.
            names = dict.fromkeys(x.argval for x in instructions(codes, "LOAD_GLOBAL", "LOAD_NAME"))
            space = vars(builtins) | space
        yield [(name, self._ref(space[name], is_library)) for name in names if name in space]
        for level, name in (x for inner in codes for x in imports(inner)):
            # Nobody has patched a library's module that is not loaded.
            if module := imported(level, name, function.__globals__):
                yield self._ref(module, is_library)
            elif not is_library:
                raise Uncertain(f"{function.__qualname__} imports {name}")

    def _module(self, module: types.ModuleType, is_librarys: bool) -> Iterator[Any]:
        members = [x for x in vars(module).items() if not x[0].startswith("__")]
        yield (home := str(vars(module).get("__name__")))
        if home in _PATCHABLE:
            members = [(key, x) for key, x in members if callable(x) or _is_patchable(x)]
            yield self._named(module, members, True)
        elif not is_stateless(home) and self._follows(home, is_librarys):
            yield self._named(module, members, is_a_library(home))

    def _class(self, kind: type, is_librarys: bool) -> Iterator[Any]:
        yield kind.__module__, kind.__qualname__, self._ref(kind.__bases__, is_librarys)
        is_part = issubclass(kind, nn.Module | torch.Tensor | PreTrainedConfig)
        if not (is_part or self._follows(kind.__module__, is_librarys)):
            return
        # A user's patch of a library's class is known by its own file, not by the class's.
        is_library, members = is_a_library(kind.__module__), vars(kind).items()
        implicit = (
            (key, x)
            for key, x in members
            if key.startswith("__") and hasattr(type(x), "__get__") and not is_a(x, _NAMED)
            if not (is_part and key in _CONSTRUCTORS)  # What those did is in the attributes.
        )
        yield self._ref(tuple(implicit), is_library)
        yield self._named(kind, [x for x in members if not x[0].startswith("__")], is_library)

    def _tensor(self, x: torch.Tensor) -> Iterator[Any]:
        if own_behaviour(x) or x.layout is not torch.strided or x.is_quantized or not x.is_cpu:
            raise Uncertain("it holds a tensor that is not dense, or not on the CPU")
        storage = self._storages.setdefault(storage_id(x), len(self._storages))
        yield x.dtype, tuple(x.shape), x.stride(), x.storage_offset(), storage, x.requires_grad
        yield self._attributes(x, False), None if id(x) in self.members else checksum(x)

    def _instance(self, x: Any, is_librarys: bool) -> Iterator[Any]:
        ref, kind = functools.partial(self._ref, is_librarys=is_librarys), type(x)
        if is_a(x, dict):
            base: Any = collections.OrderedDict if is_a(x, collections.OrderedDict) else dict
            yield ref(tuple(base.items(x)))
        elif is_a(x, list | tuple | collections.deque):
            yield ref(tuple(x))
        elif is_a(x, set | frozenset):
            yield ref(tuple(sorted(x, key=repr)))
        if kind in _CONTAINERS:
            return
        yield ref(kind)
        if is_a(x, nn.Module) or (reachable.is_record(x) and _is_all_attributes(kind)):
            if is_stateless(kind.__module__) or self._follows(kind.__module__, is_librarys):
                yield self._attributes(x, is_librarys)
        elif wrapped := reachable.own_dict(x).get("__wrapped__"):
            if is_a(x, reachable.MEMOIZED) and is_the_users_function(wrapped):
                raise Uncertain(f"{wrapped.__qualname__} remembers its results")
            yield ref(wrapped)
        elif package_of(kind.__module__) != "stridewise" and not (
            is_librarys and reachable.is_record(x)
        ):
            try:
                yield ref(x.__reduce_ex__(2))
            except Exception:  # Such as a lock or a stream, which libraries have and models do not.
                if not is_librarys:
                    raise Uncertain(f"it holds a {kind.__name__}") from None

    def _attributes(self, x: Any, is_librarys: bool) -> Any:
        found = reachable.attributes(x)
        provenance = [(key, found.pop(key)) for key in _PROVENANCE.intersection(found)]
        plain = [(key, self._ref(found[key], is_librarys)) for key in sorted(found)]
        return plain, self._named(x, provenance, True)


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(as_bytes(to_host(tensor)).data)


def _is_a_registry(value: Any) -> bool:
    """Whether a library notes classes in `value`, which grows with all that the process uses."""
    is_of_classes = type(value) is set and all(is_a(x, type) for x in value)
    return is_of_classes or type(value).__name__ == "_CanRecordRegistry"


def _is_all_attributes(kind: type) -> bool:
    """Whether instances keep nothing in native fields, as those of an extension's class may."""
    native = (x for x in kind.__mro__ if is_a(vars(x).get("__new__"), types.BuiltinFunctionType))
    return next(native) in (object, tuple, types.SimpleNamespace, *_CONTAINERS)


def _is_patchable(value: Any) -> bool:
    return is_a(value, types.ModuleType) and vars(value).get("__name__") in _PATCHABLE
