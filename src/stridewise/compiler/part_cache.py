"""Keeps each compiled part in the cache, so that the same program is not fused or scheduled again.

An entry holds the plan and its code, but of the program's weights only how to pack them. So it also
serves a program with other weights, unless a pass has looked at the data of one that differs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import pickle
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from stridewise.ir.program import Operation, Origin, Program, Value
from stridewise.ir.stages import noting_reads
from stridewise.runtime.cpu.cores import usable_cpus
from stridewise.runtime.executable import Part
from stridewise.runtime.llvm.codegen import start_a_worker
from stridewise.runtime.sizing import PlanRunner
from stridewise.signature import Leaf
from stridewise.support import cache, pickling
from stridewise.support.debug_hooks import is_observed
from stridewise.support.release import release
from stridewise.targets.options import PassOptions
from stridewise.targets.target import Target
from stridewise.targets.weight_block import Slot, filled, memory_reserved
from stridewise.weights.packing import Packing, as_bytes
from stridewise.weights.store import Packed, WeightStore, literal

_MOST_DERIVED_BYTES = 1 << 26
"""A part that has computed more weights than this is not kept, since they would fill the cache."""
_FOR_THE_CALLER: dict[str, Any] = {
    "parameters": (),
    "returns": Leaf(0),
    "state": (),
    "guard": None,
    "edits": (),
    "conditions": (),
    "autograd": None,
}
"""The fields of a signature with the user's objects. Neither the key nor the passes see them."""
_ATOMS = {type(None), bool, int, str}


class _Piece(NamedTuple):
    offset: int
    size: int
    sources: tuple[str, ...]
    packing: Packing | None
    data: bytes | None
    """The packed bytes, if passes computed them. Otherwise they come from the program's weights."""


class _Entry(NamedTuple):
    digests: Mapping[str, bytes]
    """Those of the weights whose data the part depends on."""
    pieces: tuple[_Piece, ...]
    part: bytes
    """A pickle in which a packed weight is its position in `pieces`, and a runner is its plan."""


def compile_or_load(
    compile_whole: Callable[[Program, Target, str, PassOptions], Part],
    program: Program,
    target: Target,
    prefix: str,
    options: PassOptions,
) -> Part:
    signature = dataclasses.replace(program.signature, **_FOR_THE_CALLER)
    program = dataclasses.replace(program, signature=signature)
    if is_observed() or options.tuning_seconds or not target.has_kernels:
        return compile_whole(program, target, prefix, options)
    key = "part", release(), _digest((program, target, prefix, options))
    if stored := cache.read(key):
        entry: _Entry = pickle.loads(stored)
        if entry.digests == _digests(program.weights, [*entry.digests]):
            return _loaded(entry, program.weights, target)
    start_a_worker()  # It loads LLVM while the passes run.
    with noting_reads() as read, memory_reserved(program.weights):
        part = compile_whole(program, target, prefix, options)
    derived = [x for x in part.weights if not program.weights.keys() >= set(x.sources)]
    if sum(x.data.size for x in derived) <= _MOST_DERIVED_BYTES:
        read.update(name for x in derived for name in x.sources)
        digests = _digests(program.weights, [x for x in program.weights if x in read])
        with contextlib.suppress(RecursionError):  # An index may be too deep to pickle.
            cache.write(key, pickle.dumps(_entry(part, digests, derived)))
    return part


def _entry(part: Part, digests: Mapping[str, bytes], derived: list[Packed]) -> _Entry:
    positions, computed = {id(x): i for i, x in enumerate(part.weights)}, {*map(id, derived)}

    def stand_in(x: Any) -> object:
        if isinstance(x, Packed):
            return positions[id(x)]
        return x.plan if isinstance(x, PlanRunner) else None

    pieces = (
        _Piece(
            x.offset,
            x.data.size,
            x.sources,
            x.packing,
            x.data.tobytes() if id(x) in computed else None,
        )
        for x in part.weights
    )
    return _Entry(digests, tuple(pieces), pickling.dumps(part, stand_in))


def _loaded(entry: _Entry, weights: WeightStore, target: Target) -> Part:
    def slot(x: _Piece) -> Slot:
        if x.data is None:
            return Slot(
                tuple(weights[name] for name in x.sources), x.sources, x.packing, x.offset, x.size
            )
        return Slot((np.frombuffer(x.data, np.uint8),), x.sources, None, x.offset, x.size)

    packed = filled([*map(slot, entry.pieces)])
    pieces = [x._replace(packing=piece.packing) for x, piece in zip(packed, entry.pieces)]

    def resolve(stand_in: Any) -> object:
        return pieces[stand_in] if isinstance(stand_in, int) else target.runner(stand_in)

    part: Part = pickling.loads(entry.part, resolve)
    return part


def _digests(weights: WeightStore, names: list[str]) -> dict[str, bytes]:
    def digest(name: str) -> bytes:
        return hashlib.sha1(as_bytes(weights[name]).data, usedforsecurity=False).digest()

    with ThreadPoolExecutor(usable_cpus()) as threads:
        return dict(zip(names, threads.map(digest, names)))


def _digest(root: object) -> str:
    """The same in every process for programs of one structure. Equal objects share a row."""
    rows: dict[object, int] = {}
    structures: dict[object, int] = {}
    seen: dict[int, tuple[str, object]] = {}

    def described(x: Any) -> object:
        if type(x) in _ATOMS:
            return x
        if type(x) is tuple:
            return tuple(map(described, x))
        if id(x) not in seen:
            row = type(x).__name__, fields(x), len(rows) if isinstance(x, Value) else None
            seen[id(x)] = f"#{rows.setdefault(row, len(rows))}", x
        return seen[id(x)][0]

    def fields(x: Any) -> object:
        if callable(x) and hasattr(x, "__qualname__"):
            return x.__qualname__
        if isinstance(x, Program):
            body = described((x.inputs, x.operations, x.results, x.signature))
            return body, *((name, literal(data)) for name, data in x.weights.items())
        if isinstance(x, Operation) and (structure := x.structure) is not x:
            if structure not in structures:
                structures[structure] = rows.setdefault(described(structure), len(rows))
            return structures[structure], described((x.operands, x.results, x.origin))
        if isinstance(x, Origin):
            return x.op, x.module  # No part holds a line, which any edit of a script would move.
        if dataclasses.is_dataclass(x):
            compared = (y.name for y in dataclasses.fields(x) if y.compare)
            return tuple(described(getattr(x, name)) for name in compared)
        if isinstance(x, tuple | list):
            return tuple(map(described, x))
        if isinstance(x, frozenset):
            return tuple(sorted(repr(described(y)) for y in x))
        return x.name if isinstance(x, enum.Enum) else repr(x)

    described(root)
    return hashlib.sha256(repr([*rows]).encode()).hexdigest()
