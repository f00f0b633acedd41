"""Tracing in a process whose other threads go on running models, or trace their own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx._symbolic_trace import _Patcher
from torch.utils._python_dispatch import _disable_current_modes

from stridewise.support.forking import wait_before_forking

tracing = threading.RLock()
"""A trace keeps its own state in globals."""

wait_before_forking(tracing)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """For work on real tensors, in the middle of a trace."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """PyTorch's tracer replaces methods of `nn.Module` itself. Only this thread is to see that."""
    tracer = threading.get_ident()

    def patch_method(
        patcher: _Patcher, cls: type, name: str, traced: Callable[..., Any], /, **options: Any
    ) -> None:
        plain = getattr(cls, name)

        def by_thread(*args: Any, **kwargs: Any) -> Any:
            return (traced if threading.get_ident() == tracer else plain)(*args, **kwargs)

        is_ours = cls is torch.nn.Module and threading.get_ident() == tracer
        original(patcher, cls, name, by_thread if is_ours else traced, **options)

    with tracing:
        original = _Patcher.patch_method
        _Patcher.patch_method = patch_method  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            _Patcher.patch_method = original  # type: ignore[method-assign]
