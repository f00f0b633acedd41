"""PyTorch's global settings that change what ops compute. A build keeps those of its capture."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stridewise.frontend.threads import tracing
from stridewise.runtime.tensors import is_on_gpu
from stridewise.support.contexts import setting
from stridewise.torch_private import without_cudnn

_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    default_dtype: torch.dtype
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    """The devices on which autocast is enabled, each with its dtype."""

    @staticmethod
    def current() -> Modes:
        enabled = filter(torch.is_autocast_enabled, _DEVICES)
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in enabled)
        return Modes(torch.get_default_dtype(), autocast)

    @staticmethod
    def of_capture() -> Modes:
        return _captured.get() or Modes.current()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self != Modes.current():
                for device in filter(torch.is_autocast_enabled, _DEVICES):
                    stack.enter_context(torch.autocast(device, enabled=False))
                for device, dtype in self.autocast:
                    stack.enter_context(torch.autocast(device, dtype))
                if self.default_dtype != torch.get_default_dtype():
                    stack.enter_context(tracing)  # All threads share the default.
                    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                    torch.set_default_dtype(self.default_dtype)
            yield

    @property
    def without_autocast(self) -> Modes:
        return Modes(self.default_dtype)


_captured: ContextVar[Modes | None] = ContextVar("captured", default=None)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Disable autocast to import a graph that has explicit casts. `of_capture` still reports it."""
    modes = Modes.current()
    with setting(_captured, modes), modes.without_autocast.applied():
        yield


@contextlib.contextmanager
def without_vendor_ops(examples: Iterable[Any]) -> Iterator[None]:
    """Disable the GPU's libraries, which make attention, batch norm and RNNs one opaque op each."""
    if not any(map(is_on_gpu, examples)):
        yield
        return
    with without_cudnn(), sdpa_kernel(SDPBackend.MATH):
        yield
