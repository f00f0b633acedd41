"""Modules whose matrices are held as narrow codes and scales, and widened when they are read.

Capture sees the widening as ordinary ops, which the compiler moves into its products' loads. Anyone
else is lent a wide copy, which becomes the module's parameter if it turns out to have been edited.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stridewise.dtypes import Array, DType
from stridewise.errors import InputError
from stridewise.frontend.threads import tracing
from stridewise.hf.weight_guards import aliases, is_marked, layout_guards, mark
from stridewise.runtime.tensors import to_array, torch_framework
from stridewise.torch_private import (
    PARAMETERS,
    parameter_dict,
    state_dict_loader,
    state_dict_saver,
    tensor_converter,
)
from stridewise.weights.formats import quantize_all

_classes: dict[type[nn.Module], type[nn.Module]] = {}
_modules: weakref.WeakSet[_Stored] = weakref.WeakSet()
"""All that are stored. Those with the same codes are tied."""
_loans: list[_Loan] = []


def store(module: nn.Module, codes: torch.Tensor, scales: torch.Tensor | None) -> None:
    """Make `module.weight` the f32 expression `codes * scales`, and drop its parameter.

    `scales` has the rank of `codes`. Along each dimension, a scale covers an even share.
    """
    if not isinstance(module, _Stored):
        del module.weight
        module.__class__ = _stored_class(type(module))
        _modules.add(module)  # type: ignore[arg-type]
    module.register_buffer("weight_codes", codes)
    module.register_buffer("weight_scales", scales)


def even_scales(
    scales: torch.Tensor, block: tuple[int, int], shape: tuple[int, int]
) -> torch.Tensor:
    """Scales for blocks of a linear layer, the last of them ragged, as `store` takes them."""
    (height, width), (rows, columns) = block, shape
    share = math.gcd(min(width, columns), columns)
    by_row = scales.float().repeat_interleave(height, 0)[:rows]
    return by_row[:, torch.arange(0, columns, share) // width].contiguous()


def store_matrices(model: nn.Module, dtype: DType) -> None:
    """Store the weights of the linear layers, convolutions and embeddings, tied ones once.

    They widen to f32, so the rest of the model becomes f32 too.
    """
    settle_loans()
    users: dict[torch.Tensor, list[nn.Module]] = {}
    for module in model.modules():
        if _depth(module) and isinstance(
            weight := parameter_dict(module).get("weight"), torch.Tensor
        ):
            users.setdefault(weight, []).append(module)
    # One that some other kind of module holds too may be a table of anything, and must stay tied.
    holders = Counter[Any](x for module in model.modules() for x in parameter_dict(module).values())
    users = {x: modules for x, modules in users.items() if holders[x] == len(modules)}
    is_double = any(x.dtype is torch.float64 for x in users)

    jobs = [(to_array(weight), _depth(modules[-1])) for weight, modules in users.items()]
    results = quantize_all(jobs, dtype)
    for modules in reversed(users.values()):
        if stored := results.pop():
            scales = None if stored.scales is None else _owned(stored.scales)
            codes = _owned(stored.codes)
            for module in modules:
                store(module, codes, scales)

    def in_f32(x: torch.Tensor) -> torch.Tensor:
        is_precise_table = x.dtype is torch.float64 and not is_double
        return x.float() if x.is_floating_point() and not is_precise_table else x

    tensor_converter(model)(in_f32)


def _owned(array: Array) -> torch.Tensor:
    """A copy in PyTorch's own memory, which alone can be watched without being read."""
    tensor: torch.Tensor = torch_framework().from_array(array)
    return tensor.clone()


def _depth(module: nn.Module) -> tuple[int, ...]:
    """The dimensions of a module's weight that it sums over. None for other kinds of module."""
    if isinstance(module, nn.Linear | nn.Embedding):
        return (1,) if getattr(module, "max_norm", None) is None else ()
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return tuple(range(1, 2 + len(module.kernel_size)))
    return (0,) if isinstance(module, Conv1D) else ()


