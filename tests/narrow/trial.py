"""Compiling a function narrowed, and comparing it with eager."""

import torch
from oracle import assert_close

import stridewise as sw
from narrow.programs import assert_is_narrow
from stridewise.narrowing.passes import narrow
from stridewise.narrowing.policies import KEEP, read_promises
from stridewise.passes.program.fold import fold_constants

SAFE = sw.Narrow()


def only(**policies) -> sw.Narrow:
    """The other cases are kept."""
    return sw.Narrow(**{**vars(KEEP), **policies})


def narrowed(function, *args, policy=SAFE, ranges=None, dynamic_shapes=None) -> sw.Compiled:
    """Under "safe" it must match eager, and leave the device nothing that is 64-bit."""
    program = sw.capture(function, args, dynamic_shapes=dynamic_shapes)
    compiled = sw.compile(program, narrow=policy, ranges=ranges)
    if "keep" not in vars(policy).values():
        assert_is_narrow(narrow(fold_constants(program), policy, read_promises(ranges)).program)
    if "force" not in vars(policy).values():
        assert_close(compiled(*args), function(*args))
    return compiled


def actions(compiled: sw.Compiled, case: str = "int_tensors") -> set[str]:
    return {entry.action for entry in compiled.report.narrowing if entry.case == case}


def longs(*values) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64)
