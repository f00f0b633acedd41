"""What is too large for one binding, dispatch or loop is split, or else refused."""

from typing import Any

import pytest
import torch
from oracle import assert_close, kinds

import stridewise as sw
from stridewise.runtime.gpu import adapter, webgpu
from stridewise.runtime.gpu.shaders import BINDING_BYTES, MOST_BINDINGS, MOST_GROUPS
from webgpu.programs import positions


def check(model: Any, *args: torch.Tensor, **options: Any) -> sw.Compiled:
    compiled = sw.compile(model, args, target="webgpu", strict=True, **options)
    with torch.no_grad():
        assert_close(compiled(*args), model(*args))
    return compiled


def most_bindings(compiled: sw.Compiled) -> int:
    return max(shader.count("var<storage") for shader in compiled.source().split("@compute"))


@pytest.mark.usefixtures("native")
def test_a_table_larger_than_a_binding_is_split() -> None:
    rows, edge = BINDING_BYTES // 4096 + 100, BINDING_BYTES // 4096
    table = (torch.arange(rows)[:, None] + torch.arange(1025) / 2048).float()
    ids = torch.tensor([0, rows - 1, *range(edge - 40, edge + 2)])

    compiled = sw.compile(lambda ids: table[ids], [ids], target="webgpu", strict=True)

    assert torch.equal(compiled(ids), table[ids])


@pytest.mark.usefixtures("device")
def test_any_tensor_can_lie_in_pieces(monkeypatch: pytest.MonkeyPatch) -> None:
    for module in ("memory", "printer"):
        monkeypatch.setattr(f"stridewise.targets.webgpu.{module}.BINDING_BYTES", 2048)
    linear = torch.nn.Linear(24, 40)

    compiled = check(
        lambda x: (linear(x).softmax(0), x.repeat(3, 1).half().t()), torch.randn(23, 24)
    )

    assert most_bindings(compiled) > 4


@pytest.mark.usefixtures("device")
def test_an_array_in_pieces_is_updated_behind_more_checks_than_can_be_bound(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    for module in ("memory", "printer"):
        monkeypatch.setattr(f"stridewise.targets.webgpu.{module}.BINDING_BYTES", 2048)

    def put(pool, x, *ids):
        pool.index_add_(0, ids[0], sum(x[i] for i in ids[1:]))

    pool, x = torch.randn(150, 8), torch.randn(5, 8)
    ids = [torch.tensor([0, 70, 149]).int(), *torch.randint(5, (6, 3)).int()]
    fast, ours = sw.compile(put, (pool, x, *ids), target="webgpu"), sw.DeviceArray(pool)
    rows = [{0: torch.export.Dim("rows")}]  # A dynamic size is bound whole.
    double = sw.compile(lambda x: x.mul_(2).sum(), (pool,), target="webgpu", dynamic_shapes=rows)
    for _ in range(2):
        fast(ours, x, *ids), double(ours), put(pool, x, *ids), pool.mul_(2)

    assert "in place" in fast.report.kernels[-1].schedule
    torch.testing.assert_close(torch.from_numpy(ours.numpy()), pool)


@pytest.mark.usefixtures("device")
def test_a_kernel_may_read_more_tensors_than_can_be_bound() -> None:
    weights = [torch.randn(3, n) for n in range(2, 8)]
    dtypes = [torch.float32, torch.int32, torch.bool, torch.float16, torch.int8] * 3
    args = [(torch.randn(3, 1 + i) * 9).to(dtype) for i, dtype in enumerate(dtypes)]

    compiled = check(lambda *xs: torch.cat([*(x.float() for x in xs), *weights], 1) * 2, *args)

    assert most_bindings(compiled) == MOST_BINDINGS


@pytest.mark.usefixtures("native")
def test_more_workgroups_than_one_dimension_holds() -> None:
    rows, columns = torch.arange(4099) % 251, torch.arange(4097) % 5
    assert len(rows) * len(columns) > MOST_GROUPS * 256

    check(lambda a, b: a[:, None] + b, rows.to(torch.uint8), columns.to(torch.uint8))


@pytest.mark.usefixtures("native")
def test_long_work_is_split_within_the_loop_budget() -> None:
    def model(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows = x.view(-1, 4)
        histogram = torch.zeros(9).index_add(0, positions(rows[:, 0], 9), rows[:, 1].round())
        return rows.sum(0), rows.softmax(0), x.cumsum(0), histogram, rows.t() @ rows

    compiled = check(model, torch.rand(4 * 70_001))

    assert kinds(compiled).count("scatter") == 2


@pytest.mark.usefixtures("native")
def test_a_long_running_sum_does_not_drift() -> None:
    x = torch.full((20_001, 16), 0.1)
    compiled = sw.compile(lambda x: x.cumsum(0), [x], target="webgpu")

    torch.testing.assert_close(compiled(x), x.cumsum(0), rtol=4e-7, atol=0)


def test_a_loop_that_the_device_would_cut_short_is_refused(
    native: adapter.WebGpuDevice, monkeypatch: pytest.MonkeyPatch
) -> None:
    def count(x: torch.Tensor) -> torch.Tensor:
        return torch.zeros(2).index_add(0, (x > 0).long(), x)

    def compiled() -> sw.Compiled:
        shapes = [{0: torch.export.Dim("length")}]
        return sw.compile(count, [torch.ones(5)], target="webgpu", dynamic_shapes=shapes)

    within, beyond = torch.ones(adapter.LOOP_BUDGET - 20), torch.ones(70_000)
    assert_close(compiled()(within), count(within))
    if native.cuts_loops_short:
        with pytest.raises(sw.UnsupportedError, match=r"may loop 70,\d+ times"):
            compiled()(beyond)
    # The device's own word on it is true: unchecked, the answer is wrong exactly if it says so.
    monkeypatch.setattr(webgpu, "LOOP_BUDGET", 1 << 30)
    assert torch.equal(compiled()(beyond), count(beyond)) != native.cuts_loops_short


def test_a_dynamic_tensor_larger_than_the_device_binds_is_refused(
    native: adapter.WebGpuDevice, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(native, "most_bytes", 4096)
    shapes = [{0: torch.export.Dim("length")}]
    compiled = check(lambda x: x + 1, torch.ones(1024), dynamic_shapes=shapes)

    with pytest.raises(sw.UnsupportedError, match=r"4,100 bytes, but .* only 4,096"):
        compiled(torch.ones(1025))
    assert_close(compiled(torch.ones(7)), torch.full((7,), 2.0))


def test_more_elements_than_32_bits_index_are_refused() -> None:
    with pytest.raises(sw.Error, match=r"4,?294,?967,?296"):
        sw.compile(lambda x: x[:, None] * x, [torch.ones(1 << 16)], target="webgpu")


@pytest.mark.usefixtures("native")
def test_a_position_that_passes_32_bits_on_the_way_is_refused() -> None:
    def model(x: torch.Tensor) -> torch.Tensor:
        return x[x.shape[0] ** 2 % 7] + 1

    compiled = check(model, torch.randn(9), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])

    with pytest.raises(sw.Error, match=r"4,?900,?000,?000"):
        compiled(torch.randn(70_000))
