"""Calls of a model that leave no trace in it, in their arguments or in the random generator."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stridewise.dtypes import BY_NAME, Array
from stridewise.frontend.state.snapshot import Snapshot, is_tensor
from stridewise.runtime.tensors import to_array
from stridewise.support.contexts import setting
from stridewise.verification import examples
from stridewise.verification.arrays import Arguments, named_arrays
from stridewise.verification.eager import NoTrapMode

_LARGEST_BUFFER = 1 << 20
"""In bytes. A larger buffer that the build does not write counts as constant, and is not copied."""

in_sandbox = contextvars.ContextVar("in_sandbox", default=False)
"""Set while the model runs for the compiler's own purposes, and not for the user."""


class Outcome(NamedTuple):
    results: Mapping[str, Array]
    writes: Mapping[str, Array]
    """The arguments after the call, and the buffers that differ from `start`."""
    start: Mapping[str, Array]

    def get(self, name: str) -> Array | None:
        return next((arrays[name] for arrays in self if name in arrays), None)


class Sandbox:
    def __init__(self, model: Any, state: Sequence[Any]) -> None:
        """`state` has the tensors that calls may write, apart from the model's buffers."""
        self._snapshot = Snapshot(model)
        members = [*self._snapshot.reach.members()]
        self.weights = [x.tensor for x in members]
        self.modules = self._snapshot.reach.modules
        written = {id(x) for x in state}
        dense = (x for x in members if x.tensor.is_cpu and x.tensor.layout is torch.strided)
        self._members = {
            f"'{x.name}' after the call": x
            for x in dense
            if (id(x.tensor) in written or (x.is_buffer and x.tensor.nbytes <= _LARGEST_BUFFER))
            and not x.tensor.is_quantized
        }
        tensors = {id(x): x for x in (*state, *(x.tensor for x in self._members.values()))}
        self._saved = {key: (x, np.array(to_array(x))) for key, x in tensors.items()}
        self._start = {name: self._saved[id(x.tensor)][1] for name, x in self._members.items()}

    def run(
        self,
        function: Callable[..., Any],
        calls: Sequence[Arguments],
        manner: contextlib.AbstractContextManager[Any] | None = None,
    ) -> tuple[list[Outcome], Exception | None]:
        """The outcomes of calls in a row, up to the first that fails, and that call's error."""
        outcomes = []
        with self.undone(), torch.no_grad(), NoTrapMode():
            try:
                for call in map(examples.copied, calls):
                    with manner or contextlib.nullcontext():
                        result = function(*call.args, **call.kwargs)
                    outcomes.append(self._outcome(result, call))
            except Exception as error:
                return outcomes, error
        return outcomes, None

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        random_state = torch.get_rng_state()
        try:
            with setting(in_sandbox, True):
                yield
        finally:
            self._snapshot.restore(is_leftover=is_tensor)
            for tensor, saved in self._saved.values():
                if tensor.shape != saved.shape:  # Its `.data` was replaced.
                    tensor.data = torch.empty(saved.shape, dtype=tensor.dtype)
                if not _has_same_bits(array := to_array(tensor), saved):
                    array[...] = saved
            torch.set_rng_state(random_state)

    def _outcome(self, result: Any, call: Arguments) -> Outcome:
        arguments = _tensors({"args": call.args, **call.kwargs})
        writes = {f"'{name}' after the call": x for name, x in arguments.items()}
        for name, member in self._members.items():
            start, now = self._start[name], member.holder.get(member.key)
            if now is None or (now.dtype, now.shape) != (member.tensor.dtype, start.shape):
                continue  # A buffer that changes its shape is a log or a cache, and not state.
            if not _has_same_bits(array := to_array(now), start):
                writes[name] = np.array(array)
        results = {name: np.array(x) for name, x in _tensors(result).items()}
        return Outcome(results, writes, self._start)


def _tensors(structure: Any) -> dict[str, Array]:
    """The named arrays of the dtypes that programs have, which excludes integers over 64 bits."""
    return {name: x for name, x in named_arrays(structure).items() if x.dtype.name in BY_NAME}


def _has_same_bits(array: Array, other: Array) -> bool:
    return array.tobytes() == other.tobytes()
