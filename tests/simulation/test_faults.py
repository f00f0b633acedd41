"""The simulator can fail: on small faulty kernels, and on real ones with a part taken out."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from simulation.device import Simulated
from simulation.memory import Fault
from simulation.programs import CHIPS, DEPTHS, Case, attention, linear
from simulation.simulator import simulate
from stridewise.coords import Check, Var
from stridewise.dtypes import f32
from stridewise.ir.nests import Buffer, load
from stridewise.ir.scalar import const
from stridewise.ir.stages import inside
from stridewise.kernel import ir
from stridewise.kernel.gpu import buffering
from stridewise.kernel.gpu.builder import GpuBuilder, Segment
from stridewise.targets.gpu.chips import find_gpu

DATA, ONE = Buffer("data", f32), const(1, f32)
Body = Callable[[GpuBuilder, Var, Buffer], None]
FAULTY: dict[Body, str] = {}
REAL = {
    "gemm": Case(linear, [(9, 648), (17, 648), (17,)], torch.float16),
    "blocks": Case(attention, [(1, 1, 9, 8), (1, 1, 650, 8), (1, 1, 650, 8)], torch.float16),
}


@pytest.fixture(autouse=True)
def whole_keys(monkeypatch: pytest.MonkeyPatch) -> None:
    """A part of the keys has too few blocks to need every barrier of a deep pipeline."""
    monkeypatch.setattr(Simulated, "key_split", lambda *_: None)


def faulty(kind: str) -> Callable[[Body], None]:
    return lambda body: FAULTY.update({body: kind})


@faulty("race")
def read_after_write(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.store(tile, thread, ONE)
    k.hold(load(tile, 63 - thread))


@faulty("race")
def write_after_read(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.store(tile, thread, ONE)
    k.barrier()
    k.store(tile, thread, load(tile, 63 - thread))


@faulty("race")
def two_writers(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.store(tile, thread // 2, ONE)


@faulty("race")
def two_workgroups_write(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.store(DATA, thread, ONE)


@faulty("race")
def copy_with_no_wait(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.copy(DATA, Segment(0, 1, thread, ()), tile, thread)
    k.barrier()
    k.hold(load(tile, thread))


@faulty("unwritten")
def half_written(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.store(tile, thread, ONE, [Check(thread, 63)])
    k.barrier()
    k.hold(load(tile, thread))


@faulty("out of bounds")
def before_a_parameter(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.hold(load(DATA, thread - 1))


@faulty("out of bounds")
def past_a_tile(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.store(tile, thread + 1, ONE)


@faulty("out of bounds")
def broken_promise(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.bind(thread + 1, 0, 63)


@faulty("misaligned")
def vector_at_an_odd_place(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.load_whole(DATA, 1, 4)


@faulty("divergence")
def barrier_for_some(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    with k.when(inside((Check(thread, 32),))):
        k.barrier()


@faulty("divergence")
def exchange_for_some(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    with k.when(inside((Check(thread, 40),))):
        k.exchange(load(DATA, thread), 1)


@faulty("too large")
def more_than_the_chip_has(k: GpuBuilder, thread: Var, tile: Buffer) -> None:
    k.shared(f32, 1 << 16)


@pytest.mark.parametrize("body", FAULTY, ids=lambda body: body.__name__)
def test_fault_is_named(body: Body) -> None:
    gpu = find_gpu("cuda:sm_80")
    k = GpuBuilder([DATA], gpu)
    _, thread = k.grid(2, 64)
    body(k, thread, k.shared(f32, 64))
    kernel = k.finish("faulty", "")

    with pytest.raises(Fault) as caught:
        simulate(kernel, [np.zeros(64, np.float32)] * len(kernel.parameters), {}, gpu)

    assert caught.value.kind == FAULTY[body]


def weakened(body: list[ir.Statement]) -> Iterator[list[ir.Statement]]:
    """`body` with any one barrier removed, or any one wait made a batch shorter."""
    for i, statement in enumerate(body):
        changes: list[list[ir.Statement]] = []
        if isinstance(statement, ir.Barrier):
            changes = [[]]
        elif isinstance(statement, ir.Wait):
            changes = [[ir.Wait(statement.pending + 1)]]
        elif isinstance(statement, ir.Block):
            changes = [[replace(statement, body=inner)] for inner in weakened(statement.body)]
        yield from ([*body[:i], *change, *body[i + 1 :]] for change in changes)


KERNELS = [*itertools.product(["gemm"], CHIPS, DEPTHS), *zip(["blocks"] * 3, CHIPS, (2, 3, 4))]


@pytest.mark.parametrize(("name", "chip", "depth"), KERNELS)
def test_every_barrier_and_wait_is_missed(name: str, chip: str, depth: int) -> None:
    device, args = REAL[name].on(f"{chip}+depth{depth}"), REAL[name].arguments()
    ((key, kernel),) = device.kernels.items()
    mutants = list(weakened(kernel.body))

    assert mutants
    for body in mutants:
        device.kernels[key] = replace(kernel, body=body)
        with pytest.raises(Fault, match="race"):
            device.compiled(*args)


@pytest.mark.parametrize(("name", "chip", "depth"), [x for x in KERNELS if x[2] > 1])
def test_every_copy_of_a_buffer_is_missed(name: str, chip: str, depth: int) -> None:
    needed, multiple = buffering.copies_needed, set()

    def compiled_without(victim: Buffer | None) -> Simulated:
        def shortened(buffer: Buffer, *loop: list) -> int:
            count = needed(buffer, *loop)
            multiple.update([buffer] * (count > 1))
            return count - (buffer == victim)

        with mock.patch.object(buffering, "copies_needed", shortened):
            return REAL[name].on(f"{chip}+depth{depth}")

    REAL[name].check(compiled_without(None))

    assert multiple
    for victim in list(multiple):
        # If a barrier follows the early overwrite, there is no race, only a wrong answer.
        with pytest.raises(AssertionError, match=r"^race|not close"):
            REAL[name].check(compiled_without(victim))
