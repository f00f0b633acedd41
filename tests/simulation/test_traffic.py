"""The counts of traffic: on patterns whose cost is known, and on the schedules."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from simulation.memory import Traffic
from simulation.programs import CHIPS, Case, attention
from simulation.traffic import convolution_of_pixels, measure
from stridewise.schedules.gpu.shared_tiles import Layout

WAVE = np.arange(32)
ALIGNED = {
    "linear": Case(F.linear, [(128, 64), (128, 64)]),
    "linear_of_halves": Case(F.linear, [(128, 128), (128, 128)], torch.float16),
    "transposed": Case(lambda a, b: a.t() @ b, [(128, 128), (128, 128)], torch.float16),
    "convolution": Case(convolution_of_pixels, [(1, 8, 8, 32), (64, 3, 3, 32)], torch.float16),
}


@pytest.mark.parametrize(
    ("step", "span", "sectors", "coalescing"),
    [(4, 4, 4, 1), (16, 16, 16, 1), (8, 4, 8, 1 / 2), (128, 4, 32, 1 / 8), (0, 4, 1, 1 / 8)],
)
def test_sectors(step: int, span: int, sectors: int, coalescing: float) -> None:
    traffic = Traffic()

    traffic.count_global(WAVE * step, span, is_write=False)

    assert (traffic.bytes_read, traffic.bytes_written) == (32 * span, 0)
    assert (traffic.sectors, traffic.coalescing) == (sectors, coalescing)


@pytest.mark.parametrize(
    ("step", "span", "passes", "conflicts"),
    [
        (4, 4, 1, 0),
        (0, 4, 1, 0),  # A broadcast.
        (2, 2, 1, 0),  # Two threads share each word.
        (8, 4, 2, 1),
        (128, 4, 32, 31),
        (132, 4, 1, 0),
        (16, 16, 4, 0),
        (64, 16, 16, 12),
    ],
)
def test_banks(step: int, span: int, passes: int, conflicts: int) -> None:
    traffic = Traffic()

    traffic.count_shared(WAVE * step, span)

    assert (traffic.bank_passes, traffic.bank_conflicts) == (passes, conflicts)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ALIGNED)
def test_products_are_coalesced_and_meet_no_conflict(name: str, chip: str) -> None:
    _, traffic = measure(ALIGNED[name], chip, processors=1)

    assert traffic.bank_conflicts == 0
    # With `mma` and a transposed right factor, a thread fills each sector in two stores.
    assert traffic.coalescing >= (0.75 if name == "transposed" and "cuda" in chip else 1)


def test_each_tile_reads_its_factors_once() -> None:
    tile, traffic = measure(ALIGNED["linear"], "cuda:sm_90")
    rows, columns, _ = map(int, tile.split(" x "))

    assert traffic.bytes_read == 128 * 64 * 4 * (128 // rows + 128 // columns)
    assert traffic.bytes_written == 128 * 128 * 4


@pytest.mark.parametrize("chip", CHIPS[1:])
def test_attention_meets_no_conflict(chip: str) -> None:
    case = Case(attention, [(1, 1, 128, 64)] * 3, torch.float16)
    device = case.on(chip, processors=1)
    device.traffic = Traffic()

    case.check(device)

    assert device.traffic.bank_conflicts == 0


def test_tiles_would_conflict_unrotated() -> None:
    with mock.patch.object(Layout, "against_conflicts", lambda layout, *_: layout):
        _, traffic = measure(ALIGNED["linear_of_halves"], "cuda:sm_90", processors=1)

    assert traffic.bank_conflicts > traffic.bank_passes // 3
