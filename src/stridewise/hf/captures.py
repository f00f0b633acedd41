"""Keeps a model's traced programs in the cache, and the verdicts of their checks.

Both are found by the model's fingerprint. A program holds no parameter or buffer, and is bound to
those of the model that finds it. So a copy with other weights is not traced, but it is checked.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise.compiler.settings import Settings
from stridewise.dtypes import Array
from stridewise.frontend.state.reachable import is_a
from stridewise.frontend.threads import tracing
from stridewise.hf.attribute_guards import note_reads, recording_reads
from stridewise.hf.fingerprint import Fingerprint, Uncertain, checksum
from stridewise.hf.weight_guards import known_checksum
from stridewise.hf.witness import Witness, witnessed
from stridewise.ir.program import Program
from stridewise.runtime.cpu.machine import host
from stridewise.runtime.tensors import to_host
from stridewise.signature import LayoutGuard, Signature
from stridewise.support import cache, pickling
from stridewise.support.debug_hooks import log
from stridewise.support.forking import cached_property
from stridewise.support.release import release
from stridewise.weights.store import NO_WEIGHTS, WeightStore, is_generated

Tracer = Callable[[], Program]

_UNPICKLABLE = pickle.PicklingError, AttributeError, TypeError, RecursionError


class _Entry(NamedTuple):
    """Tensors are known by their positions among the fingerprint's objects."""

    program: Program
    signature: bytes
    weights: Mapping[str, int | Array]
    """A tensor, or the data of a constant that the trace made."""
    checksums: Mapping[int, int]
    """Those of the small parameters and buffers whose values the program may depend on."""
    attributes: set[str]
    """The names that the trace read from modules and configs, which the guards must watch."""


class Captures:
    def __init__(self, model: torch.nn.Module, *kind: object) -> None:
        """`kind` is all else that the traces depend on. Its `repr` must identify it."""
        self._fingerprint: Fingerprint | None = None
        """There is none once it is in doubt whether that covers all that the model depends on."""
        try:
            self._fingerprint = Fingerprint(model)
            self._key = release(), self._fingerprint.digest, kind
        except Exception as doubt:  # A model may hold any object, and one may refuse to be read.
            log.debug("the trace cannot be kept: %s", doubt)

    def find(self, trace: Tracer, *kind: object) -> Program | None:
        """The program that `trace` would give. That runs only if other layouts need a variant."""
        if not (self._fingerprint and (stored := cache.read(("capture", self._key, kind)))):
            return None
        entry: _Entry = pickle.loads(stored)
        objects = self._fingerprint.objects
        if any(checksum(objects[i]) != x for i, x in entry.checksums.items()):
            return None
        signature: Signature = pickling.loads(entry.signature, objects.__getitem__)
        if guard := signature.guard:
            recapture = functools.partial(_recapture, trace)
            signature = replace(signature, guard=guard._replace(recapture=recapture))
        weights = {
            name: to_host(objects[x]) if isinstance(x, int) else x
            for name, x in entry.weights.items()
        }
        note_reads(entry.attributes)
        return replace(entry.program.with_weights(weights), signature=signature)

    def make(self, trace: Tracer, *kind: object) -> Program:
        """Trace, and keep the program unless it may depend on more than the key says."""
        if not self._fingerprint:
            return trace()
        with tracing, recording_reads(attributes := set[str]()), witnessed() as witness:
            program = trace()
        try:
            entry = _entry(program, self._fingerprint, witness, attributes)
            cache.write(("capture", self._key, kind), pickle.dumps(entry))
        except (Uncertain, *_UNPICKLABLE) as doubt:
            log.debug("the trace cannot be kept: %s", doubt)
            self._fingerprint = None
        return program

    def verdict(self, settings: Settings, *kind: object) -> Any:
        """What `keep_verdict` was given for this model with these very weights, or None."""
        stored = cache.read(key) if (key := self._verdict_key(settings, kind)) else None
        return pickle.loads(stored) if stored else None

    def keep_verdict(self, verdict: object, settings: Settings, *kind: object) -> None:
        if key := self._verdict_key(settings, kind):
            cache.write(key, pickle.dumps(verdict))

    def _verdict_key(self, settings: Settings, kind: object) -> object:
        # Calibrating and tuning may give another build each time.
        if not self._fingerprint or settings.calibration or settings.tune:
            return None
        options = settings.for_passes(), settings.check, settings.target, sorted(host()[2])
        return "verdict", self._key, kind, options, self._weights

    @cached_property
    def _weights(self) -> list[int]:
        assert self._fingerprint
        return [known_checksum(x) or checksum(x) for x in self._fingerprint.members.values()]


def _recapture(trace: Tracer, args: Any, kwargs: Any) -> Any:
    guard = trace().signature.guard
    assert guard
    return guard.recapture(args, kwargs)


def _entry(
    program: Program, fingerprint: Fingerprint, witness: Witness, attributes: set[str]
) -> _Entry:
    if program.calls or not witness.is_complete:
        raise Uncertain("PyTorch runs a part of it, or a profiler is on")
    for code, home in witness.functions.items():
        if not fingerprint.covers(code, home):
            raise Uncertain(f"its attributes do not lead to {home}.{code.co_qualname}")
    weights = _sources(program.weights, fingerprint)
    bound = {id(fingerprint.objects[x]) for x in weights.values() if isinstance(x, int)}
    read = fingerprint.members.keys() & (witness.read | (witness.operands - bound))
    checksums = {fingerprint.positions[x]: checksum(fingerprint.members[x]) for x in read}
    bare = replace(program.with_weights(NO_WEIGHTS), signature=Signature.plain((), 0))
    return _Entry(bare, _pickled(program.signature, fingerprint), weights, checksums, attributes)


def _sources(weights: WeightStore, fingerprint: Fingerprint) -> dict[str, int | Array]:
    """For each weight, the position of the tensor that it is, or else its data."""

    def place(x: Array) -> object:
        return x.ctypes.data, x.dtype, x.shape, x.strides

    tensors = {i: x for i, x in enumerate(fingerprint.objects) if is_a(x, torch.Tensor)}
    arrays = {i: to_host(x) for i, x in tensors.items()}
    positions = {place(x): i for i, x in arrays.items()}
    members = [x for i, x in arrays.items() if id(tensors[i]) in fingerprint.members]
    sources: dict[str, int | Array] = {}
    for name, data in weights.items():
        # A generated name stands for the data, and would be wrong for another model's.
        position = None if is_generated(name) else positions.get(place(data))
        if position is None and any(np.may_share_memory(data, x) for x in members):
            raise Uncertain(f"it reads a weight as '{name}'")
        sources[name] = data if position is None else position
    return sources


def _pickled(signature: Signature, fingerprint: Fingerprint) -> bytes:
    """The model's own objects, such as the dicts that hold its state, become their positions."""

    def position_of(x: Any) -> int | None:
        position = fingerprint.positions.get(id(x))
        if position is None and is_a(x, torch.Tensor):
            raise Uncertain("its state is not its own")
        return position

    if guard := signature.guard:
        signature = replace(signature, guard=LayoutGuard(*guard[:-1]))
    return pickling.dumps(signature, position_of)
