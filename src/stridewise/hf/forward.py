"""A replacement for a model's `forward` that compiles on demand, and otherwise runs in eager."""

from __future__ import annotations

import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch

from stridewise.errors import InputError, SizeError, UnsupportedError
from stridewise.frontend.threads import tracing
from stridewise.hf import openmp
from stridewise.hf.build_cache import Build, BuildCache, Declined, ModelVersion
from stridewise.hf.forward_capture import ForwardCall, compile_call
from stridewise.hf.forward_gradients import attach_gradients
from stridewise.hf.reporting import Entry
from stridewise.hf.rounding_cost import RoundingCost
from stridewise.hf.stored import stored_weights
from stridewise.saving import Compiled
from stridewise.support.contexts import setting
from stridewise.torch_private import global_forward_hook_dicts, is_functorch_active

_in_pytorch = contextvars.ContextVar("in_pytorch", default=False)
"""Set while a model runs in PyTorch, so that the models inside it do too."""


uncompiled = contextvars.ContextVar("uncompiled", default=False)
"""Set while calibration watches a model's ops, which generating must not bypass either."""


def compiled_forward(model: torch.nn.Module) -> CompiledForward | None:
    """What `accelerate` put in the place of the model's `forward`, below any wrappers."""
    forward = inspect.unwrap(model.forward, stop=lambda x: isinstance(x, CompiledForward))
    return forward if isinstance(forward, CompiledForward) else None


def accelerate_forward(model: torch.nn.Module, cost: RoundingCost | None, **options: Any) -> None:
    """Replace `model.forward`. Doing so again changes the options, and adds to the `cost`."""
    if forward := compiled_forward(model):
        forward.reset(options)
    else:
        model.forward = forward = CompiledForward(model, options)
    if cost:
        forward.cost = cost.after(forward.cost)


class _Failed(Declined):
    """Compiling failed for this call, and would fail for any other call of its `kind`."""


