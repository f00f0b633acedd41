"""PyTorch's private names that only the `torch.compile` backend needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import (
    BackwardTokenAOTInput,
    ForwardTokenAOTInput,
    InputMutationAOTOutput,
    PlainAOTOutput,
    TangentAOTInput,
)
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

enter_func_grad = torch._C._functorch._grad_increment_nesting


def boxed(function: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
    """Tell AOTAutograd to pass `function` its arguments as one list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function
