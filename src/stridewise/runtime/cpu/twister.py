"""Running a Mersenne Twister ahead. Kernels then draw in parallel from states along the way."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from importlib import resources

from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.llvm.library import Library


@functools.cache
def advancer() -> Callable[[int, int], None]:
    """A function that moves the two consecutive states at an address ahead by some states."""
    architecture, _, features = host()
    source = resources.files(__package__).joinpath("twister.ll").read_text()
    machine = Machine(architecture, ("avx2",) if "avx2" in features else ())
    library = Library([*build_objects([source], machine)])
    library.keep_forever()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("advance"))
