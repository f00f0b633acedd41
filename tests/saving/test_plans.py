"""The plan that CPUs and GPUs share, as it is built and as a file's cache holds it."""

from unittest import mock

import pytest
import torch
from oracle import assert_close
from torch import nn

import stridewise as sw


def test_a_cached_plan_comes_back_field_for_field(path) -> None:
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 48), nn.Softmax(-1))
    ids, rows = torch.tensor([[3, 0, 49], [7, 7, 1]]), [{0: torch.export.Dim("rows", max=64)}]
    compiled = sw.compile(model, (ids,), dynamic_shapes=rows, narrow=sw.Narrow())
    compiled.save(path)
    with mock.patch("stridewise.compiler.pipeline.compile_folded", side_effect=AssertionError):
        loaded = sw.load(path)

    parts = compiled.executable.parts
    assert any(part.run.plan.error_slots for part in parts) and compiled.report.narrowing
    for written, read in zip(parts, loaded.executable.parts, strict=True):
        assert (read.kernels, read.operands) == (written.kernels, written.operands)
        for field in ("code", "steps", "arena_bytes", "input_count", "outputs", "in_place"):
            assert getattr(read.run.plan, field) == getattr(written.run.plan, field)
    assert loaded.inputs == compiled.inputs
    assert [x.cells[:-1] for x in loaded.report.narrowing] == [
        x.cells[:-1] for x in compiled.report.narrowing
    ]


@pytest.mark.parametrize("target", ["cpu", "webgpu"])
def test_each_error_slot_reports_its_own_assertion(target: str, reloaded, request) -> None:
    if target == "webgpu":
        request.getfixturevalue("native")
    tables = [torch.randn(rows, 4) for rows in (5, 6, 7)]
    good = [torch.tensor([0, 1], dtype=torch.int32) for _ in tables]
    compiled = sw.compile(lambda *ids: sum(x[i] for x, i in zip(tables, ids)), good, target=target)

    for runner in (compiled, *reloaded(compiled)):
        for position, table in enumerate(tables):
            ids = [*good]
            ids[position] = torch.tensor([1, 40 + position], dtype=torch.int32)
            with pytest.raises(IndexError, match=f"found {40 + position}, .* to {len(table) - 1}"):
                runner(*ids)
        assert_close(runner(*good), sum(table[:2] for table in tables))
