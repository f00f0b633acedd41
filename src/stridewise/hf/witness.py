"""Watches a model's code in a trace, for what its fingerprint must cover."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stridewise.frontend.state.buffers import is_small
from stridewise.support.contexts import setting
from stridewise.support.source_files import is_installed
from stridewise.torch_private import (
    DisableTorchFunction,
    FakeTensor,
    OperatorBase,
    OpOverloadPacket,
    leaves_of,
)

_READ_NO_VALUES = {"size", "dim", "numel", "stride", "is_floating_point", "is_contiguous"}
_PROPERTIES = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cpu", "is_cuda"}


_witness: ContextVar[Witness | None] = ContextVar("witness", default=None)


@contextlib.contextmanager
def witnessed() -> Iterator[Witness]:
    with setting(_witness, witness := Witness()):
        yield witness


def watched() -> contextlib.AbstractContextManager[None]:
    """The context for a call of the model, which leaves out the tracer's own set-up."""
    witness = _witness.get()
    return witness.watching() if witness else contextlib.nullcontext()


class Witness(TorchFunctionMode):
    def __init__(self) -> None:
        self.functions: dict[CodeType, str] = {}
        """Each that ran, with the name of its Python module."""
        self.operands: set[int] = set()
        """The ids of the small tensors that ops were given. A trace has their real values."""
        self.read: set[int] = set()
        """Those of them whose values may have reached Python."""
        self.is_complete = True
        self._import: FrameType | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if sys.getprofile():  # Another profiler could not be put back.
            self.is_complete = False
            yield
            return
        with self:
            sys.setprofile(self._note)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if self._import:  # What a module does while it is imported is no part of the model.
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            home = self.functions[frame.f_code] = frame.f_globals.get("__name__", "")
            if home == "importlib._bootstrap":
                self._import = frame

    def _note_the_users(self, frame: FrameType, event: str, _: Any) -> None:
        """A library's own op is known by its name and the library's version."""
        if not is_installed(frame.f_code.co_filename):
            self._note(frame, event, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        # The tracer makes a million calls, and runs the user's code only for a custom op.
        is_custom = isinstance(func, OperatorBase | OpOverloadPacket)
        sys.setprofile(
            self._note_the_users if is_custom and not str(func).startswith("aten.") else None
        )
        try:
            self._note_operands(func, leaves_of(torch.Tensor, (args, kwargs)))
            return func(*args, **(kwargs or {}))
        finally:
            sys.setprofile(self._note)

    def _note_operands(self, func: Any, tensors: list[torch.Tensor]) -> None:
        name = getattr(func, "__name__", "")
        if name in _READ_NO_VALUES or (name == "__get__" and func.__self__.__name__ in _PROPERTIES):
            return
        with DisableTorchFunction():
            small = [x for x in tensors if not isinstance(x, FakeTensor) and is_small(x)]
            self.operands.update(map(id, small))
            # An integer may be taken for a size, and a single number for a scalar argument.
            is_alone = len(small) == len(tensors)
            self.read.update(
                id(x) for x in small if is_alone or x.numel() == 1 or not x.is_floating_point()
            )
