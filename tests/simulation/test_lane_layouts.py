"""The matrix instructions' layouts, against the formulas in the vendors' manuals.

NVIDIA's are in the PTX ISA, under "Matrix Fragments for mma.m16n8k8", "m16n8k16" and "m16n8k32".
AMD's are in the MI300 Instruction Set Architecture, section 7.1.4. Composable Kernel's
`mfma_type` describes the deeper instructions of gfx950 by the same formulas.
"""

import itertools

import numpy as np
import pytest

from simulation.simulator import matrix_product
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.targets.gpu.chips import find_gpu

INSTRUCTIONS = [
    *find_gpu("cuda:sm_90+tf32").matrices,
    *find_gpu("amdgpu:gfx942").matrices,
    *find_gpu("amdgpu:gfx950").matrices,
]
Places = dict[tuple[int, int], tuple[int, int]]
"""The row and the column of each (item, lane). B is k by n, as in the manuals."""


def by_nvidia(k: int) -> list[Places]:
    def a(i: int, group: int, thread: int) -> tuple[int, int]:
        if k == 8:
            return group + 8 * (i in (1, 3)), thread + 4 * (i in (2, 3))
        if k == 16:
            return group + 8 * (i not in (0, 1, 4, 5)), thread * 2 + (i & 1) + 8 * (i >= 4)
        return group + 8 * (4 <= i < 8 or i >= 12), thread * 4 + (i & 3) + 16 * (i >= 8)

    def b(i: int, group: int, thread: int) -> tuple[int, int]:
        if k == 8:
            return thread + 4 * i, group
        if k == 16:
            return thread * 2 + (i & 1) + 8 * (i >= 2), group
        return thread * 4 + (i & 3) + 16 * (i >= 4), group

    def c(i: int, group: int, thread: int) -> tuple[int, int]:
        return group + 8 * (i >= 2), thread * 2 + (i & 1)

    return [
        {(i, lane): place(i, lane >> 2, lane % 4) for i in range(count) for lane in range(32)}
        for place, count in ((a, k // 2), (b, k // 4), (c, 4))
    ]


def by_amd(k: int) -> list[Places]:
    """For one block of 16 by 16."""
    k_l, h, m_i = k // 4, 4, 4
    lines, steps = range(16), range(k)
    return [
        {(s % k_l, i + 16 * (s // k_l)): (i, s) for i in lines for s in steps},
        {(s % k_l, j + 16 * (s // k_l)): (s, j) for j in lines for s in steps},
        {
            (i % h + h * (i // (h * m_i)), j + 16 * (i // h % m_i)): (i, j)
            for i in lines
            for j in lines
        },
    ]


def dealt(matrix: np.ndarray, places: Places, wave: int) -> np.ndarray:
    items = itertools.product(range(len(places) // wave), range(wave))
    return np.array([matrix[places[item]] for item in items], np.float32).reshape(-1, wave)


@pytest.mark.parametrize("unit", INSTRUCTIONS, ids=str)
def test_layout_is_the_manuals(unit: MatrixInstruction) -> None:
    published = by_nvidia(unit.k) if unit.wave == 32 else by_amd(unit.k)

    for fragment, places, order in zip((unit.a, unit.b, unit.c), published, (1, -1, 1)):
        items = itertools.product(range(fragment.count), range(unit.wave))
        assert {(i, lane): fragment.at(lane, i)[::order] for i, lane in items} == places


@pytest.mark.parametrize("unit", INSTRUCTIONS, ids=str)
def test_simulator_multiplies_matrices_dealt_out_by_the_manual(unit: MatrixInstruction) -> None:
    published = by_nvidia(unit.k) if unit.wave == 32 else by_amd(unit.k)
    shapes = (unit.m, unit.k), (unit.k, unit.n), (unit.m, unit.n)
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-4, 5, shape) for shape in shapes)

    result = matrix_product(unit, *(dealt(*x, unit.wave) for x in zip((a, b, c), published)))

    assert np.array_equal(result, dealt(a @ b + c, published[2], unit.wave))
