"""PyTorch's private names that only the `torch.compile` backend needs."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._dynamo import eval_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame, TensorifyScalarRestartAnalysis
from torch._dynamo.pgo import auto_dynamic, get_code_state
from torch._dynamo.source import CallMethodItemSource
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import (
    BackwardTokenAOTInput,
    ForwardTokenAOTInput,
    InputMutationAOTOutput,
    PlainAOTOutput,
    TangentAOTInput,
)
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._functorch.partitioners import (
    default_partition,
    is_sym_node,
    min_cut_rematerialization_partition,
)
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._prims_common import (
    compute_required_storage_length,
    is_non_overlapping_and_dense_or_false,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

enter_func_grad = torch._C._functorch._grad_increment_nesting


def boxed(function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """Tell AOTAutograd to pass `function` its arguments as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def foreach_name(function: Any) -> str:
    """The name of the op that a `foreach` function applies to each tensor, or else nothing."""
    name = getattr(function, "__name__", "")
    is_foreach = name.startswith("_foreach_") and getattr(torch, name, None) is function
    return name.removeprefix("_foreach_") if is_foreach else ""


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor is dense, of no subclass, and under no transform of `torch.func`."""
    is_wrapped = (
        is_traceable_wrapper_subclass(tensor) or torch._C._are_functorch_transforms_active()
    )
    return tensor.layout is torch.strided and not is_wrapped


@contextlib.contextmanager
def traced_as(functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Trace functions in the place of ops on the CPU. One may decline with `NotImplemented`."""

    def install(op: Any, function: Callable[..., Any] | None) -> None:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            assert function
            install(op, None)
            try:
                result = function(*args, **kwargs)
                return op(*args, **kwargs) if result is NotImplemented else result
            finally:
                install(op, function)

        if function:
            op.py_kernels[torch.DispatchKey.AutogradCPU] = kernel
        else:
            del op.py_kernels[torch.DispatchKey.AutogradCPU]
        op._dispatch_cache.clear()

    with contextlib.ExitStack() as stack:
        for op, function in functions.items():
            install(op, function)
            stack.callback(install, op, None)
        yield


def trace_again_with_variable(is_wanted: Callable[[str], bool]) -> None:
    """Restart Dynamo if it made constants of floats whose sources' names are wanted as inputs."""
    states = get_code_state().values()
    entries = (entry for state in states for entry in state.automatic_dynamic.items())
    if constants := [x for name, x in entries if type(x.scalar) is float and is_wanted(name)]:
        for entry in constants:
            entry.scalar = auto_dynamic
        InstructionTranslator.current_tx().speculation_log.clear()
        raise TensorifyScalarRestartAnalysis  # No other restart gets out of a backend.


def keeping_scalar_tensors() -> contextlib.AbstractContextManager[Any]:
    """Stop AOTAutograd from asking Dynamo to make constants of f64 tensors of rank 0.

    Dynamo takes them for Python's floats, and as it starts again, it drops the writes to them.
    """
    is_constant = TensorifyState.should_specialize

    def is_settled(name: str) -> bool:
        sources = InstructionTranslator.current_tx().output.shape_env.var_to_sources
        own = (x for symbol, xs in sources.items() if symbol.name == name for x in xs)
        return is_constant(name) or any(isinstance(x, CallMethodItemSource) for x in own)

    return mock.patch.object(TensorifyState, "should_specialize", is_settled)


def running_compiled() -> tuple[Any, Any]:
    """The context of the `torch.compile` that is being called and what it was given, or Nones."""
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if (code.co_filename, code.co_name) == (eval_frame.__file__, "compile_wrapper"):
            function = frame.f_locals["fn"]
            wrapped = getattr(function, "__wrapped__", None)  # Dynamo wraps torch's own modules.
            is_wrapper = isinstance(wrapped, torch.nn.Module)
            return frame.f_locals["self"], wrapped if is_wrapper else function
    return None, None


def replace_option(name: str, value: Any) -> None:
    """Change an option of the backend that Dynamo is calling. The user's dict stays as it is."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    if wrapper := next((x for x in owners if type(x) is torch._TorchCompileWrapper), None):
        wrapper.kwargs["options"] = {**wrapper.kwargs["options"], name: value}
