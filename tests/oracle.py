"""Comparing compiled code with eager PyTorch, under conditions that expose its faults."""

import ctypes
import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import stridewise as sw
from stridewise.runtime.cpu import runner
from stridewise.runtime.cpu.machine import Machine
from stridewise.runtime.tensors import torch_framework
from stridewise.targets.cpu.chips import find_cpu

TOLERANCE = 1e-5
"""The error allowed in f32, as a fraction of the result's largest element."""

TARGETS = ["cpu"] + ["cpu:haswell"] * (not Machine("x86_64", ("avx2", "fma")).missing_here())
"""The chips whose code runs on this machine."""

_X86 = ("x86-64", "haswell", "alderlake", "skylake-avx512", "cascadelake")
CHIPS = ["cpu", *(f"cpu:{x}" for x in _X86 if not find_cpu(x).machine.missing_here())]
"""More of them: one for each instruction that multiplies bytes."""


def assert_close(actual: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
    """The same structure, shapes, dtypes, integers, NaNs and infinities, and close floats."""
    got, structure = pytree.tree_flatten(actual)
    wanted, expected_structure = pytree.tree_flatten(expected)
    assert structure == expected_structure
    for x, y in zip(got, wanted):
        if not isinstance(y, torch.Tensor):
            assert x == y
            continue
        margin = 0.0
        if y.is_floating_point() and y.numel():
            scale = y.detach().nan_to_num(0, 0, 0).abs().max().item()
            margin = max(tolerance, torch.finfo(y.dtype).eps) * scale
        torch.testing.assert_close(x, y, rtol=0, atol=margin, equal_nan=True)


def assert_same_bits(actual: Any, expected: Any) -> None:
    for x, y in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if isinstance(y, torch.Tensor):
            assert (x.dtype, x.shape) == (y.dtype, y.shape)
            bits = getattr(torch, f"int{8 * y.itemsize}")
            assert torch.equal(x.view(bits), y.view(bits))


def fenced(shape: tuple[int, ...], dtype: torch.dtype, at_end: bool) -> torch.Tensor:
    """A tensor of all-ones bytes (NaN) that ends, or starts, at a page which may not be touched."""
    page, size = mmap.PAGESIZE, math.prod(shape) * dtype.itemsize
    room = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for fence in (memory.data_ptr(), memory.data_ptr() + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    start = page + (room - size) * at_end
    return memory[start : start + size].fill_(255).view(dtype).view(shape)


@contextmanager
def every_thread_working() -> Iterator[None]:
    """Small models normally run on one thread, whatever is asked for."""
    with mock.patch.multiple(runner, _WORK_FOR_A_THREAD=1, _COST_FOR_A_MEMBER=1):
        yield


def run(compiled: sw.Compiled, *args: Any, **kwargs: Any) -> Any:
    """Call `compiled` so that a stray access is a segfault, and see that threads change no bit."""

    def attempt(threads: int, at_end: bool) -> Any:
        def empty(shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
            return fenced(shape, getattr(torch, dtype.name), at_end)

        def moved(x: torch.Tensor) -> torch.Tensor:
            return fenced(x.shape, x.dtype, at_end).copy_(x)

        positional, keywords = pytree.tree_map_only(torch.Tensor, moved, (args, kwargs))
        compiled.threads = threads
        with every_thread_working(), mock.patch.object(torch_framework(), "empty", empty):
            return compiled(*positional, **keywords)

    alone = attempt(threads=1, at_end=True)
    assert_same_bits(attempt(threads=3, at_end=False), alone)
    compiled.threads = None
    return alone


def check(model: Callable[..., Any], *args: Any, **options: Any) -> sw.Compiled:
    """Compile `model` with no fallback, and hold it to eager's answer for `args`."""
    compiled = sw.compile(model, args, strict=True, **options)
    agrees(compiled, model, *args)
    return compiled


def agrees(compiled: sw.Compiled, model: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    with torch.no_grad():
        assert_close(run(compiled, *args, **kwargs), model(*args, **kwargs))


def compile_strictly(model: Callable[..., Any], dynamic: bool = False) -> Any:
    """Through `torch.compile`, as one graph with no fallback."""
    options = {"strict": True}
    return torch.compile(
        model, backend="stridewise", fullgraph=True, dynamic=dynamic, options=options
    )


def kinds(compiled: sw.Compiled) -> list[str]:
    return [kernel.kind for kernel in compiled.report.kernels]
