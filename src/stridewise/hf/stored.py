"""Modules that hold their weights quantized, and dequantize each when it is read.

A tracer sees the format's own `dequantize` as ordinary ops, which any exporter understands and the
compiler raises to `Op.DEQUANTIZE`. Other readers are lent an f32 copy (`loans`).
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from stridewise.errors import InputError
from stridewise.frontend.threads import tracing
from stridewise.hf import loans
from stridewise.hf.codes import Codes, buffer_names
from stridewise.hf.loans import Loan, settle_loans
from stridewise.hf.slabs import InSlabs, is_large_matrix
from stridewise.torch_private import (
    PARAMETERS,
    parameter_dict,
    state_dict_loader,
    state_dict_saver,
)
from stridewise.verification.sandbox import in_sandbox
from stridewise.weights.formats import Quantized

_classes: dict[tuple[type[nn.Module], frozenset[str]], type[nn.Module]] = {}
_modules: weakref.WeakSet[_Stored] = weakref.WeakSet()
"""Every module with a quantized weight. Those with the same codes are tied."""


def store(
    module: nn.Module,
    quantized: Quantized,
    format_name: str,
    packed_dim: int = 1,
    name: str = "weight",
) -> None:
    """Make the attribute `name` the f32 value of `quantized`, and drop its parameter.

    Codes of four bits are packed along `packed_dim`.
    """
    parameter_dict(module).pop(name, None)
    _set_stored(module, {*stored_weights(module), name})
    vars(module).update({f"{name}_format": format_name, f"{name}_packed_dim": packed_dim})
    for buffer, tensor in zip(buffer_names(name), quantized):
        module.register_buffer(buffer, tensor)


def stored_weights(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's own weights that it holds quantized."""
    return module.stored_names if isinstance(module, _Stored) else ()


class _Stored(nn.Module):
    """Its subclass for a kind of module has a property for each of `stored_names`."""

    stored_names: tuple[str, ...]
    weight_format = "int8"
    """Pickles of the first release name no format. All its formats decode as this one does."""
    weight_packed_dim = 1

    def _read(self, name: str) -> Any:
        if torch.compiler.is_dynamo_compiling():
            loan = loans.find_loan(self, name)
            return self.dequantized(name) if loan is None else loan.weight
        with tracing:
            if torch.compiler.is_compiling() or torch.jit.is_tracing():
                loan = loans.find_loan(self, name)
                return loan.weight if loan and loan.is_touched() else self.dequantized(name)
            source = self._source(name)
            if in_sandbox.get() and is_large_matrix(source) and not loans.find_loan(self, name):
                return InSlabs.of(source, functools.partial(self._lent, name))
            return self._lent(name)

    def _lent(self, name: str) -> Any:
        with tracing:
            lend = functools.partial(self._new_loan, name)
            if (kept := loans.kept_copy(self._source(name), lend)) is not None:
                return kept
            settle_loans()
            if name not in stored_weights(self):
                return getattr(self, name)
            return (loans.find_loan(self, name) or loans.open_loan(lend())).weight

    def quantized(self, name: str = "weight") -> Quantized:
        return Quantized(*(getattr(self, buffer, None) for buffer in buffer_names(name)))

    def dequantized(self, name: str = "weight") -> torch.Tensor:
        return self._source(name).dequantized()

    def _source(self, name: str) -> Codes:
        format_name, dim = getattr(self, f"{name}_format"), getattr(self, f"{name}_packed_dim")
        return Codes(self.quantized(name), format_name, dim)

    def _new_loan(self, name: str) -> Loan:
        return Loan(self, name, self._source(name), _install)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.stored_names:
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter | None):
            self.register_parameter(name, value)
        else:
            raise InputError(f"A weight must be a Parameter, not a {type(value).__name__}.")

    def __delattr__(self, name: str) -> None:
        if name in self.stored_names:
            self.register_parameter(name, None)
        nn.Module.__delattr__(self, name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with tracing:
            if loan := loans.loan_of(param):
                if loan.is_of(self, name):
                    return  # It is tied to that already, or `+=` is putting it back.
                loan.adopt()
            settle_loans()
            if name in stored_weights(self):
                _unstore(self, name, param)
            nn.Module.register_parameter(self, name, param)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        settle_loans()
        plain: Any = super() if isinstance(self, _Stored) else self
        state_dict_saver(plain)(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **how: Any) -> None:
        with tracing:
            settle_loans()
            for name in stored_weights(self):
                if prefix + name in state_dict:
                    (loans.find_loan(self, name) or self._new_loan(name)).adopt()
                elif prefix + buffer_names(name)[0] in state_dict:
                    loans.cancel_loans(self, name)
        plain: Any = super() if isinstance(self, _Stored) else self
        state_dict_loader(plain)(state_dict, prefix, *args, **how)

    def _apply(self, fn: object, recurse: bool = True) -> _Stored:
        """Hide the buffers from `model.float()` and its like, which would change their types."""
        kept = {
            x: self._buffers.pop(x, None) for name in self.stored_names for x in buffer_names(name)
        }
        try:
            return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]
        finally:
            self._buffers.update(kept)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        settle_loans()
        if not isinstance(self, _Stored):
            return self.__reduce_ex__(protocol)
        return _blank, (_plain_class(self), self.stored_names), vars(self).copy()


def _install(loan: Loan) -> None:
    places = [(x, name) for x in _modules for name in x.stored_names if loan.is_of(x, name)]
    for module, name in places:
        _unstore(module, name, loan.weight)


def _unstore(module: _Stored, name: str, weight: nn.Parameter | None) -> None:
    for buffer in buffer_names(name):
        if hasattr(module, buffer):  # Pickles of the first release have no zero points.
            delattr(module, buffer)
    for attribute in (f"{name}_format", f"{name}_packed_dim"):
        vars(module).pop(attribute, None)
    _set_stored(module, {*module.stored_names} - {name})
    setattr(module, PARAMETERS, {name: weight, **parameter_dict(module)})


def _plain_class(module: nn.Module) -> type[nn.Module]:
    return type(module).__bases__[1] if isinstance(module, _Stored) else type(module)


def _set_stored(module: Any, names: Collection[str]) -> None:
    """Give `module` the class that dequantizes the weights `names`."""
    kind = _plain_class(module)
    if not names:
        _modules.discard(module)
        module.__class__ = kind
        return
    if (key := (kind, frozenset(names))) not in _classes:
        members = {name: _weight_property(name) for name in names}
        fields = {**members, "stored_names": tuple(sorted(names))}
        _classes[key] = type(f"Stored{kind.__name__}", (_Stored, kind), fields)
    module.__class__ = _classes[key]
    _modules.add(module)


def _weight_property(name: str) -> property:
    return property(lambda module: module._read(name))


def _blank(kind: type[nn.Module], names: Collection[str] = ("weight",)) -> nn.Module:
    """The empty module that unpickling fills. Pickle cannot find its class by name."""
    module = object.__new__(kind)
    _set_stored(module, names)
    return module
