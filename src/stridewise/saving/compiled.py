"""The compiled model that users hold: they call, save, load and pickle it."""

from __future__ import annotations

import io
import os
import pickle
import sys
from typing import Any

from stridewise.compiler.compilation import Compilation
from stridewise.compiler.portable import PortableProgram
from stridewise.coords import evaluate, variables
from stridewise.runtime.cpu.cores import default_threads
from stridewise.runtime.cpu.pool import MAX_THREADS, check_threads
from stridewise.runtime.executable import Choice, Executable, Fallback, Repeat
from stridewise.runtime.report import Checked, Report
from stridewise.runtime.tensors import outside_dynamo
from stridewise.saving.model_file import UNNAMED, file_name, read_bytes, write_entries
from stridewise.signature import Signature, State
from stridewise.support.files import replacing


class Compiled:
    """A compiled model. Call it as you would the original."""

    def __init__(self, compilation: Compilation, threads: int | None = None) -> None:
        self.compilation, self.caller = compilation, compilation.new_caller()
        self.signature, self.inputs = compilation.signature, compilation.inputs
        self.threads = threads
        self.checked = Checked(unchecked="There is no eager form to compare it with.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return outside_dynamo(self.caller.__call__)(args, kwargs, self.threads)

    @property
    def threads(self) -> int:
        """How many threads a call may use. Set it to None to follow torch, or else the cores."""
        if self.fixed_threads:
            return self.fixed_threads
        torch = sys.modules.get("torch")
        return min(torch.get_num_threads() if torch else default_threads(), MAX_THREADS)

    @threads.setter
    def threads(self, threads: int | None) -> None:
        check_threads(threads)
        self.fixed_threads = threads

    @property
    def executable(self) -> Executable:
        return self.compilation.executable

    @property
    def portable(self) -> PortableProgram:
        return self.compilation.saved

    @property
    def report(self) -> Report:
        parts = list(self.executable.walk())
        runners = [x.run for x in parts if not isinstance(x.run, Fallback | Choice | Repeat)]
        memory = sum(x.arena_bytes for x in runners)
        least = {symbol: symbol.bounds[0] for symbol in variables(memory)}
        return Report(
            kernels=tuple(kernel for part in parts for kernel in part.kernels),
            fallbacks=self.executable.fallbacks,
            weight_bytes=sum(x.weight_bytes for x in runners),
            arena_bytes=evaluate(memory, {**least, **self.caller.latest_sizes}),
            narrowing=self.compilation.narrowing,
            **self.checked._asdict(),
            **self.compilation.rounding._asdict(),
        )

    def source(self) -> str:
        """The generated code, as text."""
        return "\n".join(part.source for part in self.executable.walk() if part.source)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file for `stridewise.load`: completely, or not at all."""
        name = file_name(path)
        with replacing(name) as file:
            if name.lower().endswith(".tosa"):
                from stridewise.runtime.tosa import only_graph  # Loading a model never needs it.

                file.write(only_graph(self.executable).flatbuffer)
            else:
                write_entries({UNNAMED: self.compilation}, file)

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        write_entries({UNNAMED: self.compilation}, file)
        live = live_fields(self.portable.signature)
        return _unpickled, (file.getvalue(), live, self.fixed_threads)

    def __copy__(self) -> Compiled:
        """A copy shares the code and the weights, but has its own `threads`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def live_fields(signature: Signature) -> dict[str, Any]:
    """What a pickle adds to a saved file: its state, autograd's guard, and the user's classes."""
    live: dict[str, Any] = {"state": signature.state}
    if signature.autograd:
        live["autograd"] = signature.autograd
    for field in ("parameters", "returns"):
        try:
            pickle.dumps(getattr(signature, field))
        except (pickle.PicklingError, AttributeError, TypeError):
            continue  # Such as a local class, for which the file has a stand-in.
        live[field] = getattr(signature, field)
    return live


def _unpickled(content: bytes, live: dict[str, Any], threads: int | None) -> Compiled:
    # The first pickles held the bare tensors.
    state = (x if isinstance(x, State) else State.holding("state", x) for x in live["state"])
    live["state"] = tuple(state)
    return Compiled(read_bytes(content, {UNNAMED: live}).entries[UNNAMED], threads)


_unpickled.__module__ = "stridewise.saving"  # Pickles of every release find it there.
