"""Patches under which one trace of a vision model serves as many image sizes as its code allows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

_is_tracing: Callable[[], bool] = torch.jit.is_tracing
_remainder = torch.SymInt.__mod__


@contextmanager
def images_of_any_size() -> Iterator[None]:
    with (
        mock.patch.object(torch.jit, "is_tracing", _always_interpolates),
        mock.patch.object(torch.SymInt, "__mod__", _by_quotient),
    ):
        yield


def _always_interpolates() -> bool:
    """`transformers` skips interpolating positions to their own size, unless TorchScript traces."""
    caller = sys._getframe(1)
    is_stock = str(caller.f_globals.get("__name__")).startswith("transformers.models.")
    is_shortcut = is_stock and caller.f_code.co_name == "interpolate_pos_encoding"
    return (is_shortcut and torch.compiler.is_exporting()) or _is_tracing()


def _by_quotient(size: Any, divisor: Any) -> Any:
    """In this form, PyTorch sees that the window divides a size that is padded to whole ones."""
    if type(divisor) is int and divisor > 0:
        return size - size // divisor * divisor
    return _remainder(size, divisor)
