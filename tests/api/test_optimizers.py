"""Compiled steps of `torch.optim`, and other elementwise updates of arguments."""

import copy

import pytest
import torch
from oracle import assert_close, compile_strictly
from torch import nn, randn

import stridewise as sw


def schedules(build: sw.Compiled) -> list[str]:
    return [kernel.schedule for kernel in build.report.kernels if "updates" in kernel.schedule]


@pytest.mark.parametrize(
    ("make", "updated"),
    [
        (lambda ps: torch.optim.AdamW(ps, lr=0.1), 3),
        (lambda ps: torch.optim.Adam(ps, lr=0.1, weight_decay=0.1, amsgrad=True, foreach=True), 4),
        (lambda ps: torch.optim.SGD(ps, lr=0.1), 1),
    ],
    ids=["AdamW", "Adam", "SGD"],
)
def test_a_step_is_one_pass_that_compiles_once_under_a_scheduler(make, updated, builds) -> None:
    images = randn(5, 6, 3, 3).contiguous(memory_format=torch.channels_last)
    ours = nn.ParameterList([randn(70, 61), images])
    theirs = copy.deepcopy(ours)
    optimizers = make(ours), make(theirs)
    # The first rate is zero, as in a warm-up, and one row never has a gradient.
    schedulers = [torch.optim.lr_scheduler.LambdaLR(x, lambda n: n / 4) for x in optimizers]
    steps = torch.compile(optimizers[0].step, backend="stridewise", options={"strict": True})
    for _ in range(4):
        for x, y in zip(ours, theirs):
            x.grad = torch.randn_like(x).index_fill_(0, torch.tensor(1), 0)
            y.grad = x.grad.clone()
        for step in steps, optimizers[1].step, *(x.step for x in schedulers):
            step()
        assert_close([*ours], [*theirs])

    assert_close(*(x.state_dict()["state"] for x in optimizers))
    (build,) = builds
    assert [x.split()[-1] for x in schedules(build)] == [str(updated)] * 2 * (updated > 1)
    assert len(build.executable.parts[0].run.plan.in_place) == len(build.signature.writes)


def test_a_cycle_of_momentums_compiles_once_more(builds) -> None:
    ours = nn.Parameter(randn(40))
    theirs = copy.deepcopy(ours)
    optimizers = [torch.optim.AdamW([x]) for x in (ours, theirs)]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(x, 0.1, 10) for x in optimizers]
    compiled = torch.compile(optimizers[0].step, backend="stridewise", options={"strict": True})
    for _ in range(4):
        ours.grad = theirs.grad = randn(40)
        for step in compiled, optimizers[1].step, *(x.step for x in schedulers):
            step()
    assert_close(ours, theirs)
    assert len(builds) == 2


@pytest.mark.usefixtures("builds")
def test_foreach_ops_take_numbers_and_keywords() -> None:
    def update(xs, ys):
        sums = torch._foreach_addcmul(xs, ys, ys, scalars=[1.0, 2.0])
        torch._foreach_maximum_(sums, 0.5)
        products = torch._foreach_mul(xs, other=ys)
        torch._foreach_maximum_(products, ys)
        return sums, products, torch._foreach_pow(xs, exponent=2)

    xs, ys = ([randn(9), randn(5)] for _ in range(2))
    with pytest.warns(match="foreach"):
        assert_close(torch.compile(update, backend="stridewise")(xs, ys), update(xs, ys))


@pytest.mark.usefixtures("builds")
def test_writes_to_an_f64_scalar_are_kept() -> None:
    def update(total, x, shift):
        total.add_(x.sum())
        total.mul_(2)
        return x + shift.item()

    compiled, total = compile_strictly(update), torch.tensor(1.0, dtype=torch.float64)
    for shift, expected in (1.0, 8.0), (5.0, 22.0):
        assert compiled(total, torch.ones(3), total.new_tensor(shift))[0] == 1 + shift
        assert total == expected


def test_updates_read_their_operands_as_they_were() -> None:
    def exchange(a, b, c, d, e):
        old, total = a.clone(), d.sum()
        a.copy_(b)
        b.copy_(old + 1)
        c.add_(c.flip(0))
        d.mul_(2)
        e.add_(d.roll(1) + total)
        return d.cumsum(0) + old

    arguments = [randn(9001) for _ in range(5)]
    compiled = sw.compile(exchange, arguments, strict=True, threads=2)
    theirs = copy.deepcopy(arguments)
    assert_close((compiled(*arguments), arguments), (exchange(*theirs), theirs))
    assert compiled.executable.updates_in_place(3)


@pytest.mark.usefixtures("builds")
def test_an_update_of_a_slice_or_of_a_saved_tensor() -> None:
    halve = compile_strictly(lambda x: x.mul_(0.5))
    whole = randn(6, 40)
    expected = whole.clone()
    for _ in range(2):  # The first call is checked on a copy.
        halve(whole[:, ::2])
        expected[:, ::2] *= 0.5
    assert_close(whole, expected)

    for _ in range(2):
        loss = (randn(6, 40, requires_grad=True) * whole).sum()
        halve(whole)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
