"""Caches the builds of a model, drops those that a change outdates, and limits recompilation."""

from __future__ import annotations

import gc
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from stridewise.frontend.state.python_objects import records_refused
from stridewise.hf.attribute_guards import (
    REQUIRES_GRAD,
    AttributeGuard,
    foreign_hooks,
    home,
    recording_reads,
)
from stridewise.hf.loans import WideCopies, settle_loans
from stridewise.hf.reporting import FIRST_CALL, Compile, Entry, History, listed
from stridewise.hf.weight_guards import WeightGuard
from stridewise.saving import Compiled
from stridewise.support.progress import shown_if_slow
from stridewise.torch_private import buffer_dict

_MOST_BUILDS = 8
"""A build that shares no weights holds its own copy, so this bounds the memory that is used."""
_FREE_CHANGES = 8
"""After this many short-lived builds in a row, the wait for each new one doubles."""
_LONG_LIFE = 256
"""A build that has served this many calls, or decoding steps, was worth making."""
_KEPT_BYTES = 2**30
"""A build's checks run the model many times in PyTorch. They share this much of f32 copies."""
_SLOW_BYTES = 2**25
"""A checksum of this many bytes takes about ten milliseconds."""


class Declined(Exception):
    """PyTorch must run this call, for the reason given."""


@dataclass(frozen=True, eq=False)
class Build:
    kind: Hashable
    """The key of the calls that the build is for."""
    compiled: Compiled
    detail: Any
    """The shapes that a forward was compiled for, or the `Adapter`."""

    @property
    def state(self) -> set[Hashable]:
        """The keys of the tensors that the build writes. They are inputs, so it stays valid."""
        state = self.compiled.signature.state
        return {id(x.tensor) for x in state} | {home(*at) for x in state for at in x.homes}

    def objection(self, arguments: Iterable[Any]) -> str | None:
        """Why the model would now take another path than the build, because of autograd."""
        guard = self.compiled.signature.autograd
        return guard.objection(arguments) if guard else None


@dataclass(eq=False)
class ModelVersion:
    """One setting of a model's attributes, with the builds for it and for the current weights."""

    attributes: AttributeGuard
    obstacle: str | None
    cause: str
    """Why it needs a first build."""
    weights: WeightGuard | None = None
    builds: list[Build] = field(default_factory=list)
    failures: dict[Hashable, str] = field(default_factory=dict)
    """Why compiling failed, by kind. A write to the weights keeps these: it would fail again."""
    calls: int = 0
    was_traced: bool = False

    @property
    def unmarked_bytes(self) -> int:
        return self.weights.unmarked_bytes if self.weights else 0


