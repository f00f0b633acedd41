"""PyTorch's private names for tracing, and the differences between the versions that we support."""

from operator import attrgetter
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import detect_fake_mode
from torch._prims_common import get_computation_dtype, suggest_memory_format
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.fx._symbolic_trace import _Patcher as Patcher
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.functions import FloatTrueDiv, IntTrueDiv
from torch.utils._sympy.value_ranges import ValueRanges

guards_source = attrgetter("_guards_code")  # Of an `ExportedProgram`.


def guards_function(module: Any) -> Any:
    """The function that checks the guards of `ExportedProgram.module()`, if there is one."""
    return getattr(module, "_guards_fn", None)


def set_traceback_filter(tracer: Any, choose_frames: Any) -> None:
    tracer._filter_traceback_frames = choose_frames


def example_value(number: int | torch.SymInt) -> int:
    """The hint of `number`, read without adding a guard. An unbacked size counts as large."""
    if hasattr(symbolic_shapes, "optimization_hint"):
        return symbolic_shapes.optimization_hint(number)
    return int(vars(symbolic_shapes)["size_hint"](number, fallback=8192))  # Torch 2.11.


def is_mistraced_lstm(op: Any, node: torch.fx.Node) -> bool:
    """Torch 2.11 gives an LSTM's final states a fourth dimension, and the graph builds on that."""
    used = (user.meta["val"] for user in node.users if user.users)
    return op._opname == "lstm" and any(x.dim() == 4 for x in used)
