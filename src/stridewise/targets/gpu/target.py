"""What the GPU targets share, whichever language their kernels are printed in."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from stridewise.coords import Index, product, substitute, variables
from stridewise.coords.arithmetic import unwrapped_parts
from stridewise.coords.loops import estimate, extents, loop_variables
from stridewise.ir.nests import Launch, Nest, Nests
from stridewise.ir.program import Value
from stridewise.ir.scalar import Apply, IndexValue, Node, walk
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.ir import Kernel
from stridewise.kernel.math.f32 import expand_in_f32
from stridewise.passes.nests.split_keys import KeySplit
from stridewise.passes.stages.split_reductions import KSplitter
from stridewise.runtime.executable import Part, Runner
from stridewise.runtime.gpu.code import GpuCode, GpuFunction
from stridewise.runtime.plan import Plan
from stridewise.schedules.gpu import schedule
from stridewise.schedules.gpu.gemm import best_k_split
from stridewise.schedules.gpu.key_splits import best_key_split
from stridewise.schedules.gpu.single_rows import with_single_row
from stridewise.support.debug_hooks import record
from stridewise.targets.gpu.chips import find_gpu
from stridewise.targets.options import PassOptions
from stridewise.targets.plan import Emitted, build_plan
from stridewise.targets.target import Target
from stridewise.weights.packing import Packing, packed_bytes


@dataclass
class GpuTarget(Target):
    """A subclass supplies the printer and the runner."""

    chip: Gpu
    has_workgroups = True

    @classmethod
    def named(cls, name: str) -> Self:
        return cls(find_gpu(name))

    def k_splitter(self, options: PassOptions) -> KSplitter:
        return functools.partial(best_k_split, gpu=self.chip)

    def key_split(self, nest: Nest) -> KeySplit | None:
        return best_key_split(nest, self.chip)

    @property
    def is_lossy(self) -> bool:
        return any(x.is_tf32 for x in self.chip.matrices)

    @property
    def loop_budget(self) -> int | None:
        return self.chip.loop_budget and self.chip.loop_budget * 3 // 4

    def expand(self, node: Apply) -> Node | None:
        """`node` in simpler ops, or None if the printer spells it."""
        return expand_in_f32(node)

    @abstractmethod
    def print_kernel(self, kernel: Kernel, name: str, sizes: Sequence[Index]) -> GpuFunction:
        """`sizes` are those of the kernel's parameters, in bytes."""

    @abstractmethod
    def finish(self, plan: Plan[GpuCode]) -> tuple[Runner, str]:
        """A runner for the plan, and its source. This must not need the device."""

    def runner(self, plan: Plan[GpuCode]) -> Runner:
        return self.finish(plan)[0]

    def generate(self, nests: Nests, options: PassOptions, prefix: str) -> Part:
        gpu = replace(self.chip, expand=self.expand)
        kernel_of = functools.cache(lambda nest: schedule(nest, gpu))
        launches = (x for launch in nests.launches for x in with_single_row(launch, kernel_of))
        nests = replace(nests, launches=tuple(launches))
        functions: list[GpuFunction] = []

        @functools.cache
        def emit(kernel: Kernel, sizes: tuple[Index, ...]) -> Emitted:
            function = self.print_kernel(kernel, f"{prefix}{kernel.kind}_{len(functions)}", sizes)
            functions.append(function)
            emitted = Emitted(function.name, function.text, kernel, function.symbols)
            record(emitted)
            return emitted

        launched = []
        for launch in nests.launches:
            assert not launch.starts, "the runners place each address as a tensor of its own"
            kernel = kernel_of(launch.nest)
            sizes = (_bytes(launch.tensors[x.source], x.packing) for x in kernel.parameters)
            launched.append(emit(kernel, tuple(sizes)))
        counts = tuple(dict.fromkeys(x for launch in nests.launches for x in _counts(launch)))
        code = GpuCode(gpu.family, gpu.name, tuple(functions), counts)
        code.check_sizes({v: estimate(v, guess=0) for count in counts for v in variables(count)})
        plan, kernels = build_plan(nests, launched, code)
        runner, source = self.finish(plan)
        return Part(runner, kernels, source, plan.weights)


def _counts(launch: Launch) -> Iterator[Index]:
    """What the launch's 32-bit indices count up to."""
    nest, nodes = launch.nest, list(walk(launch.nest.value))
    points = [product(extents(loops)) for loops in (nest.axes, *(node.binds for node in nodes))]
    yield from (*(x.size for x in launch.tensors), *points)
    # A position may be the remainder of something far larger. A value has its own type.
    positions = (x for node in nodes if not isinstance(node, IndexValue) for x in node.indices)
    parts = (x for index in (nest.offset, *points, *positions) for x in unwrapped_parts(index))
    for part in dict.fromkeys(parts):
        yield substitute(part, {v: v.high for v in loop_variables(part)})


def _bytes(tensor: Value, packing: Packing | None) -> Index:
    return packed_bytes(packing) if packing else tensor.size * tensor.dtype.itemsize
