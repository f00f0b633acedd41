"""Gives a model's ops fake tensors in place of its real ones, without modifying the model."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from stridewise.errors import UnsupportedError
from stridewise.frontend.eager_layout import with_zeros
from stridewise.frontend.modes import Modes
from stridewise.frontend.origins import users_line
from stridewise.frontend.recurrent_ops import stand_in
from stridewise.frontend.replay import Replays
from stridewise.frontend.threads import outside_the_trace
from stridewise.runtime.tensors import own_behaviour
from stridewise.signature import LayoutDependence
from stridewise.torch_private import (
    DYNAMO_DISABLE_WRAPPERS,
    FakeTensor,
    OpOverload,
    is_functorch_wrapped,
    op_name,
    pytree,
    storage_id,
    view_base,
)
from stridewise.torch_private.export import example_value

_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data"}
_AUTOGRAD_PROPERTIES = {"requires_grad", "grad_fn", "is_leaf"}
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
LAYOUT_QUERIES = {
    "is_contiguous": LayoutDependence.STRIDES,
    "stride": LayoutDependence.STRIDES,
    "dim_order": LayoutDependence.STRIDES,
    "storage_offset": LayoutDependence.STORAGE,
}
"""The methods that query a tensor's layout, with the dependence that calling each implies."""


