"""Compiling a saved program, when the file's code is for another chip or another release."""

from __future__ import annotations

from stridewise.compiler import pipeline
from stridewise.compiler.compilation import Compilation
from stridewise.compiler.portable import PortableProgram
from stridewise.errors import UnsupportedError
from stridewise.ir.verifier import verify
from stridewise.passes.program.raise_dequantize import raise_dequantize
from stridewise.passes.program.trim import trim_weights
from stridewise.support.debug_hooks import log
from stridewise.targets.cpu.chips import find_cpu
from stridewise.targets.families import find_target


def recompile(portable: PortableProgram, target: str | None) -> Compilation:
    target = _runnable(portable.target) if target is None else target
    find_target(target)  # A bad name is refused before the weights are unpacked.
    log.info("unpacking the weights, to compile for %s", target)
    # Older files hold weights untrimmed, and spell dequantization as ordinary ops.
    program = raise_dequantize(trim_weights(verify(portable.unpacked())))
    return pipeline.compile_folded(program, target, portable.options)


def _runnable(target: str) -> str:
    """`target`, unless it names a CPU whose code this one cannot run."""
    family, _, chip = target.partition(":")
    try:
        return (
            "cpu" if family == "cpu" and find_cpu(chip or None).machine.missing_here() else target
        )
    except UnsupportedError:  # A chip that only the writer's release knows.
        return "cpu"
