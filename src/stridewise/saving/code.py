"""Machine code and launch plans in a file: a cache that only the release that wrote it reads.

So it need not be stable, and is simply the runtime's objects, field by field: each row of a table
names a constructor, and gives it plain values or earlier rows.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from stridewise import dtypes
from stridewise.compiler.compilation import Compilation
from stridewise.compiler.portable import PortableProgram
from stridewise.dtypes import Array, DType
from stridewise.runtime.allocation import allocate
from stridewise.runtime.cpu import pool
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.cpu.runner import CpuRunner, MachineCode
from stridewise.runtime.plan import Plan
from stridewise.saving.container import Data, spanned
from stridewise.saving.mapping import MappedFile, MappedRunner
from stridewise.saving.places import without_folders
from stridewise.weights.packing import Packing, pack, packed_bytes
from stridewise.weights.store import Packed


@functools.cache
def release() -> str:
    """A digest of the source, since an install from git changes under one version number."""
    digest = hashlib.sha256()
    root = Path(__file__).parents[1]
    for path in sorted((*root.rglob("*.py"), *root.rglob("*.ll"))):
        digest.update(path.read_bytes())
    return f"{digest.hexdigest()[:16]}, llvmlite {llvmlite.__version__}"


def write_cache(
    compilation: Compilation, portable: PortableProgram, data: Data
) -> dict[str, Any] | None:
    runs = (part.run for part in compilation.executable.walk())
    machine = next((x.plan.code.machine for x in runs if isinstance(x, CpuRunner)), None)
    if not machine or portable.target.partition(":")[0] != "cpu":
        return None
    table = _Table(portable, data)
    table.reference(
        (compilation.signature, compilation.inputs, compilation.executable, compilation.narrowing)
    )
    return {
        "release": release(),
        "machine": [machine.architecture, machine.features, machine.triple],
        "host": sorted(host()[2]),
        "driver": data.add(np.frombuffer(pool.driver_code(machine.architecture), np.uint8)),
        "rows": table.rows,
    }


def read_cache(
    cache: Any, portable: PortableProgram, data: Array, file: MappedFile | None
) -> Compilation | None:
    """The model, if the cache holds the code that compiling it here would give."""
    if not cache or cache["release"] != release():
        return None
    architecture, features, triple = cache["machine"]
    machine = Machine(architecture, tuple(features))
    if machine.missing_here() or machine.triple != triple:
        return None
    if portable.target == "cpu" and cache["host"] != sorted(host()[2]):
        from stridewise.targets.cpu.chips import find_cpu  # This imports most of the compiler.

        if find_cpu(None).machine != machine:
            return None
    objects, constructors = _shared(portable), _constructors(portable, data, file)
    pool.adopt_driver(constructors["bytes"](*cache["driver"]))
    for name, *fields in cache["rows"]:
        construct = constructors.get(name) or _find_class(name)
        objects.append(construct(*(objects[x[0]] if type(x) is list else x for x in fields)))
    signature, inputs, executable, narrowing = objects[-1]
    return Compilation(signature, inputs, executable, narrowing, portable)


def _shared(portable: PortableProgram) -> list[Any]:
    """The table's first rows: what the manifest holds, and the class of a branch's results."""
    signature = portable.program.signature
    known = (
        signature.parameters,
        signature.returns,
        signature.state,
        signature.memory,
        signature.edits,
    )
    return [*known, tuple, *(piece.data for piece in portable.store.pieces)]


def _constructors(
    portable: PortableProgram, data: Array, file: MappedFile | None
) -> dict[str, Callable[..., Any]]:
    def copied(*span: int) -> bytes:
        with portable.store.unchanged():
            return spanned(data, span).tobytes()

    def executable(plan: Plan[MachineCode]) -> CpuRunner:
        return MappedRunner(plan, file) if file and plan.weights else CpuRunner(plan)

    def repacked(sources: tuple[str, ...], packing: Packing | None) -> Array:
        weights = portable.store.joined(sources)
        memory = allocate(packed_bytes(packing) if packing else weights.size)
        pack(weights, packing, memory)
        return memory

    return {
        "tuple": lambda *items: items,
        "list": lambda *items: list(items),
        "frozenset": lambda *items: frozenset(items),
        "dict": lambda *pairs: dict(pairs),
        "bytes": copied,
        "executable": executable,
        "memory": lambda *span: spanned(data, span),
        "repacked": repacked,
        "dtype": dtypes.BY_NAME.__getitem__,
        "class": _find_class,
        "member": getattr,
    }


@functools.cache
def _find_class(name: str) -> Any:
    return pkgutil.resolve_name(f"stridewise.{name}")


def _class_name(kind: type) -> str:
    package, _, module = kind.__module__.partition(".")
    assert package == "stridewise", f"a plan must be plain data, not {kind}"
    return f"{module}:{kind.__qualname__}"


@dataclasses.dataclass
class _Repacked:
    """A further form of weights that the file has once, which loading makes again."""

    sources: tuple[str, ...]
    packing: Packing | None


class _Table:
    def __init__(self, portable: PortableProgram, data: Data) -> None:
        self.rows: list[list[Any]] = []
        self._data = data
        self._names = portable.store.types.keys()
        self._objects = _shared(portable)  # Kept, so that no other object gets the id of one.
        self._numbers = {id(x): i for i, x in enumerate(self._objects)}

    def reference(self, x: Any) -> Any:
        if type(x) is str:
            return without_folders(x)
        if x is None or type(x) in (bool, int, float):
            return x
        if id(x) not in self._numbers:
            name, *fields = self._taken_apart(x)
            self.rows.append([name, *map(self.reference, fields)])
            self._numbers[id(x)] = len(self._objects)
            self._objects.append(x)
        return [self._numbers[id(x)]]

    def _taken_apart(self, x: Any) -> tuple[Any, ...]:
        match x:
            case Packed(offset, content, sources, packing):
                is_repacked = self._names >= set(sources) and id(content) not in self._numbers
                memory = _Repacked(sources, packing) if is_repacked else content
                return _class_name(Packed), offset, memory, sources, packing
            case _Repacked(sources, packing):
                return "repacked", sources, packing
            case CpuRunner():
                return "executable", x.plan
            case DType():
                return "dtype", x.name
            case enum.Enum():
                return "member", type(x), x.name
            case type():
                return "class", _class_name(x)
            case bytes():
                return "bytes", *self._data.add(np.frombuffer(x, np.uint8))
            case np.ndarray(ndim=1) if x.dtype == np.uint8:
                return "memory", *self._data.add(x)
            case dict():
                return "dict", *x.items()
            case tuple() | list() | frozenset():
                return _class_name(type(x)) if hasattr(x, "_fields") else type(x).__name__, *x
        return _class_name(type(x)), *(getattr(x, field.name) for field in dataclasses.fields(x))
