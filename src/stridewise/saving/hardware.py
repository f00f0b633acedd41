"""Whether the code in a file suits the machine that loads it.

A target that names no chip stands for the machine's own. So a file notes the writer's hardware, and
only on other hardware are the compiler's tables of chips imported, to see what they would choose.
"""

from __future__ import annotations

from typing import Any

from stridewise.compiler.portable import PortableProgram
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.gpu.code import GpuCode
from stridewise.runtime.gpu.installed import installed_chips


def describe_cpu(machine: Machine) -> list[Any]:
    return [machine.architecture, machine.features, machine.triple, sorted(host()[2])]


def suits_cpu(described: Any, portable: PortableProgram) -> bool:
    architecture, features, triple, writers = described
    machine = Machine(architecture, tuple(features))
    if machine.missing_here() or machine.triple != triple:
        return False
    if portable.target != "cpu" or writers == sorted(host()[2]):
        return True
    from stridewise.targets.cpu.chips import find_cpu

    return find_cpu(None).machine == machine


def describe_gpu(code: GpuCode, target: str) -> list[Any]:
    is_named = code.chip in target
    return [code.family, code.chip, None if is_named else installed_chips(code.family)]


def suits_gpu(described: Any, portable: PortableProgram) -> bool:
    """Code for a named chip is always kept. A call on a GPU that cannot run it says so."""
    family, chip, writers = described
    if writers is None or writers == installed_chips(family):
        return True
    from stridewise.targets.gpu.chips import can_stand_in

    operations = portable.program.every_operation()
    dtypes = {x.dtype for op in operations for x in (*op.operands, *op.results)}
    return can_stand_in(chip, portable.target, dtypes)
