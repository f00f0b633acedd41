"""The functions that users call."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from stridewise.calibration.inputs import Calls, read_by_method, read_calls
from stridewise.calibration.models import examples_of, round_model, with_modules_named
from stridewise.compiler.compilation import Compilation
from stridewise.compiler.settings import Settings, build
from stridewise.errors import Error, InputError
from stridewise.ir import program as ir
from stridewise.mlir.program import Program
from stridewise.narrowing.policies import Narrow
from stridewise.runtime.report import Checked
from stridewise.saving import Compiled, Module
from stridewise.support.collector import collector_paused
from stridewise.support.debug_hooks import log
from stridewise.support.progress import shown_if_slow
from stridewise.verification.reference import Interpreted, Reference
from stridewise.verification.result import Verification
from stridewise.verification.search import search


def capture(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Program:
    """Trace a module, a function or an `ExportedProgram` into a `Program`.

    The arguments mean what they mean to `torch.export.export`. The weights are copied.
    """
    return traced(model, args, kwargs, dynamic_shapes, copy_weights=True)


def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "cpu",
    dynamic_shapes: Any = None,
    weights: Any = None,
    compute: Any = None,
    calibration: Iterable[Any] | None = None,
    keep_wide: str | Sequence[str] = (),
    max_error: float | None = None,
    narrow: Narrow | None = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    strict: bool = False,
    threads: int | None = None,
    tune: bool | float = False,
    fast_algorithms: bool = True,
    check: bool = True,
) -> Compiled:
    """Compile `model` ahead of time, with a snapshot of its weights.

    Args:
        model: A module, a function, an `ExportedProgram` or a `Program`.
        args, kwargs, dynamic_shapes: Example inputs, as for `torch.export.export`.
        target: "cpu" for this machine, or with a chip, such as "cpu:haswell".
        weights: The type to store matrices in, such as "float8_e4m3fn", "int8" or "bfloat16".
        compute: The type that products with matrices multiply in: "int8" or "bfloat16".
        calibration: Real inputs, as argument tuples or keyword mappings, to round better with.
        keep_wide: Glob patterns of the modules that `weights` and `compute` leave alone.
        max_error: Keep layers wide until the relative L2 error on `calibration` is below this.
        narrow: What becomes of 64-bit values. By default, only what the target needs.
        ranges: The least and the greatest value of integer arguments, checked at each call.
        strict: Refuse ops that cannot be compiled, instead of running them in PyTorch.
        threads: The initial `Compiled.threads`. It changes neither the code nor the results.
        tune: Time other schedules and keep the best: for a minute, or for this many seconds.
        fast_algorithms: Allow algorithms that round differently from the plain sum of products.
        check: Compare the build with eager on the examples, and refuse it if they disagree.
    """
    settings = Settings(
        target, weights, compute, narrow, ranges, strict, threads, tune, fast_algorithms, check
    )._replace(calibration=calibration, keep_wide=keep_wide, max_error=max_error)
    settings.for_passes()  # Bad options are refused before the slow trace.
    settings.warn_of_idle_options()
    settings, calls = with_modules_named(settings, model), read_calls(calibration, model)
    if dynamic_shapes is not None and (
        isinstance(model, ir.Program) or hasattr(model, "graph_signature")
    ):
        warnings.warn(
            "dynamic_shapes has no effect on a program: its capture fixed its sizes.", stacklevel=2
        )
    if isinstance(model, ir.Program):
        with shown_if_slow():
            rounding = round_model({"": model}, settings, calls)
            return Compiled(build(model, settings, rounding), threads)
    with shown_if_slow(), collector_paused():
        call = model, args, kwargs, dynamic_shapes
        return compile_traced(traced(*call, copy_weights=False), call, settings, calls)


@collector_paused()
def compile_traced(
    program: ir.Program, call: tuple[Any, Any, Any, Any], settings: Settings, calibration: Calls
) -> Compiled:
    """The rest of `compile`, for the program that `traced` gives for `call`."""
    rounding = round_model({"": program}, settings, calibration, examples_of(*call[:3]))
    return _checked(build(program, settings, rounding), call, settings)


def compile_module(
    model: Any,
    args: Mapping[str, Sequence[Any]],
    kwargs: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    state: str | Sequence[str] = (),
    dynamic_shapes: Mapping[str, Any] | None = None,
    **options: Any,
) -> Module:
    """Compile several methods of `model`, which share its packed weights and its state.

    Args:
        model: A `torch.nn.Module`.
        args, kwargs, dynamic_shapes: As for `compile`, but each under the name of its method.
        state: The names of the buffers that the methods write, or globs for them.
        options: Those of `compile`.
    """
    from stridewise.frontend.state.entry_points import entry_points  # This needs torch.

    settings = with_modules_named(Settings.of(options), model)
    settings.warn_of_idle_options()
    kwargs, dynamic_shapes = kwargs or {}, dynamic_shapes or {}
    points = {
        x.name: x for x in entry_points(model, (args, kwargs, dynamic_shapes), state, dir(Module))
    }
    calibration = read_by_method(
        settings.calibration, {name: x.method() for name, x in points.items()}
    )
    calls = {
        name: (x.method(), args.get(name, ()), kwargs.get(name), dynamic_shapes.get(name))
        for name, x in points.items()
    }
    entries, promises = {}, settings.for_passes().ranges
    with shown_if_slow(), collector_paused():
        programs = {
            name: traced(*calls[name], copy_weights=False, entry=x) for name, x in points.items()
        }
        taken = {name: {x.name for x in program.inputs} for name, program in programs.items()}
        if unused := {name for name, _, _ in promises}.difference(*taken.values()):
            raise InputError(f"ranges names {min(unused)!r}, which no method takes.")
        examples = [x for call in calls.values() for x in examples_of(*call[:3])]
        rounding = round_model(programs, settings, calibration, examples)
        for name, program in programs.items():
            own = settings._replace(ranges={x: ends for x, *ends in promises if x in taken[name]})
            compilation = build(program, own, rounding, bool(points[name].peers))
            entries[name] = _checked(compilation, calls[name], own)
    return Module(entries)


def verify(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Verification:
    """Compare the compiled `model` with eager, op by op. Its buffers and `args` end up unchanged.

    Args:
        model: As for `compile`. A `Program` is compared with `interpret`.
        args, kwargs: The inputs to compare on.
        tolerance: The error allowed in a float, as a fraction of its tensor's largest element.
            By default it follows the type: 1e-4 for float32. Integers must be equal.
        dynamic_shapes, options: As for `compile`.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise InputError(f"tolerance must be None or a number from 0 up, not {tolerance!r}.")
    settings = with_modules_named(Settings.of(options), model)
    settings.warn_of_idle_options()
    calibration = read_calls(settings.calibration, model)
    reference: Reference
    if isinstance(model, ir.Program):
        reference = Interpreted(model)
    else:
        from stridewise.verification.eager import Eager  # Only this needs torch.

        log.info("tracing")
        reference = Eager(model, args, kwargs, dynamic_shapes)
    rounding = round_model({"": reference.program}, settings, calibration)
    result = search(reference, args, kwargs, settings, tolerance, rounding)
    if any(settings.storage) and not result.ok:
        rounded = "Products" if settings.compute else "Weights"
        dtype = settings.compute or settings.weights
        note = f"{rounded} in {dtype} are rounded. Raise the tolerance to accept that."
        return replace(result, notes=(*result.notes, note))
    return result


def _checked(
    compilation: Compilation, call: tuple[Any, Any, Any, Any], settings: Settings
) -> Compiled:
    """`call` has the model, its examples by position and by keyword, and their dynamic shapes."""
    compiled = Compiled(compilation, settings.threads)
    if settings.check:
        from stridewise.verification.check import check_build  # This needs torch.

        check_build(compiled, *call, settings)
    else:
        compiled.checked = Checked(unchecked="The check was turned off.")
    return compiled


@collector_paused()
def traced(
    model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, copy_weights: bool, entry: Any = None
) -> Program:
    """`capture`. A program that is compiled at once need not copy the weights."""
    try:
        from stridewise.frontend.capture import trace  # Only this needs torch.
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise Error(
            "Capturing a model needs PyTorch. Install the extra: stridewise[torch]."
        ) from None
    log.info("tracing")
    return Program(**vars(trace(model, args, kwargs, dynamic_shapes, copy_weights, entry)))
