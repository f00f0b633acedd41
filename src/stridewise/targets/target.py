"""The interface between the pipeline and a target.

A target describes itself with a few attributes and hooks, by which `compiler/pipeline.py` chooses
and steers its passes. Then it generates the code. To add one, subclass `Target` and list the class
in `families.py`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Self

from stridewise.dtypes import DType
from stridewise.ir.nests import Launch, Nest
from stridewise.passes.nests.split_keys import KeySplit
from stridewise.passes.stages.split_reductions import KSplitter
from stridewise.runtime.executable import Part, Runner
from stridewise.runtime.plan import Plan
from stridewise.targets.options import PassOptions


class Target(ABC):
    has_64_bits = True
    """If not, the program is narrowed to 32 bits."""
    has_kernels = True
    """If not, it takes the stages unfused, and whoever runs its graph fuses and plans memory."""
    has_workgroups = False
    """If so, the threads of a kernel cannot wait for those of another workgroup."""
    addresses_views = False
    """Whether its kernels can take a slice of a tensor, and an argument that has other strides."""
    most_unrolled = 32
    """A loop of up to this many iterations is unrolled, since Python would drive it."""
    has_bands = False
    """Whether it has a schedule for `Banded`, which is attention in training."""
    compute_types: tuple[str, ...] = ()
    """The values of the `compute` option that it takes."""

    @classmethod
    @abstractmethod
    def named(cls, name: str) -> Self:
        """The target that a name of its family, such as "cuda:sm_90", stands for."""

    def k_splitter(self, options: PassOptions) -> KSplitter | None:
        """The cost model that decides where to split a contraction along K, if that can pay."""
        return None

    def key_split(self, nest: Nest) -> KeySplit | None:
        """How to split the keys of an attention nest, if that can pay."""
        return None

    @property
    def is_lossy(self) -> bool:
        """Whether an option in its name lets it round the operands of products."""
        return False

    def runs_in_software(self) -> bool:
        """Whether this machine's device for it is only a driver on the CPU. This starts that."""
        return False

    @property
    def loop_budget(self) -> int | None:
        """How many iterations a GPU's thread may spend on one stage, if that is limited."""
        return None

    def factor_types(self, dtype: DType, is_rounded: bool) -> tuple[DType, DType] | None:
        """The types in which a matrix instruction takes two factors of `dtype`, if one does.

        A left factor that `is_rounded` by the build itself can be made to fit a narrower range.
        """
        return None

    def for_loop(self, weight_bytes: int) -> Self:
        """The target for the body of a loop, which reads so many bytes of weights each time."""
        return self

    def legalize(self, launch: Launch) -> list[Launch]:
        """Launches with the same effect as `launch`, each of which the target can make."""
        return [launch]

    def runner(self, plan: Plan[Any]) -> Runner:
        """What runs a plan that `generate` has made. A target with kernels has one."""
        raise NotImplementedError

    @abstractmethod
    def generate(self, form: Any, options: PassOptions, prefix: str) -> Part:
        """Code for `form`, which is `Nests` if the target has kernels, and else a `Graph`.

        The names of its functions start with `prefix`.
        """
