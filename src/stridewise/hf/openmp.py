"""Keeping PyTorch's threads out of the way while tokens are generated.

After a parallel op they spin for milliseconds, on the cores that the compiled decoder needs next.
The loop of `generate` does little besides copying logits, so it runs on one thread instead.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch

from stridewise.torch_private import NATIVE_LIBRARY

_lent = contextvars.ContextVar("lent", default=0)
"""How many threads PyTorch had, while it is held to one."""


@functools.cache
def _setter() -> Callable[[int], object]:
    """OpenMP's setter. Unlike `torch.set_num_threads`, it is fast and affects only this thread."""
    try:
        return ctypes.CDLL(NATIVE_LIBRARY).omp_set_num_threads
    except (AttributeError, OSError):
        return lambda threads: None


@contextlib.contextmanager
def _using(threads: int, lent: int) -> Iterator[None]:
    before, token = torch.get_num_threads(), _lent.set(lent)
    _setter()(threads)
    try:
        yield
    finally:
        _setter()(before)
        _lent.reset(token)


def one_thread() -> contextlib.AbstractContextManager[None]:
    return _using(1, lent=_lent.get() or torch.get_num_threads())


def every_thread() -> contextlib.AbstractContextManager[None]:
    """Inside `one_thread`, restore the thread count from outside it."""
    return _using(threads, lent=0) if (threads := _lent.get()) else contextlib.nullcontext()
