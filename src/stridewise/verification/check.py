"""The comparison with eager that each new build passes before it is used."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stridewise import dtypes
from stridewise.compiler.settings import Settings
from stridewise.errors import Error, MismatchError
from stridewise.frontend.modes import Modes
from stridewise.frontend.state.arguments import tensors_in, with_host_arrays
from stridewise.frontend.state.snapshot import is_traced
from stridewise.ir.program import Origin
from stridewise.runtime.calling import Caller
from stridewise.runtime.report import Checked
from stridewise.runtime.tensors import is_on_gpu
from stridewise.saving import Compiled
from stridewise.support.debug_hooks import log
from stridewise.targets.cpu.target import CpuTarget
from stridewise.targets.families import find_target
from stridewise.verification import examples
from stridewise.verification.arrays import Arguments
from stridewise.verification.comparison import Comparison, compare, default_tolerance, relative_l2
from stridewise.verification.eager import Eager
from stridewise.verification.rounding import PerturbingMode
from stridewise.verification.sandbox import Outcome, Sandbox
from stridewise.verification.search import search

_MARGIN = 10
"""A whole model's error may be this many times the error that rounding explains."""
_PERTURBED_RUNS = 3
_MOST_PARAMETERS_IN_SOFTWARE = 4_000_000
"""On lavapipe, a decoder's check takes about a second for each million."""
_WAY_OUT = "To use the build as it is, pass check=False."


def check_build(
    compiled: Compiled, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, settings: Settings
) -> None:
    """Fill in the report's `error` or `unchecked`, or raise a `MismatchError`."""
    signature, modes = compiled.signature, Modes.current()
    if isinstance(model, torch.export.ExportedProgram):
        if not (args or kwargs or model.example_inputs):
            compiled.checked = Checked(unchecked="The exported program holds no examples.")
            return
        args, kwargs = (args, kwargs) if args or kwargs else model.example_inputs
        modes = modes.without_autocast
    example = Arguments(tuple(args), dict(kwargs or {}))
    if reason := why_unchecked(settings, tensors_in(example)):
        compiled.checked = Checked(unchecked=reason)
        return
    if not signature.guard:
        example = examples.cloned(example)
    elif not signature.guard.views:  # Any other layout would compile a variant right away.
        example = examples.cloned(example, torch.contiguous_format)
    calls = [example, example, *examples.at_other_sizes(example, signature, compiled.inputs)]
    is_repeatable = not compiled.report.fallbacks
    with modes.applied():
        compiled.checked = compare_calls(
            compiled,
            model,
            calls,
            settings,
            dynamic_shapes,
            state=[x.tensor for x in signature.state],
            is_repeatable=is_repeatable,
        )
    if signature.guard:
        compiled.caller.check_variant = functools.partial(_check_variant, model, settings, modes)


def _check_variant(
    model: Any, settings: Settings, modes: Modes, variant: Caller, args: Any, kwargs: Any
) -> None:
    def call(*args: Any, **kwargs: Any) -> Any:
        return variant(args, kwargs)

    calls = [Arguments(*with_host_arrays((args, dict(kwargs))))] * 2
    with modes.applied():
        compare_calls(
            call, model, calls, settings, state=[x.tensor for x in variant.signature.state]
        )


def why_task_is_unchecked(settings: Settings, model: torch.nn.Module) -> str | None:
    """A task is checked on a GPU too. `compile` may come before a fork, so it starts no driver."""
    target = find_target(settings.target)
    if not (settings.check and target.has_workgroups):
        return why_unchecked(settings, ())
    is_large = sum(x.numel() for x in model.parameters()) > _MOST_PARAMETERS_IN_SOFTWARE
    if is_large and target.runs_in_software():
        return "This machine has only a software driver, which is too slow for so large a model."
    return None


def why_unchecked(settings: Settings, tensors: Sequence[Any]) -> str | None:
    """Why a build with these settings is not checked on these arguments here, or None."""
    if not settings.check:
        return "The check was turned off."
    target = find_target(settings.target)
    if not isinstance(target, CpuTarget):
        return f'The target "{settings.target}" does not run on the CPU.'
    if missing := target.cpu.machine.missing_here():
        return f'This CPU cannot run "{settings.target}": it lacks {", ".join(missing)}.'
    if any(map(is_on_gpu, tensors)):
        return "The examples are on a GPU."
    if any(map(is_traced, tensors)):
        return "The examples are fake tensors."
    return None


