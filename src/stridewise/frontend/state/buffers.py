"""A model's parameters and buffers in a trace, and which of them it writes or assigns."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from stridewise.errors import UnsupportedError
from stridewise.frontend.origins import origin_of
from stridewise.frontend.state import runs
from stridewise.frontend.state.reachable import Member, Reachable
from stridewise.runtime.tensors import own_behaviour
from stridewise.signature import State
from stridewise.torch_private import storage_id

_SMALL = 64


def is_small(tensor: torch.Tensor) -> bool:
    """A small tensor that is only read is not faked, so that Python can read its data."""
    return tensor.numel() <= _SMALL


class Buffers:
    """Tracks the members, a model's parameters and buffers, across the attempts to export it."""

    def __init__(self, reach: Reachable, declared: Collection[int]) -> None:
        """`declared` has the ids of the members that are state, even if they are only read."""
        self._reach, self._members = reach, [*reach.members()]
        ordinary = [x for x in self._members if _is_ordinary(x.tensor)]
        self._names: dict[Any, str] = {_place(x.tensor): x.name for x in reversed(ordinary)}
        self._live: set[int] = set(declared)
        """The ids of the tensors that are declared, or that the model writes or assigns."""
        self._assigned: set[int] = set()
        """The indices of the members that the model assigns to."""
        self._is_outdated = False

    def shell(self) -> torch.nn.Module:
        """The shell: an empty module for export, holding the tensors that become graph inputs."""
        shell = torch.nn.Module()
        self._homes: dict[str, list[Member]] = {}
        self._stood_for: dict[str, torch.Tensor] = {}
        names: dict[int, str] = {}
        for i, member in enumerate(self._members):
            tensor = member.tensor
            if not _is_ordinary(tensor) or (is_small(tensor) and id(tensor) not in self._live):
                continue
            if i in self._assigned and self._is_shared(member):
                # An assignment unties this member from the others that hold the same tensor.
                tensor = member.holder[member.key] = tensor.detach()
            name = names.setdefault(id(tensor), f"weight{i}")
            self._homes.setdefault(name, []).append(member)
            self._stood_for[name] = tensor
            if isinstance(tensor, torch.nn.Parameter):
                shell.register_parameter(name, tensor)
            else:
                shell.register_buffer(name, tensor)
        self._is_outdated = False
        return shell

    @property
    def state(self) -> dict[str, State]:
        """The `State` for each tensor of the shell, in case the model turns out to write it."""
        return {
            name: State(members[0].name, tuple((x.holder, x.key) for x in members))
            for name, members in self._homes.items()
        }

    def name_of(self, tensor: torch.Tensor) -> str:
        """The name of the parameter or buffer that `tensor` is an alias of, or an empty string."""
        return self._names.get(_place(tensor), "")

    def fakes(self, shell: torch.nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((tensor, getattr(shell, name)) for name, tensor in self._stood_for.items())

    def live_storages(self, shell: torch.nn.Module) -> set[int]:
        names = (name for name, homes in self._homes.items() if id(homes[0].tensor) in self._live)
        return {storage_id(getattr(shell, name)) for name in names}

    def take_assignments(
        self, shell: torch.nn.Module, replaced: Callable[[Any], Any]
    ) -> dict[str, torch.Tensor]:
        """Undo the model's assignments to members, and return the values that it assigned.

        An assignment that changes the shape or the dtype is not undone: it counts as Python state.
        """
        names = {id(x): name for name, members in self._homes.items() for x in members}
        assigned = {}
        for i, member in enumerate(self._members):
            name = names.get(id(member))
            old = self._stood_for[name] if name else member.tensor
            new = member.holder.get(member.key)
            if new is old or not _fits(new, old):
                continue
            member.holder[member.key] = old
            if name and replaced(new) is getattr(shell, name):
                continue  # The same tensor was assigned back, as `+=` does.
            self._is_outdated |= i not in self._assigned and (not name or self._is_shared(member))
            self._assigned.add(i)
            self._live.add(id(member.tensor))
            if name:
                assigned[name] = replaced(new)
        return assigned

    def note_writes(self, shell: torch.nn.Module, nodes: Sequence[Node]) -> bool:
        """Record the members that `nodes` write. True, to trace again, if one was not faked."""
        writers = {x: node for node in nodes for x in runs.written_storages([node])}
        for name, members in self._homes.items():
            if storage_id(getattr(shell, name)) in writers:
                self._live.add(id(members[0].tensor))
        registered = {id(x.tensor) for members in self._homes.values() for x in members}
        unregistered = {id(x.tensor) for x in self._members if _is_ordinary(x.tensor)} - registered
        if not writers:
            return self._is_outdated
        for tensor, storage in runs.constants(nodes):
            if not (writer := writers.get(storage)):
                continue
            if id(tensor) not in unregistered:
                raise UnsupportedError(
                    f"The model writes to {self._reach.name_of(tensor)} in {origin_of(writer)}. "
                    "To carry state between calls, register it as a buffer of a module, or pass "
                    "it in as an argument."
                )
            self._live.add(id(tensor))
            self._is_outdated = True
        return self._is_outdated

    def check_apart(
        self, shell: torch.nn.Module, assigned: Mapping[str, Any], nodes: Sequence[Node]
    ) -> None:
        """Refuse a write to a member that aliases another, since compiled ones never do."""
        written = runs.written_storages(nodes)
        fakes = {name: getattr(shell, name) for name in self._homes}
        after = {name: storage_id(assigned.get(name, x)) for name, x in fakes.items()}
        owners = collections.Counter(map(storage_id, fakes.values()))
        for name in (x for x in fakes if storage_id(fakes[x]) in written):
            if owners[storage_id(fakes[name])] > 1:
                raise UnsupportedError(
                    f"'{self._homes[name][0].name}' shares memory with a buffer that the model "
                    "writes to. Keep one of them, and take the other as a view of it in forward."
                )
        for name, other in itertools.product(assigned, fakes):
            is_written = {storage_id(fakes[name]), storage_id(fakes[other])} & written
            if name != other and after[name] == after[other] and is_written:
                first, second = (self._homes[x][0].name for x in (name, other))
                raise UnsupportedError(
                    f"The model makes '{first}' share the memory of '{second}', and writes to "
                    "one in place. Assign a clone."
                )

    def _is_shared(self, member: Member) -> bool:
        return sum(x.tensor is member.tensor for x in self._members) > 1


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return storage_id(tensor), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not own_behaviour(tensor)


def _fits(new: Any, old: torch.Tensor) -> bool:
    if not isinstance(new, torch.Tensor) or (new.dtype, new.dim()) != (old.dtype, old.dim()):
        return False
    return bool(statically_known_true(sym_eq(tuple(new.shape), tuple(old.shape))))
