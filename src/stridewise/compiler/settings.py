"""From a program to something to call, under the options as users write them."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from stridewise.compiler import pipeline
from stridewise.compiler.compilation import Compilation
from stridewise.compiler.rounding import Rounding
from stridewise.coords import Var
from stridewise.errors import InputError, UnsupportedError
from stridewise.ir import interpret as reference
from stridewise.ir.program import Program
from stridewise.narrowing.policies import Narrow, read_promises
from stridewise.runtime.calling import Caller
from stridewise.runtime.cpu.pool import check_threads
from stridewise.runtime.tensors import Framework, to_array
from stridewise.support.collector import collector_paused
from stridewise.targets.families import check_compute, find_target, narrowing_for
from stridewise.targets.options import PassOptions
from stridewise.weights.formats import Storage, find_compute, find_format
from stridewise.weights.wide import read_patterns

_TUNING_SECONDS = 60


class Settings(NamedTuple):
    """The options of `compile`, other than the shapes."""

    target: str = "cpu"
    weights: Any = None
    compute: Any = None
    narrow: Narrow | None = None
    ranges: Any = None
    strict: bool = False
    threads: int | None = None
    tune: bool | float = False
    fast_algorithms: bool = True
    check: bool = True
    calibration: Any = None
    keep_wide: Any = ()
    max_error: float | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any], others: Collection[str] = ()) -> Settings:
        """Refuses bad options. `others` names those that the caller deals with itself."""
        known = {*cls._fields, *others}
        if unknown := options.keys() - known:
            raise InputError(f"Unknown options {sorted(unknown)}. Choose from {sorted(known)}.")
        settings = cls(**{name: x for name, x in options.items() if name not in others})
        settings.for_passes()
        return settings

    def for_passes(self) -> PassOptions:
        if not isinstance(self.tune, int | float) or not self.tune >= 0:
            raise InputError(f"tune must be True, False or a number of seconds, not {self.tune!r}.")
        if self.check not in (True, False):
            raise InputError(f"check must be True or False, not {self.check!r}.")
        seconds = _TUNING_SECONDS if self.tune is True else self.tune
        stored, dtype = find_format(self.weights), find_compute(self.compute)
        weights = None if self.weights is None else stored.name if stored else "float32"
        compute = dtype.name if dtype else None
        check_compute(self.target, compute)
        narrowing_for(self.target, self.narrow)
        check_threads(self.threads)
        ranges = read_promises(self.ranges)
        self._check_max_error()
        wide = tuple(read_patterns(self.keep_wide))
        return PassOptions(
            self.fast_algorithms, seconds, weights, self.narrow, ranges, compute, wide
        )

    def _check_max_error(self) -> None:
        if (bound := self.max_error) is None:
            return
        if isinstance(bound, bool) or not isinstance(bound, numbers.Real) or not float(bound) > 0:
            raise InputError(f"max_error must be a number above 0, such as 0.01, not {bound!r}.")
        if self.calibration is None:
            raise InputError("max_error needs calibration: the inputs to measure the error on.")
        if not any(self.storage):
            raise InputError("max_error needs weights or compute. Without them nothing is rounded.")

    def warn_of_idle_options(self) -> None:
        given = {
            "calibration": self.calibration is not None,
            "keep_wide": read_patterns(self.keep_wide),
        }
        for name in filter(given.get, () if any(self.storage) else given):
            warnings.warn(f"{name} has no effect without weights or compute.", stacklevel=3)

    @property
    def storage(self) -> Storage:
        return Storage.of(self.weights, self.compute)

    @property
    def is_lossy(self) -> bool:
        """Whether the options allow results that differ from eager's by more than rounding."""
        policies = vars(narrowing_for(self.target, self.narrow)).values()
        return any(self.storage) or "force" in policies or find_target(self.target).is_lossy


ROUNDING_OPTIONS: dict[str, Any] = {"calibration": None, "keep_wide": (), "max_error": None}
"""The options that say how `weights` and `compute` round, with their defaults."""


def build(
    program: Program, settings: Settings, rounding: Rounding | None, shares_panels: bool = False
) -> Compilation:
    with collector_paused():
        _report_fallbacks(program, settings.strict)
        options = replace(settings.for_passes(), shares_panels=shares_panels)
        return pipeline.compile_program(program, settings.target, options, rounding)


def interpret(program: Program, /, *args: Any, **kwargs: Any) -> Any:
    """Run `program` with the slow NumPy reference. Returns what its compiled form would."""
    if not isinstance(program, Program):
        raise InputError(
            f"interpret takes a Program, not {type(program).__name__}: capture it first."
        )
    return _interpreter(program)(args, kwargs)


def _interpreter(program: Program) -> Caller:
    def run(tensors: list[Any], sizes: dict[Var, int], framework: Framework, _: int) -> list[Any]:
        results = reference.run(program, [to_array(x) for x in tensors], sizes)
        return [framework.from_array(array) for array in results]

    return Caller(program.signature, program.parameters, run, _interpreter)


def _report_fallbacks(program: Program, strict: bool) -> None:
    calls = program.calls
    if calls and strict:
        places = dict.fromkeys(f"  {call.origin._replace(op=call.name)}\n" for call in calls)
        raise UnsupportedError(
            f"These ops cannot be compiled:\n{''.join(places)}"
            "Pass strict=False to run them in PyTorch."
        )
    if calls:
        names = ", ".join(dict.fromkeys(call.name for call in calls))
        warnings.warn(f"Stridewise cannot compile {names}: PyTorch will run them.", stacklevel=4)