def compare_calls(
    fast: Callable[..., Any],
    model: Any,
    calls: Sequence[Arguments],
    settings: Settings,
    dynamic_shapes: Any = None,
    *,
    state: Sequence[Any] = (),
    is_repeatable: bool = False,
) -> Checked:
    """Compare `calls` of `model` with the same calls of `fast`, and undo their side effects.

    Args:
        dynamic_shapes: For tracing `model` on the first call, to find the op that diverges.
        state: The tensors that `fast` writes, other than arguments and buffers of `model`.
        is_repeatable: Whether `fast` is known to give the same results each time.
    """
    log.info("checking against eager")
    eager = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    sandbox = Sandbox(eager, state)
    if any(map(is_on_gpu, sandbox.weights)):
        return Checked(unchecked="The model is on a GPU.")
    expected, failure = sandbox.run(eager, calls)
    if not expected:
        return Checked(unchecked=f"Eager cannot run the examples: {failure}")
    found, failure = sandbox.run(fast, calls[: len(expected)])
    if failure and not isinstance(failure, Error | MemoryError):
        raise MismatchError(f"The build fails where eager does not: {failure}") from failure
    if not found:
        return not_run(failure)
    for i, (ours, theirs) in enumerate(zip(found, expected)):
        if not settings.is_lossy and (wrong := _differences(ours, theirs)):
            so_far, worst = calls[: i + 1], max(wrong, key=_is_of_another_type)
            if not _rounding_explains(wrong, theirs, sandbox, eager, so_far, is_repeatable):
                with sandbox.undone():
                    _diagnose(worst, model, so_far, dynamic_shapes, settings)
            break  # From here on, the two have different state.
    return Checked(error=relative_l2(found[0].results, expected[0].results))


def not_run(failure: Exception | None) -> Checked:
    """The verdict on a build that refuses its examples, or finds no device."""
    return Checked(unchecked=f"The build cannot run the examples here: {failure}")


def _differences(found: Outcome, expected: Outcome) -> list[Comparison]:
    # An error that has come through many ops may stem from the least precise type on the way.
    types = (dtypes.BY_NAME[x.dtype.name] for x in expected.results.values())
    floats = [dtypes.f32, *(x for x in types if x.is_float and x.bits > 8)]
    tolerance = _MARGIN * max(map(default_tolerance, floats))
    return [x for x in _comparisons(found, expected, tolerance) if not x.ok]


def _comparisons(found: Outcome, expected: Outcome, tolerance: float) -> Iterator[Comparison]:
    for name in {**expected.results, **expected.writes, **found.writes}:
        ours, theirs = found.get(name), expected.get(name)
        if ours is None or theirs is None:
            yield Comparison(*Origin(name), math.inf, 0, "it is missing")
        else:
            yield compare(Origin(name), ours, theirs, tolerance)


def _rounding_explains(
    wrong: Sequence[Comparison],
    expected: Outcome,
    sandbox: Sandbox,
    eager: Any,
    calls: Sequence[Arguments],
    is_repeatable: bool,
) -> bool:
    """Whether eager's own results move as much when its operands are perturbed by a few ULPs."""

    def perturbed(seed: int) -> Outcome:
        outcomes, failure = sandbox.run(eager, calls, PerturbingMode(seed))
        return expected if failure else outcomes[-1]

    for seed in range(_PERTURBED_RUNS):
        outcome = perturbed(seed)
        moved = {x.op: x.error for x in _comparisons(outcome, expected, 0)}
        wrong = [x for x in wrong if not _is_within(x, moved.get(x.op, 0))]
        if not wrong:
            # If eager differs from itself, it reads what the build froze, such as a clock.
            return not (is_repeatable and _differences(perturbed(seed), outcome))
    return False


def _is_of_another_type(wrong: Comparison) -> bool:
    return not wrong.tolerance and wrong.error == math.inf


def _is_within(wrong: Comparison, moved: float) -> bool:
    is_discrete = not (wrong.tolerance or _is_of_another_type(wrong))
    return moved > 0 if is_discrete else wrong.error <= _MARGIN * moved


def _diagnose(
    wrong: Comparison,
    model: Any,
    calls: Sequence[Arguments],
    dynamic_shapes: Any,
    settings: Settings,
) -> None:
    """Raise a `MismatchError`, unless each op is right and only ties or roundings have added up."""
    first, last = calls[0], examples.copied(calls[-1])
    which = "the examples" if len(calls) == 1 else f"call {len(calls)} in a row"
    if calls[-1] is not first:
        which = f"arguments of the shapes {[list(x.shape) for x in tensors_in(last)]}"
    head = f"The build disagrees with eager on {which}. In {wrong.op}, {wrong.worst}."
    try:
        with warnings.catch_warnings(action="ignore"):  # The build has warned already.
            reference = Eager(model, *first, dynamic_shapes)
            verification = search(reference, *last, settings._replace(tune=False))
    except Exception as error:
        raise MismatchError(f"{head}\n{_WAY_OUT}") from error
    if verification.cause == "accumulation" and not _is_of_another_type(wrong):
        return
    if verification.ok:
        story = "Every op agrees, so eager follows state that tracing cannot see."
    else:
        story = str(verification)
    raise MismatchError(f"{head}\n{story}\n{_WAY_OUT}")
