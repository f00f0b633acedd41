"""The state that a module's entry points share: declared buffers, written in place, and no more."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.eager_layout import storages
from stridewise.frontend.mutation import written_by
from stridewise.frontend.origins import origin_of
from stridewise.frontend.state.reachable import Reachable
from stridewise.frontend.state.snapshot import Change, is_tensor
from stridewise.runtime.tensors import footprint
from stridewise.signature import Signature
from stridewise.torch_private import op_name, storage_id

_BY_METHOD = (
    'Give args, kwargs and dynamic_shapes by the names of the methods, as in {"forward": (x,)}.'
)
_INDEXED_WRITES = ("index_", "scatter", "put")
_MOST_BYTES_COPIED = 1 << 16
"""State of up to this size may be updated through a copy, which costs about as much as a call."""
_READ_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "__dict__", "asdict"}


class EntryPoint(NamedTuple):
    model: torch.nn.Module
    name: str
    peers: Sequence[str]
    """The names of the module's other entry points."""
    patterns: Sequence[str]
    """Globs for the names of the buffers that are state."""

    def method(self, name: str | None = None) -> Any:
        """This entry point or a peer. For `forward` that is the model, so that its hooks run."""
        name = name or self.name
        found = getattr(self.model, name, None)
        if getattr(found, "__self__", None) is not self.model:
            raise InputError(f"{type(self.model).__name__} has no method {name!r}. {_BY_METHOD}")
        return self.model if name == "forward" else found

    def declared(self) -> dict[int, str]:
        """The names of the state's tensors, by their ids."""
        tensors = dict(self.model.named_buffers(remove_duplicate=False))
        tensors |= self.model.named_parameters(remove_duplicate=False)
        names: dict[int, str] = {}
        for pattern in self.patterns:
            if not (matches := [x for x in tensors if fnmatch.fnmatchcase(x, pattern)]):
                raise InputError(f"state has {pattern!r}, which names no buffer of the model.")
            for name in matches:
                if not tensors[name].is_contiguous():
                    raise InputError(f"The state '{name}' must be contiguous.")
                names.setdefault(id(tensors[name]), name)
        found = Reachable(self.method()).objects.values()
        memory = [(x.name, x.value) for x in found if type(x.value) is np.ndarray]
        for name in names.values():
            own = footprint(tensors[name])
            for other in (other for other, x in memory if np.may_share_memory(own, x)):
                raise UnsupportedError(
                    f"'{other}' shares memory with the state '{name}'. Keep one of them, and take "
                    "the other as a view of it in each method."
                )
            memory.append((name, own))
        return names

    def refuse_python_state(self, changes: Sequence[Change]) -> None:
        """Raise if a peer could read one of the changes that this entry point makes in Python."""
        for peer in self.peers if changes else ():
            reach = Reachable(self.method(peer))
            if change := next((x for x in changes if _may_read(reach, x)), None):
                raise UnsupportedError(
                    f"'{self.name}' changes '{change.name}' in Python, and '{peer}' may read it. "
                    "Keep it in a buffer of a fixed shape, write that in place, and name it in "
                    "state=. Or return it, and pass it in."
                )

    def with_state(
        self, signature: Signature, declared: Mapping[int, str], partial: Mapping[int, str]
    ) -> Signature:
        """`signature` once its state has been checked. `partial` is from `partial_writes`."""
        inputs = dict(enumerate(signature.state, signature.tensor_count))
        for state in (x for x in signature.state if id(x.tensor) not in declared):
            raise UnsupportedError(
                f"'{self.name}' writes to '{state.name}', which is not declared. Add it to state=."
            )
        for _, position in signature.assignments:
            raise UnsupportedError(
                f"'{self.name}' assigns a new tensor to the state '{inputs[position].name}'. "
                "Update it in place instead, as copy_ and += do."
            )
        return replace(
            signature,
            state=tuple(x._replace(name=declared[id(x.tensor)]) for x in signature.state),
            in_place=tuple(
                (position, partial[id(x.tensor)])
                for position, x in inputs.items()
                if id(x.tensor) in partial
            ),
        )


def _may_read(reach: Reachable, change: Change) -> bool:
    """Whether the code in `reach` could notice `change`. In doubt, it could."""
    owner = change.cell.found
    if owner.is_owned and not reach.words.isdisjoint(_READ_ANY_ATTRIBUTE):
        return True
    if not change.cell.has_attributes:
        return id(owner.value) in reach.objects
    # Torch's layers read their settings in code that is not searched. A plain tensor on one of
    # them is no setting, but a weight that a hook such as weight_norm's sets before each use.
    kinds = (x for x in type(owner.value).__mro__ if x is not torch.nn.Module)
    is_layer = any(x.__module__.startswith("torch.") for x in kinds)
    is_setting = change.key == "training" or (is_layer and not is_tensor(change.old))
    return is_setting or reach.reads(change.variable)


def entry_points(
    model: Any, tables: Sequence[Any], state: str | Sequence[str], reserved: Collection[str]
) -> list[EntryPoint]:
    """An entry point for each key of `tables`, which hold the examples of the methods."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if not all(isinstance(x, Mapping) for x in tables) or not any(tables):
        raise InputError(_BY_METHOD)
    names = [*dict.fromkeys(str(name) for table in tables for name in table)]
    patterns = [state] if isinstance(state, str) else [*map(str, state or ())]
    entries = [EntryPoint(model, x, [y for y in names if y != x], patterns) for x in names]
    for entry in entries:
        if entry.name in reserved:
            raise InputError(f"A module has its own {entry.name!r}. Give the method another name.")
        entry.method()  # A bad name is refused before the slow traces.
    return entries


def partial_writes(
    nodes: Sequence[Node], fakes: Iterator[tuple[torch.Tensor, torch.Tensor]]
) -> dict[int, str]:
    """The ids of the large tensors of which `nodes` write little, each with the last such write.

    Copying such a tensor would cost far more than the writes do. `fakes` pairs each with its fake.
    """
    writes = [(node, target) for node in nodes for target in written_by(node)]
    found = {}
    for tensor, fake in fakes:
        own = [(node, target) for node, target in writes if storage_id(fake) in storages(target)]
        is_most = statically_known_true(2 * sum(starmap(_visited, own)) >= tensor.numel())
        if own and tensor.nbytes > _MOST_BYTES_COPIED and not is_most:
            found[id(tensor)] = str(origin_of(own[-1][0]))
    return found


def _visited(write: Node, target: Node) -> Any:
    """How many elements `write` goes over. One at given positions counts none, one by mask all."""
    operands = (x.meta.get("val") for x in write.all_input_nodes if x is not target)
    has_mask = any(getattr(x, "dtype", None) == torch.bool for x in operands)
    is_indexed = op_name(write.target).startswith(_INDEXED_WRITES) and not has_mask
    return 0 if is_indexed else target.meta["val"].numel()