class BuildCache:
    """The builds of one model, by the state of its attributes. Callers hold the lock `tracing`."""

    def __init__(self, model: nn.Module, forward: Any, is_strict: bool) -> None:
        self._model, self._forward, self._is_strict = model, forward, is_strict
        self._versions: list[ModelVersion] = []
        """The current version is first. An older one may match again, as when adapters switch."""
        self._names: set[str] = set()
        self._short_lives = 0
        self._has_warned = False
        self.wide = WideCopies()
        self.history = History()
        self.origins: weakref.WeakKeyDictionary[Build, Compile] = weakref.WeakKeyDictionary()

    @property
    def builds(self) -> list[Build]:
        """The builds for the model's state at its last call."""
        return self._versions[0].builds if self._versions else []

    def current(self) -> ModelVersion:
        """The version for a call that is about to be made."""
        settle_loans()
        version = self._matching()
        if not version.obstacle:
            self._drop_outdated(version)
            if not self._has_warned and version.unmarked_bytes > _SLOW_BYTES:
                self._warn_if_slow(version)
        self.count_call(version)
        return version

    def count_call(self, version: ModelVersion) -> None:
        self.wide.count_call()
        version.calls += 1
        if version.calls == _LONG_LIFE and version.builds:
            self._short_lives = 0

    def build(
        self, version: ModelVersion, make: Callable[[], Build], entry: Entry, reason: str
    ) -> Build:
        """Add to the current version's builds, or raise `Declined`.

        `reason` says why those that it has do not serve the call.
        """
        if version is not self._matching():
            raise Declined("another thread changed it during the call.")
        if len(version.builds) >= _MOST_BUILDS:
            raise Declined(f"it has been compiled {_MOST_BUILDS} times for other arguments.")
        if not version.was_traced:
            patience = min(2 ** (self._short_lives - _FREE_CHANGES), _LONG_LIFE)
            if version.calls <= patience and not self._is_strict:
                raise Declined("it keeps changing. It is compiled again once it stays the same.")
            self._short_lives += 1
            version.was_traced = True
        while sum(len(x.builds) for x in self._versions) >= _MOST_BUILDS:
            self._versions.pop()
        reason, began = reason if version.builds else version.cause, time.perf_counter()
        try:
            with (
                shown_if_slow(),
                recording_reads(self._names),
                records_refused(),
                WideCopies(_KEPT_BYTES).in_use(),
            ):
                build = make()
            version.builds.append(build)
            if (guard := build.compiled.signature.autograd) and guard.requires_grad is not None:
                self._names.add(REQUIRES_GRAD)
        finally:
            self._renew(version)
        ended = time.perf_counter()
        self.origins[build] = Compile(entry, reason, ended - began, ended)
        self.history.add(self.origins[build])
        return build

    def keep_failures(self, version: ModelVersion) -> None:
        """Carry failures over an eager call, so that changes by `forward` cause no retry."""
        if version.failures:
            self._matching().failures |= version.failures

    def _matching(self) -> ModelVersion:
        version = next((x for x in self._versions if x.attributes.are_current()), None)
        if version is None:
            version = ModelVersion(self._attributes(), _obstacle(self._model), self._cause())
        elif version is self._versions[0]:
            return version
        # A version must not keep alive the weights that the model has dropped.
        held = version.attributes.tensors.keys()
        self._versions = [version] + [
            x
            for x in self._versions
            if x is not version and (x.builds or x.failures) and x.attributes.tensors.keys() <= held
        ]
        return version

    def _cause(self) -> str:
        """Why no version matches the model."""
        if built := next((x for x in self._versions if x.builds), None):
            return f"{built.attributes.first_change(self._model)} changed."
        return self._versions[0].cause if self._versions else FIRST_CALL

    def _attributes(self) -> AttributeGuard:
        return AttributeGuard(self._model, self._forward, self._names)

    def _drop_outdated(self, version: ModelVersion, is_trusted: bool = False) -> None:
        if version.weights is None:
            version.weights = WeightGuard(version.attributes.tensors)
        elif written := version.weights.written(version.attributes.tensors, is_trusted):
            if version.builds:
                version.cause = f"{_names_of(written, self._model)} changed."
            version.builds = [x for x in version.builds if written <= x.state]
            if not version.builds:
                self._versions, version.calls, version.was_traced = [version], 0, False

    def _renew(self, version: ModelVersion) -> None:
        """Snapshot again after a trace, which shows what is read, and may set lazy attributes."""
        settle_loans()
        self._drop_outdated(version, is_trusted=True)
        version.attributes = self._attributes()
        version.weights = WeightGuard(version.attributes.tensors)

    def _warn_if_slow(self, version: ModelVersion) -> None:
        gc.collect()  # What holds the weights may be garbage, even the compiler's own.
        self._drop_outdated(version)
        if (size := version.unmarked_bytes) > _SLOW_BYTES:
            self._has_warned = True
            warnings.warn(
                f"Each call of {type(self._model).__name__} reads {size >> 20} MB of its weights "
                "to see if they were written, because something else holds their memory. Delete "
                "any state_dict, NumPy array or result with gradients that you have kept, or give "
                "the model its own copies.",
                stacklevel=2,
            )


def _names_of(keys: Collection[Hashable], model: nn.Module) -> str:
    """The tensors that have these keys in an `AttributeGuard`."""
    names: dict[Hashable, str] = {id(x): name for name, x in model.named_parameters("model")}
    for path, module in model.named_modules(prefix="model"):
        names |= {home(buffer_dict(module), x): f"{path}.{x}" for x in buffer_dict(module)}
    return listed(name for key, name in names.items() if key in keys) or "a tensor that it reads"


def _obstacle(model: nn.Module) -> str | None:
    modules = [*model.modules()]
    if any(x.training for x in modules):
        return "it is in training mode. Call eval() on it first."
    return "it has forward hooks." if any(map(foreign_hooks, modules[1:])) else None
