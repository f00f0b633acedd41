"""The result of compiling a program. Loading a saved model makes one too, so it imports no pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from stridewise.compiler.portable import PortableProgram
from stridewise.errors import UnsupportedError
from stridewise.ir.program import Program
from stridewise.runtime.calling import Caller
from stridewise.runtime.executable import Executable
from stridewise.runtime.gpu.tensors import framework_anywhere
from stridewise.runtime.report import NarrowingReport, RoundingReport
from stridewise.runtime.tensors import framework_of
from stridewise.signature import Input, Signature


@dataclass(frozen=True, eq=False)
class Compilation:
    """All of a compiled model that never changes."""

    signature: Signature
    inputs: tuple[Input, ...]
    executable: Executable
    narrowing: tuple[NarrowingReport, ...]
    portable: PortableProgram | None
    """A program with fallbacks has none."""
    compile_variant: Callable[[Program], Compilation] | None = None
    """Compiles the model as captured again for other strides. A loaded one is never captured."""
    rounding: RoundingReport = field(default_factory=RoundingReport)

    @property
    def saved(self) -> PortableProgram:
        """The portable program, which saving writes."""
        if self.portable is None:
            names = ", ".join(dict.fromkeys(self.executable.fallbacks))
            raise UnsupportedError(
                f"The model cannot be saved or pickled, because PyTorch runs these ops: {names}. "
                "Compile it with strict=True to see where they are called."
            )
        return self.portable

    def new_caller(self) -> Caller:
        """What checks a call's arguments against the signature, and then runs the executable."""
        compile_variant = self.compile_variant  # The caller must not keep `portable` alive.

        def variant(program: Program) -> Caller:
            assert compile_variant
            return compile_variant(program).new_caller()

        choose = framework_anywhere if self.executable.takes_gpu_tensors else framework_of
        body, strided = self.executable.body, self.executable.strided_inputs
        stays = self.executable.takes_device_arrays
        return Caller(self.signature, self.inputs, body, variant, choose, strided, stays)
