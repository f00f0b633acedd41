"""Recurrent layers, `while_loop` and `scan`, which all become the loop op."""

import signal
from unittest import mock

import pytest
import torch
from oracle import agrees, assert_close, assert_same_bits, check
from simulation.device import Simulated
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import stridewise as sw
from stridewise.runtime.cpu.pool import Pool
from stridewise.runtime.executable import Repeat

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def loops(compiled: sw.Compiled) -> list[Repeat]:
    return [part.run for part in compiled.executable.walk() if isinstance(part.run, Repeat)]


def native_calls(compiled: sw.Compiled, *args) -> int:
    with (
        mock.patch.object(Pool, "run", autospec=True, side_effect=Pool.run) as run,
        mock.patch.object(Pool, "perform", autospec=True, side_effect=Pool.perform) as perform,
    ):
        compiled(*args)
    return run.call_count + perform.call_count


def test_one_build_of_an_lstm_serves_every_length_and_batch(tmp_path) -> None:
    model = nn.LSTM(5, 11, 2, bidirectional=True, batch_first=True, proj_size=7)

    def arguments(batch: int, steps: int):
        return torch.randn(batch, steps, 5), (torch.randn(4, batch, 7), torch.randn(4, batch, 11))

    batch = Dim("batch")
    shapes = {0: batch, 1: Dim("steps")}, ({1: batch}, {1: batch})
    compiled = check(model, *arguments(3, 2), dynamic_shapes=shapes)
    for sizes in (1, 1), (1, 30), (9, 5):
        agrees(compiled, model, *(args := arguments(*sizes)))
    compiled.save(tmp_path / "lstm.sw")

    assert len(loops(compiled)) == 4
    assert native_calls(compiled, *args) == 1
    assert_same_bits(sw.load(tmp_path / "lstm.sw")(*args), compiled(*args))
    assert_close(sw.interpret(compiled.portable.unpacked(), *args), compiled(*args))


def test_the_other_layers_and_options() -> None:
    layers = [
        nn.GRU(4, 9, 2, bias=False),
        nn.RNN(4, 3, nonlinearity="relu", bidirectional=True),
        nn.RNN(4, 1, dtype=torch.float64),
        nn.LSTM(4, 2, bias=False),
    ]

    def model(x, h):
        return layers[0](x, h), layers[1](x[:, 0]), layers[2](x.double()), layers[3](x[:1])

    x = torch.randn(6, 2, 4)
    x[3, 1, 0] = torch.nan
    compiled = check(model, x, torch.randn(2, 2, 9))

    assert len(loops(compiled)) == 5  # A single step is no loop.


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"compute": "int8"}])
def test_recurrent_weights_are_rounded(options, tmp_path) -> None:
    model, x = nn.GRU(64, 64), torch.randn(5, 2, 64)
    compiled = sw.compile(model, (x,), strict=True, calibration=[(x,)], **options)
    compiled.save(tmp_path / "gru.sw")

    assert [layer.weight for layer in compiled.report.layers] == ["weight_ih_l0", "weight_hh_l0"]
    assert compiled.report.weight_bytes < 0.4 * sum(p.nbytes for p in model.parameters())
    assert_close(compiled(x), model(x), tolerance=0.05)
    assert_same_bits(sw.load(tmp_path / "gru.sw")(x), compiled(x))


class Nested(nn.Module):
    """A scan, whose body holds a loop, whose body holds a branch."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, xs, weights):
        def halved(v):
            return (torch.cond(v.sum() > 0, lambda v: v / 2, lambda v: v / -3, (v,)),)

        def step(state, row):
            a, b = state
            (small,) = torch.while_loop(lambda v: v.abs().max() > 1, halved, (row[0] * row[1],))
            return (b.clone(), self.linear(a) + small), (small.sum(), a * xs.shape[0])

        return scan(step, (xs[0].clone(), weights[0].clone()), (xs, weights), reverse=True)


def test_nested_loops_and_branches_are_one_native_call() -> None:
    model, steps = Nested(), Dim("steps", min=2)
    args = torch.randn(5, 4) * 9, torch.randn(5, 4)
    compiled = check(model, *args, dynamic_shapes=({0: steps}, {0: steps}), check=False)

    assert native_calls(compiled, *args) == 1


def test_any_byte_but_zero_takes_the_first_branch() -> None:
    def model(flag, x):
        return torch.cond(flag, torch.neg, torch.abs, (x,))

    compiled = sw.compile(model, (torch.tensor(True), torch.ones(2)), check=False)
    two = torch.tensor(2, dtype=torch.uint8).view(torch.bool)

    assert compiled(two, torch.ones(2)).tolist() == [-1, -1]


def running_sums(x, limit):
    def body(i, total, sums):
        total = total + x[i.view(1)]
        return i + 1, total, sums.index_put((i.view(1),), total)

    start = torch.zeros((), dtype=torch.int64), torch.zeros_like(x[:1]), torch.zeros_like(x)
    return torch.while_loop(lambda i, *_: i < limit, body, start)


def test_a_while_loop_updates_its_state_in_place_and_stops_at_an_error() -> None:
    x = torch.randn(8, 3)
    compiled = sw.compile(running_sums, (x, torch.tensor(3)), strict=True, check=False)

    for limit in 0, 1, 8:
        sums = torch.cat([x.cumsum(0)[:limit], torch.zeros(8 - limit, 3)])
        expected = torch.tensor(limit), x[:limit].sum(0, keepdim=True), sums
        assert_close(compiled(x, torch.tensor(limit)), expected)
    assert loops(compiled)[0].body.updates_in_place(3)
    with pytest.raises(IndexError):
        compiled(x, torch.tensor(1 << 62))


def test_a_signal_ends_an_endless_loop() -> None:
    text = """func.func @main(%x: tensor<i1>) -> tensor<i1> {
      %y = scf.while (%a = %x) : (tensor<i1>) -> tensor<i1> {
        %goes_on = tensor.extract %a[] : tensor<i1>
        scf.condition(%goes_on) %a : tensor<i1>
      } do {
      ^bb0(%b: tensor<i1>):
        scf.yield %b : tensor<i1>
      }
      return %y : tensor<i1>
    }"""
    compiled = sw.compile(sw.parse(text))
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            compiled(torch.tensor(True))
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert not compiled(torch.tensor(False))


def test_python_drives_a_loop_that_holds_a_fallback() -> None:
    def model(x):
        def body(i, v):
            return i + 1, v + v[v > 1].sum()

        return torch.while_loop(lambda i, v: i < 3, body, (torch.tensor(0), x))

    x = torch.tensor([0.0, -2, 1.5, -9])
    with pytest.warns(UserWarning, match="aten.index"):
        compiled = sw.compile(model, (x,), check=False)

    assert len(loops(compiled)) == 1
    assert_close(compiled(x), (torch.tensor(3), torch.tensor([23.5, 21.5, 25, 14.5])))


def test_a_loops_integers_are_narrowed() -> None:
    args = torch.randn(4, 3), torch.tensor(4)
    simulated = Simulated(running_sums, args, "webgpu", check=False)

    assert_close(simulated.compiled(*args)[2], args[0].cumsum(0))


def test_a_gpu_repeats_a_long_loop_and_unrolls_a_short_one() -> None:
    long, short = nn.RNN(2, 3, bidirectional=True), nn.GRU(6, 2)
    x = torch.randn(33, 1, 2)
    simulated = Simulated(lambda x: short(long(x)[0][-3:]), (x,), "cuda:sm_80", check=False)

    assert len(loops(simulated.compiled)) == 2
    assert_close(*simulated.answers(x))