class _Stored(nn.Module):
    weight_codes: torch.Tensor
    weight_scales: torch.Tensor | None

    @property
    def weight(self) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            loan = self._loan()
            return self.widened() if loan is None else loan.weight
        with tracing:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():
                loan = self._loan()
                return loan.weight if loan and loan.is_touched() else self.widened()
            settle_loans()
            if not isinstance(self, _Stored):
                return self.weight
            if not (loan := self._loan()):
                _loans.append(loan := _Loan(self))
            return loan.weight

    def widened(self) -> torch.Tensor:
        return _widened(self.weight_codes, self.weight_scales)

    def _loan(self) -> _Loan | None:
        # A tracer may have copied the module, or swapped its buffers, but not both.
        for loan in _loans:
            if loan.lender is self or loan.codes is self.weight_codes:
                return loan
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter | None):
            self.register_parameter(name, value)
        else:
            raise InputError(f"A weight must be a Parameter, not a {type(value).__name__}.")

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            self.register_parameter(name, None)
        nn.Module.__delattr__(self, name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with tracing:
            if loan := next((x for x in _loans if x.weight is param), None):
                if name == "weight" and loan.codes is self.weight_codes:
                    return  # It is tied to that already, or `+=` is putting it back.
                loan.adopt()
            settle_loans()
            if name == "weight" and isinstance(self, _Stored):
                _unstore(self, param)
            nn.Module.register_parameter(self, name, param)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        settle_loans()
        plain: Any = super() if isinstance(self, _Stored) else self
        state_dict_saver(plain)(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **how: Any) -> None:
        with tracing:
            settle_loans()
            if isinstance(self, _Stored) and f"{prefix}weight" in state_dict:
                (self._loan() or _Loan(self)).adopt()
            elif isinstance(self, _Stored) and f"{prefix}weight_codes" in state_dict:
                _loans[:] = [x for x in _loans if x.codes is not self.weight_codes]  # Outdated.
        plain: Any = super() if isinstance(self, _Stored) else self
        state_dict_loader(plain)(state_dict, prefix, *args, **how)

    def _apply(self, fn: object, recurse: bool = True) -> _Stored:
        """`model.float()` and its like would make wide copies, or round the scales."""
        kept = {name: self._buffers.pop(name) for name in ("weight_codes", "weight_scales")}
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        finally:
            self._buffers.update(kept)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        settle_loans()
        if not isinstance(self, _Stored):
            return self.__reduce_ex__(protocol)
        return _blank, (type(self).__bases__[1],), vars(self).copy()


def _widened(codes: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    if scales is None:
        return codes.float()
    pairs = [(count, size // count) for count, size in zip(scales.shape, codes.shape)]
    spread = scales.view([n for count, _ in pairs for n in (count, 1)])
    spread = spread.expand([n for pair in pairs for n in pair])
    return codes.float() * spread.reshape(codes.shape)


class _Loan:
    """The wide copy of a stored matrix, for as long as anyone can write to it."""

    def __init__(self, lender: _Stored) -> None:
        self.lender, self.codes, self._scales = lender, lender.weight_codes, lender.weight_scales
        with torch.inference_mode(False):
            self.weight = nn.Parameter(lender.widened(), requires_grad=False)
        mark(self.weight)
        self._placement = self._place()

    def is_touched(self) -> bool:
        return not is_marked(self.weight) or self._place() != self._placement

    def _place(self) -> list[Any]:
        return [x.value for x in layout_guards(self.weight)]  # A guard would hold the copy.

    def is_edited(self) -> bool:
        if self.weight.requires_grad or self.weight.dtype is not torch.float32:
            return True
        if not self.is_touched():
            return False
        original = _widened(self.codes, self._scales)
        return not torch.equal(self.weight.view(torch.int32), original.view(torch.int32))

    def is_returned(self) -> bool:
        """Whether no one else holds the copy, or a view of it. If so, it is freed."""
        if aliases(self.weight):
            return False
        reference = weakref.ref(self.weight)
        del self.weight
        if (weight := reference()) is not None:
            self.weight = weight
        return weight is None

    def adopt(self) -> None:
        """Make the copy the parameter of each module that shares the codes."""
        if self in _loans:
            _loans.remove(self)
        for module in [x for x in _modules if getattr(x, "weight_codes", None) is self.codes]:
            _unstore(module, self.weight)


def settle_loans() -> None:
    """Keep the edits that were made to stored matrices, and free the copies that were only read."""
    with tracing:
        for loan in [*_loans]:
            if loan.is_edited():
                loan.adopt()
            elif loan.is_returned():
                _loans.remove(loan)


def _unstore(module: _Stored, weight: nn.Parameter | None) -> None:
    _modules.discard(module)
    del module.weight_codes, module.weight_scales
    module.__class__ = type(module).__bases__[1]
    setattr(module, PARAMETERS, {"weight": weight, **parameter_dict(module)})


def _stored_class(kind: type[nn.Module]) -> type[nn.Module]:
    if kind not in _classes:
        _classes[kind] = type(f"Stored{kind.__name__}", (_Stored, kind), {})
    return _classes[kind]


def _blank(kind: type[nn.Module]) -> nn.Module:
    """What unpickling starts from: the class has no name to be found by."""
    module = object.__new__(_stored_class(kind))
    _modules.add(module)  # type: ignore[arg-type]
    return module
