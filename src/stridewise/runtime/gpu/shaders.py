"""What a WebGPU plan's functions say beyond their text."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.coords import Index
from stridewise.runtime.gpu.code import GpuFunction

# The standard's default limits, which every device meets.
MOST_GROUPS = 65_535
"""Along one dimension of a dispatch."""
MOST_BINDINGS = 8
BINDING_BYTES = 128 << 20


class Binding(NamedTuple):
    """The bytes of one of a step's arguments that one storage buffer holds."""

    argument: int
    start: int
    size: Index
    is_written: bool


@dataclass(frozen=True)
class Shader(GpuFunction):
    helpers: tuple[str, ...]
    """The WGSL functions that its text calls."""
    bindings: tuple[Binding, ...]
    """From binding 1 on. Binding 0 is a uniform: a zero, and then each symbol's value."""
    iterations: Index
    """At most this many for a thread, in all its loops."""


def module(shaders: Iterable[Shader]) -> str:
    """WGSL with an entry point for each shader."""
    shaders = list(shaders)
    helpers = dict.fromkeys(f"{helper}\n" for shader in shaders for helper in shader.helpers)
    return "\n".join([*helpers, *(shader.text for shader in shaders)])
