"""PyTorch's private names for tracing, and the differences between the versions that we support."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import detect_fake_mode
from torch._prims_common import get_computation_dtype, suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
)
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx._symbolic_trace import _Patcher as Patcher
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import _ProxyTensor
from torch.utils._sympy.functions import FloatTrueDiv, IntTrueDiv
from torch.utils._sympy.value_ranges import ValueRanges

lazy_graph_modules = partial(_use_lazy_graph_module, True)
"""A context whose graphs get their Python code only when they are run."""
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


# Adding nodes and fake tensors to a trace without running an op


def is_plain_fake(tracer: Any, value: Any) -> bool:
    """Whether `value` is a fake tensor of this trace, and its data is unknown."""
    slot = tracer.tensor_tracker.get(value) if type(value) is FakeTensor else None
    return slot is not None and slot.constant is None and value.constant is None


@contextmanager
def making_fakes(mode: FakeTensorMode) -> Iterator[None]:
    """In this context ops run as on meta tensors, and add no guard on sizes."""
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with no_python_dispatcher(), in_kernel_invocation_manager(mode), unguarded:
        yield


def wrap_as_fake(mode: FakeTensorMode, meta: Any, device: Any, requires_grad: bool) -> Any:
    fake = FakeTensor(mode, meta, device)
    return fake.requires_grad_() if requires_grad else fake


def detached(fake: FakeTensor) -> FakeTensor:
    """Another fake for the same memory. It needs `making_fakes`."""
    return FakeTensor(fake.fake_mode, fake, fake.fake_device, requires_grad=False)


def track(tracer: Any, fake: FakeTensor, node: torch.fx.Node) -> None:
    tracer.tensor_tracker[fake] = _ProxyTensor(torch.fx.Proxy(node, tracer), None)


def add_copy(tracer: Any, node: torch.fx.Node, args: Any, kwargs: Any, frame: str) -> Any:
    """Append a node like `node`, for the running module and `frame`."""
    copy = tracer.graph.create_node(node.op, node.target, args, kwargs)
    copy.meta = node.meta | {"stack_trace": frame, "nn_module_stack": _module_stack(tracer)}
    return copy


def add_constant(tracer: Any, tensor: torch.Tensor) -> Any:
    """Append a node that reads a real tensor."""
    name = tracer.tensor_attrs.get(tensor)
    if name is None:
        name = tracer.tensor_attrs[tensor] = tracer.get_fresh_qualname("_tensor_constant")
        setattr(tracer.root, name, tensor)
    node = tracer.graph.create_node("get_attr", name)
    node.meta["nn_module_stack"] = _module_stack(tracer)
    return node


def _module_stack(tracer: Any) -> dict[str, tuple[str, str]]:
    stack = tracer.module_stack.items()
    return {key: (path, f"{x.__module__}.{x.__qualname__}") for key, (path, x) in stack}
