"""Tracing a model that is on a GPU into the same device-independent ops as on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from stridewise.runtime.tensors import is_on_gpu
from stridewise.torch_private import without_cudnn


def target_for(examples: Iterable[Any]) -> str:
    """The target for the device that these tensors are on."""
    if not any(map(is_on_gpu, examples)):
        return "cpu"
    return "amdgpu" if torch.version.hip else "cuda"


@contextlib.contextmanager
def without_vendor_ops(examples: Iterable[Any]) -> Iterator[None]:
    """Disable the GPU's libraries, which make attention, batch norm and RNNs one opaque op each."""
    if not any(map(is_on_gpu, examples)):
        yield
        return
    with without_cudnn(), sdpa_kernel(SDPBackend.MATH):
        yield