class CompiledForward:
    """Stands in for `model.forward`, and has its signature, which `transformers` inspects."""

    def __init__(self, model: torch.nn.Module, options: Mapping[str, Any]) -> None:
        replaced = vars(model).get("forward")
        self.__setstate__({"_model": model, "__wrapped__": replaced, "_options": options})

    def completed(self, compiled: Compiled) -> Compiled:
        """A new build, with what the rounding of the model's matrices cost in its report."""
        # Loading other weights undoes the rounding.
        is_rounded = any(map(stored_weights, self._model.modules()))
        if self.cost and (is_rounded or all(x.is_wide for x in self.cost.report.layers)):
            self.cost.add_to(compiled)
        return compiled

    def reset(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.build_cache = BuildCache(self._model, self, is_strict=bool(options.get("strict")))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's original `forward`. That of its class is looked up each time, as in eager."""
        replaced: Callable[..., Any] | None = vars(self)["__wrapped__"]
        return replaced or cast(Any, type(self._model).forward).__get__(self._model)

    @property
    def __code__(self) -> Any:
        """`torch.export` treats `forward` as a method, and reads this to find its source."""
        return inspect.unwrap(self).__code__

    @property
    def builds(self) -> list[Compiled]:
        """What has been compiled for the model as it is now."""
        return [build.compiled for build in self.build_cache.builds]

    def __getstate__(self) -> dict[str, Any]:
        replaced = vars(self)["__wrapped__"]
        return {
            "_model": self._model,
            "__wrapped__": replaced,
            "_options": self.options,
            "cost": self.cost,
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._model: torch.nn.Module = state["_model"]
        vars(self)["__wrapped__"] = state["__wrapped__"]
        self.cost: RoundingCost | None = state.get("cost")
        self._warned: set[str] = set()
        self.reset(state["_options"])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not vars(self)["__wrapped__"]:
            # Dynamo would guard a bound method by way of `model.forward`, which is this object.
            return type(self._model).forward(self._model, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or _in_pytorch.get():
            return self.__wrapped__(*args, **kwargs)
        named = dict(zip(_positional_names(self.__wrapped__), args)) | kwargs if args else kwargs
        if self.is_traced() or len(named) != len(args) + len(kwargs):
            return self.eager(*args, **kwargs)
        call = ForwardCall(named)
        with tracing:
            version = self.build_cache.current()
        try:
            return self._compiled(version, call)
        except _Failed as failed:
            reason, kind = str(failed), call.kind
        except Declined as declined:
            reason, kind = str(declined), None
        with tracing:
            if kind is None:
                self.refuse_if_strict(reason)
            result = self.fall_back(*args, **kwargs)  # A bad call raises, and caches no failure.
            if kind is not None:
                version.failures[kind] = reason
            self.build_cache.keep_failures(version)
        self.refuse_if_strict(reason)
        self.count_in_pytorch("forward", reason)
        if reason not in self._warned:
            self._warned.add(reason)
            name = type(self._model).__name__
            warnings.warn(f"PyTorch will run {name}, not Stridewise: {reason}", stacklevel=4)
        return result

    def refuse_if_strict(self, reason: str) -> None:
        if self.options.get("strict"):
            raise UnsupportedError(f"{type(self._model).__name__} cannot run compiled: {reason}")

    def count_in_pytorch(self, entry: Entry, reason: str) -> None:
        with tracing:
            self.build_cache.history.in_pytorch[entry, reason] += 1

    def is_traced(self) -> bool:
        if is_functorch_active() or uncompiled.get():
            return True
        with tracing:  # The flags are global, and another thread may be the one that traces.
            return torch.compiler.is_compiling() or torch.jit.is_tracing()

    def eager(self, /, *args: Any, **kwargs: Any) -> Any:
        with setting(_in_pytorch, True), tracing:
            return self.__wrapped__(*args, **kwargs)

    def fall_back(self, /, *args: Any, **kwargs: Any) -> Any:
        """`eager` for a user's call, which more like it will follow."""
        with tracing, self.build_cache.wide.in_use(), openmp.every_thread():
            return self.eager(*args, **kwargs)

    def _compiled(self, version: ModelVersion, call: ForwardCall) -> Any:
        if reason := version.obstacle or _obstacle(call):
            raise Declined(reason)
        tensors = version.attributes.tensors.values() if torch.is_grad_enabled() else ()
        trained = [x for x in tensors if x.requires_grad]
        misfits: dict[Build, str] = {}
        while True:
            build = self._next_build(version, call, misfits)
            if trained and build.state:  # A backward pass would run the model, and write, again.
                raise Declined("it writes to its buffers, and gradients are on. Use no_grad().")
            if reason := build.objection(call.tensors.values()):
                raise Declined(reason)
            try:
                result = build.compiled(**call.tensors)
                break
            except SizeError as error:
                misfits[build] = str(error).partition(" Compile it ")[0]  # It is about to be.
        if trained:
            rerun = functools.partial(self._rerun, call, build)
            attach_gradients(result, rerun, trained, call.tensors.values())
        return result

    def _rerun(self, call: ForwardCall, build: Build) -> Any:
        with tracing:
            if build not in self.build_cache.current().builds:
                raise InputError(
                    "The model's weights, settings or mode changed between forward and backward. "
                    "Call backward first."
                )
            self.count_in_pytorch("forward", "backward() recomputed it.")
            return self.fall_back(**call.arguments({}))

    def _next_build(
        self, version: ModelVersion, call: ForwardCall, misfits: Mapping[Build, str]
    ) -> Build:
        """A build for the call's kind, or a new one. `misfits` have refused its sizes, and why."""
        kind = call.kind
        with tracing:
            untried = (x for x in version.builds if x.kind == kind and x not in misfits)
            return next(untried, None) or self._build(version, call, misfits)

    def _build(
        self, version: ModelVersion, call: ForwardCall, earlier: Mapping[Build, str]
    ) -> Build:
        if failure := version.failures.get(call.kind):
            raise Declined(failure)

        def make() -> Build:
            shapes = [x.detail for x in earlier]
            compiled = compile_call(self._model, self.eager, call, shapes, self.options)
            return Build(call.kind, self.completed(compiled), call.shapes)

        if earlier:
            reason = f"the sizes were new. {[*earlier.values()][-1]}"
        else:
            reason = f"it was called with other arguments, types or flags: {call}."
        try:
            return self.build_cache.build(version, make, "forward", reason)
        except UnsupportedError as error:
            raise _Failed(str(error)) from None


def _positional_names(forward: Callable[..., Any]) -> list[str]:
    if inspect.ismethod(forward):
        return _parameter_names(forward.__func__)[1:]
    return _parameter_names.__wrapped__(forward)  # The cache would keep its model alive.


@functools.lru_cache
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]


def has_global_hooks() -> bool:
    return any(global_forward_hook_dicts())


def _obstacle(call: ForwardCall) -> str | None:
    if (argument := call.opaque) is not None:
        return f"it was given a {type(argument).__name__}."
    if has_global_hooks():
        return "there are forward hooks for all modules."
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on."
    if not all(x.is_cpu and x.numel() for x in call.tensors.values()):
        return "an argument is empty, or is not on the CPU."
    if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors.values()):
        return "an argument needs a gradient."
    return None