class FakeWeightMode(TorchFunctionMode):
    """Swaps in fakes for this thread only, and records the layout queries that the graph omits."""

    def __init__(
        self,
        pairs: Iterable[tuple[torch.Tensor, torch.Tensor]],
        arguments: Iterable[torch.Tensor],
        name_of: Callable[[torch.Tensor], str],
        replays: Replays,
        lies: bool = False,
    ) -> None:
        """With `lies`, `is_contiguous` gives the wrong answer, to test whether that matters."""
        self._replays, self._lies = replays, lies
        self._pairs = {id(tensor): (tensor, fake) for tensor, fake in pairs}
        self._arguments, self._name_of = {*map(id, arguments)}, name_of
        self.made_contiguous: set[int] = set()
        """The storages that `contiguous()` was called on. The graph omits it if it is a no-op."""
        self.queries: dict[str, set[int]] = {}
        """The layout queries that the model made, each with the storages that it was made on."""
        self.tensor_question: str | None = None
        """A name and line by which the model asked whether a tensor needs a gradient."""

    def replaced(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.replaced, value))
        if type(value) is slice:
            return slice(*self.replaced((value.start, value.stop, value.step)))
        if isinstance(value, torch.Generator):
            raise UnsupportedError(
                f"The model draws from its own torch.Generator{users_line()}, which cannot be "
                "compiled. Use the default generator, or pass the numbers in as an argument."
            )
        if not isinstance(value, torch.Tensor):
            return value
        if torch.nn.parameter.is_lazy(value):
            raise UnsupportedError(
                f"{self._name_of(value)} is lazy, and has no shape yet. Run the model once first."
            )
        if not isinstance(value, FakeTensor) and (reason := own_behaviour(value)):
            raise UnsupportedError(f"{self._name_of(value)} is {reason}")
        return self._pairs.get(id(value), (value, value))[1]

    def faked(self, value: Any) -> Any:
        """Like `replaced`, but the small tensors, which have no fake of their own, get one too."""
        return pytree.tree_map_only(torch.Tensor, lambda x: _traced(self.replaced(x)), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It traces the branches of `torch.cond`.
            return func(*args, **(kwargs or {}))
        name = op_name(func) or getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._property(func, *args)
        if name in LAYOUT_QUERIES and not isinstance(args[0], FakeTensor):
            return func(*args, **(kwargs or {}))
        args = self.replaced(tuple(args))
        kwargs = {key: self.replaced(x) for key, x in (kwargs or {}).items()}
        func = stand_in(func, args, kwargs)
        if name in _DROPOUTS and _drops_nothing(args, kwargs):
            return args[0]  # Eager returns the argument itself, but tracing would make a copy.
        if name in LAYOUT_QUERIES and _is_called_by_the_model():
            self.queries.setdefault(name, set()).add(storage_id(args[0]))
            if self._lies and name == "is_contiguous":
                return not func(*args, **kwargs)
        is_contiguous = name == "contiguous" or kwargs.get("memory_format") is not None
        if is_contiguous and args and isinstance(args[0], FakeTensor) and name != "clone":
            self.made_contiguous.add(storage_id(args[0]))
        if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            return self._in_place(func, name, args, kwargs)
        if isinstance(kwargs.get("out"), torch.Tensor):
            return self._with_out(func, args, kwargs)
        is_custom = isinstance(func, OpOverload) and func.namespace != "aten"
        if is_custom and Modes.current().autocast:
            return _with_autocast_types(func, args, kwargs)
        return self._replays.call(func, args, kwargs)

    def _in_place(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name.startswith("_foreach_"):
            return _one_by_one(func, args, kwargs)
        if not (args and _is_real(args[0])):
            return self._replays.call(func, args, kwargs)
        result = func(target := _traced(args[0]), *args[1:], **kwargs)
        return args[0] if result is target else result

    def _with_out(self, func: Any, args: Any, kwargs: Any) -> Any:
        out = _traced(kwargs["out"])
        shape = [*map(example_value, out.shape)]
        result = func(*args, **kwargs | {"out": out})
        is_blank = 0 in shape and view_base(out) is None and id(out) not in self._arguments
        if shape != [*map(example_value, out.shape)] and not is_blank:
            raise UnsupportedError(
                f"The model resizes the out argument of an op{users_line()}. Give that the shape "
                "of the result."
            )
        return result

    def _property(self, accessor: Any, tensor: torch.Tensor, *value: Any) -> Any:
        name = getattr(accessor.__self__, "__name__", "")
        if name in _AUTOGRAD_PROPERTIES and not value and _is_called_by_the_model():
            self.tensor_question = f"{name}{users_line()}"
        if name not in _VIEW_PROPERTIES:
            return accessor(tensor, *value)
        if name != "data":
            return accessor(self.replaced(tensor), *self.replaced(value))
        if not value:
            return self.replaced(tensor).detach()  # The tracer loses track of `.data` itself.
        if _is_real(tensor) or id(tensor) in self._arguments:
            what = self._name_of(tensor) if _is_real(tensor) else "an argument"
            raise UnsupportedError(
                f"The model assigns to the .data of {what}{users_line()}. Write to it with "
                "copy_, or assign to the buffer itself."
            )
        self._pairs[id(tensor)] = tensor, self.replaced(value[0]).detach()
        return None


def _drops_nothing(args: Any, kwargs: Any) -> bool:
    given = dict(zip(("input", "p", "train"), args)) | kwargs
    return bool(args) and (given.get("p") == 0 or not given.get("training", given.get("train")))


def _traced(target: Any) -> Any:
    """A fake alias of a real `target`. With no fake among its operands, a write really happens."""
    return torch.ops.aten.alias.default(target) if _is_real(target) else target


def _with_autocast_types(op: Any, args: Any, kwargs: Any) -> Any:
    """Autocast affects a custom op but not its fake kernel, so run it on zeros for the dtypes."""
    traced = op(*args, **kwargs)
    try:
        with outside_the_trace():
            args, kwargs = pytree.tree_map(with_zeros, (args, kwargs))
            real = op(*args, **kwargs)
    except RuntimeError:
        return traced
    return pytree.tree_map(lambda x, y: x.to(y.dtype) if torch.is_tensor(x) else x, traced, real)


def _one_by_one(foreach: Any, args: Any, kwargs: Any) -> Any:
    """Apply a foreach op to one tensor at a time, as eager does. That matters if they overlap."""

    def entry(operand: Any, i: int) -> Any:
        has_entries = isinstance(operand, list | tuple) or getattr(operand, "ndim", 0) == 1
        return operand[i : i + 1] if has_entries else operand

    for i in range(len(args[0])):
        foreach(*(entry(x, i) for x in args), **{key: entry(x, i) for key, x in kwargs.items()})
    return args[0]


def _is_real(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not isinstance(value, FakeTensor)
    return is_plain and not is_functorch_wrapped(value)


def _is_called_by_the_model() -> bool:
    """Whether a query is the user's. PyTorch's own only choose between equivalent paths."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name in ("_is_called_by_the_model", "_property", "__torch_function__"):
        frame = frame.f_back
    if frame.f_code.co_name == "handle_torch_function":
        frame = frame.f_back.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "stridewise")


@contextlib.contextmanager
def seeding_refused() -> Iterator[None]:
    """Refuse a model that seeds the generator: that would happen while tracing, and never again."""
    generator, tracer = torch.random.default_generator, threading.get_ident()
    seed = generator.initial_seed()

    def refusal(line: str) -> UnsupportedError:
        return UnsupportedError(
            f"The model sets the seed or the state of PyTorch's random generator{line}, as "
            "manual_seed does. A compiled model cannot repeat that: set it before each call."
        )

    class Guarded:
        def __getattr__(self, name: str) -> Any:
            is_setter = name in ("manual_seed", "seed", "set_state")
            if is_setter and threading.get_ident() == tracer and _is_seeded_by_the_model():
                raise refusal(users_line())
            return getattr(generator, name)

    state = generator.get_state()
    with mock.patch.object(torch.random, "default_generator", Guarded()):
        yield
    if generator.initial_seed() != seed and threading.active_count() == 1:
        generator.set_state(state)
        raise refusal("")


def _is_seeded_by_the_model() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("torch.random", "contextlib"):
        frame = frame.f_back
    is_wrapper = frame.f_globals.get("__name__") in DYNAMO_DISABLE_WRAPPERS
    return is_wrapper or not frame.f_globals.get("__name__", "").startswith("torch.")
