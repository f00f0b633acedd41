"""Every private name of PyTorch that Stridewise uses, under a public one. Check these on upgrading.

This module has what `import torch` loads anyway. `export` and `compile` have what needs Dynamo or
AOTAutograd, which take seconds to import.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._C._dynamo.guards import dict_version
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.nn.modules import module as _every_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C
NATIVE_LIBRARY: str = _C.__file__

# Pytrees
pytree_node_type = pytree._get_node_type
register_namedtuple = pytree._register_namedtuple


def leaves_of(kind: Any, tree: Any) -> list[Any]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, kind)]


# Ops
schema_of = attrgetter("_schema")
overload_name = attrgetter("_overloadname")
has_composite_kernel = OpOverload._can_decompose
scaled_mm = torch._scaled_mm
require_of_sizes: Callable[[Any], None] = torch._check


def op_name(op: Any) -> str:
    """The name without namespace and overload, such as "add_". It is empty if `op` is no op."""
    return getattr(op, "_opname", "")


def is_mutating(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


# Tensors and their storage
version_of = attrgetter("_version")
view_base = attrgetter("_base")
backward_hooks = attrgetter("_backward_hooks")
is_autograd_view = torch.Tensor._is_view
use_count = methodcaller("_use_count")
has_storage = _C._has_storage
is_alias_of = _C._is_alias_of
lazy_clone = torch._lazy_clone
is_copy_on_write = _C._is_cow_tensor
storage_address = _C._data_address  # Unlike `data_ptr`, it leaves the storage copy-on-write.


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_use_count(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata))


# Modules
MEMBER_DICTS = SUBMODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
READ_BY_MODULE_CALL = (
    *("_forward_hooks", "_forward_pre_hooks", "_forward_hooks_with_kwargs"),
    *("_forward_hooks_always_called", "_non_persistent_buffers_set"),
)
parameter_dict, buffer_dict = attrgetter(PARAMETERS), attrgetter(BUFFERS)
forward_hook_dicts = attrgetter("_forward_pre_hooks", "_forward_hooks")
global_forward_hook_dicts = partial(
    attrgetter("_global_forward_hooks", "_global_forward_pre_hooks"), _every_module
)
tensor_converter = attrgetter("_apply")
state_dict_saver = attrgetter("_save_to_state_dict")
state_dict_loader = attrgetter("_load_from_state_dict")

# Modes and transforms
disable_dispatch_modes = _disable_current_modes
DisableTorchFunction = _C.DisableTorchFunction
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
DISABLED_TORCH_FUNCTION = _C._disabled_torch_function_impl
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
dynamo_callback = get_eval_frame_callback
is_jit_tracing = _C._is_tracing
forward_ad_level = partial(attrgetter("_current_level"), torch.autograd.forward_ad)
is_functorch_active = _C._are_functorch_transforms_active
is_functorch_wrapped = _C._functorch.is_functorch_wrapped_tensor


def active_modes() -> list[Any]:
    """This thread's function modes and dispatch modes."""
    functions = map(_C._get_function_stack_at, range(function_mode_count()))
    return [*functions, *map(_C._get_dispatch_stack_at, range(dispatch_mode_count()))]


@contextmanager
def _disabled(is_enabled: Callable[[], bool], enable: Callable[[bool], None]) -> Iterator[None]:
    was_enabled = is_enabled()
    enable(False)
    try:
        yield
    finally:
        enable(was_enabled)


without_cudnn = partial(_disabled, _C._get_cudnn_enabled, _C._set_cudnn_enabled)
without_onednn = partial(_disabled, _C._get_mkldnn_enabled, _C._set_mkldnn_enabled)

# The names of PyTorch's modules, as frames and loggers have them
DYNAMO_PACKAGE, FUNCTORCH_PACKAGE = "torch._dynamo.", "_functorch"
NATIVE_FUNCTION_MODULES = "torch._C", "torch._C._nn"
DYNAMO_DISABLE_WRAPPERS = "torch._compile", "torch._dynamo.eval_frame"
FAKE_TENSOR_LOGGER, SERIALIZER_LOGGER = FakeTensor.__module__, "torch._export.serde.serialize"
