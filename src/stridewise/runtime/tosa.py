"""Running a TOSA graph in Arm's reference model.

Its package, tosa-tools, pins an old NumPy. So it is never imported: its programs are found on the
PATH, and tensors reach them as files.
"""

from __future__ import annotations

import functools
import json
import math
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise import dtypes
from stridewise.coords import Var
from stridewise.dtypes import Array, DType, Kind
from stridewise.errors import Error, UnsupportedError
from stridewise.runtime.executable import Executable
from stridewise.runtime.plan import ErrorSlot
from stridewise.runtime.tensors import Framework, to_array
from stridewise.support.files import replacing, write_scratch
from stridewise.support.processes import ending

_DESCRIPTIONS = {dtypes.bf16: "<V2", dtypes.e4m3fn: "<V1", dtypes.e5m2: "|u1"}
"""What the reference model calls the types that NumPy lacks, in the header of a file."""


class Port(NamedTuple):
    """An input or an output. One with no elements is not in the graph."""

    dtype: DType
    shape: tuple[int, ...]
    shape_in_graph: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class TosaGraph:
    source: str
    inputs: tuple[Port | None, ...]
    """An input that is never read is None, and is not in the graph."""
    outputs: tuple[Port, ...]
    error_slots: tuple[ErrorSlot, ...]
    """Each is an output of the graph, after the results."""
    weight_bytes: int
    arena_bytes: int = 0
    """Whoever runs a graph plans its memory."""

    @functools.cached_property
    def flatbuffer(self) -> bytes:
        """The contents of a `.tosa` file."""
        translate = _find("tosa-translate")
        with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
            write_scratch(Path(folder, "graph.mlir"), self.source.encode())
            _run([translate, "--serialize", "graph.mlir", "-o", "graph.tosa"], folder)
            return Path(folder, "graph.tosa").read_bytes()

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        arrays = [(to_array(x), port) for x, port in zip(inputs, self.inputs) if port]
        ports = [port for port in self.outputs if 0 not in port.shape]
        ports += [Port(dtypes.i32, (), ())] * len(self.error_slots)
        made = iter(self._evaluate(arrays, ports) if ports else ())
        results = [
            np.empty(port.shape, port.dtype.numpy) if 0 in port.shape else next(made)
            for port in self.outputs
        ]
        for value, slot in zip(made, self.error_slots):
            slot.check(int(value), sizes)
        return [*map(framework.from_array, results)]

    def _evaluate(
        self, inputs: Sequence[tuple[Array, Port]], outputs: Sequence[Port]
    ) -> list[Array]:
        model = _find("tosa_reference_model")
        job: dict[str, Any] = {"tosa_file": "graph.tosa"}
        for key, side, count in (("ifm", "Input", len(inputs)), ("ofm", "Output", len(outputs))):
            job[f"{key}_name"] = names = [f"Tosa{side}_{i}" for i in range(count)]
            job[f"{key}_file"] = [f"{name}.npy" for name in names]
        with tempfile.TemporaryDirectory(prefix="stridewise-") as folder:
            write_scratch(Path(folder, "job.json"), json.dumps(job).encode())
            write_scratch(Path(folder, "graph.tosa"), self.flatbuffer)
            for name, (array, port) in zip(job["ifm_file"], inputs):
                _save(Path(folder, name), array, port)
            _run([model, "--test_desc", "./job.json"], folder)
            return [_load(Path(folder, name), x) for name, x in zip(job["ofm_file"], outputs)]


def only_graph(executable: Executable) -> TosaGraph:
    """What a `.tosa` file of `executable` holds."""
    graphs = [part.run for part in executable.walk() if isinstance(part.run, TosaGraph)]
    if len(graphs) != 1 or any(part.regions for part in executable.parts):
        raise UnsupportedError(
            f"A .tosa file holds one TOSA graph, but this model is {len(graphs)}. Compile it with "
            'target="tosa" and no torch.cond or while loop, or save it under a name with another '
            "ending."
        )
    return graphs[0]


def _find(program: str) -> str:
    if not (path := shutil.which(program)):
        raise Error(
            f"This needs {program}, which is not on the PATH. Install tosa-tools into an "
            "environment of its own, and add that environment's bin folder to the end of the PATH."
        )
    return str(Path(path).absolute())


def _run(command: Sequence[str], folder: str) -> None:
    name = Path(command[0]).name
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise Error(f"{name} could not be started: {error}") from None
    if done.returncode:
        lines = (done.stderr + done.stdout).decode(errors="replace").splitlines()
        said = "\n".join(line[:300] for line in lines[:10])
        raise Error(f"{name} {ending(done.returncode, said)}")


def _save(path: Path, array: Array, port: Port) -> None:
    dtype = port.dtype
    signless = np.dtype(f"i{dtype.itemsize}") if dtype.kind is Kind.UINT else dtype.numpy
    description = _DESCRIPTIONS.get(dtype, signless.str)
    header = {"descr": description, "fortran_order": False, "shape": port.shape_in_graph}
    with replacing(path, is_durable=False) as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.write(array.tobytes())


def _load(path: Path, port: Port) -> Array:
    array: Array = np.load(path)
    assert array.nbytes == math.prod(port.shape) * port.dtype.itemsize, (array.dtype, port)
    return array.view(port.dtype.numpy).reshape(port.shape)
