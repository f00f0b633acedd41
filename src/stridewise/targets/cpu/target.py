"""The CPU target."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

from stridewise.dtypes import DType, paired_i8
from stridewise.ir.nests import Nest, Nests
from stridewise.passes.nests.split_keys import KeySplit
from stridewise.passes.stages.split_reductions import KSplitter
from stridewise.runtime.cpu.runner import CpuRunner, MachineCode
from stridewise.runtime.executable import Part
from stridewise.runtime.plan import Plan
from stridewise.schedules.cpu.attention.parts import best_key_split
from stridewise.schedules.cpu.k_splits import best_k_split
from stridewise.targets.cpu.build import Kernels, build
from stridewise.targets.cpu.chips import Cpu, find_cpu
from stridewise.targets.cpu.tuning import tuned_variants
from stridewise.targets.options import PassOptions
from stridewise.targets.target import Target
from stridewise.weights.formats import COMPUTE_TYPES

_L2_CACHES_IN_L3 = 8
"""A low estimate of the L3 cache that a model can keep, in multiples of a core's L2 cache."""


@dataclass(frozen=True)
class CpuTarget(Target):
    cpu: Cpu
    kernels: Kernels = field(default_factory=dict, compare=False, repr=False)
    addresses_views = True
    most_unrolled = 1
    has_bands = True
    compute_types = tuple(COMPUTE_TYPES)

    @classmethod
    def named(cls, name: str) -> Self:
        _, colon, chip = name.partition(":")
        return cls(find_cpu(chip if colon else None))

    def k_splitter(self, options: PassOptions) -> KSplitter | None:
        """Parts are packed by themselves, so builds with other rows could not share them."""
        return None if options.shares_panels else best_k_split

    def key_split(self, nest: Nest) -> KeySplit | None:
        return best_key_split(nest, self.cpu.chip)

    def factor_types(self, dtype: DType, is_rounded: bool) -> tuple[DType, DType] | None:
        fitting = (x for x in self.cpu.chip.matrices if x.b.dtype.is_float == dtype.is_float)
        types = ((x.a.dtype, x.b.dtype) for x in fitting if is_rounded or x.a.dtype != paired_i8)
        return next(types, None)

    def for_loop(self, weight_bytes: int) -> Self:
        fits = weight_bytes <= _L2_CACHES_IN_L3 * self.cpu.chip.l2_bytes
        chip = replace(self.cpu.chip, has_weights_in_cache=fits)
        return replace(self, cpu=replace(self.cpu, chip=chip))

    def runner(self, plan: Plan[MachineCode]) -> CpuRunner:
        return CpuRunner(plan)

    def generate(self, nests: Nests, options: PassOptions, prefix: str) -> Part:
        may_flush = bool(options.fast_algorithms or options.compute)
        cpu = replace(self.cpu, chip=replace(self.cpu.chip, may_flush=may_flush))
        variants = tuned_variants(nests, cpu, options) if options.tuning_seconds else {}
        built = build(nests, cpu, options, variants, self.kernels, prefix)
        return Part(self.runner(built.plan), built.kernels, built.source, built.plan.weights)
