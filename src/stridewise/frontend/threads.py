"""Tracing in a process whose other threads go on running models, or trace their own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from stridewise.support.forking import wait_before_forking
from stridewise.torch_private import DisableTorchFunction, disable_dispatch_modes
from stridewise.torch_private.export import Patcher

tracing = threading.RLock()
"""The lock that a trace holds, since PyTorch keeps the state of tracing in globals."""

wait_before_forking(tracing)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Suspend all modes, to compute on real tensors in the middle of a trace."""
    with DisableTorchFunction(), disable_dispatch_modes():
        yield


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """Hold the lock, and hide the tracer's patches of `nn.Module` from all other threads."""
    tracer = threading.get_ident()

    def patch_method(
        patcher: Patcher, cls: type, name: str, traced: Callable[..., Any], /, **options: Any
    ) -> None:
        plain = getattr(cls, name)

        def by_thread(*args: Any, **kwargs: Any) -> Any:
            return (traced if threading.get_ident() == tracer else plain)(*args, **kwargs)

        is_ours = cls is torch.nn.Module and threading.get_ident() == tracer
        original(patcher, cls, name, by_thread if is_ours else traced, **options)

    with tracing:
        original = Patcher.patch_method
        with mock.patch.object(Patcher, "patch_method", patch_method):
            yield
