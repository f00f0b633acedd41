"""Writes, aliases and layouts: what a caller can see of memory is what eager would leave there."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, check

import stridewise as sw

Views = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]


def same_effect(compiled: Any, function: Any, views: Views) -> None:
    """Call both on `views` of equal storages, and compare the results and the whole storages."""
    ours, theirs = (torch.arange(96.0).sin() for _ in range(2))
    assert_close(compiled(*views(ours)), function(*views(theirs)))
    assert_close(ours, theirs)


def private_write(x: torch.Tensor) -> torch.Tensor:
    return (x * 2).add_(1).relu_()


def write_through_a_view(x: torch.Tensor) -> Any:
    y = x * 2
    before, row = y + 0, y[1]
    y.t()[::2].mul_(3)
    return before, row + 1, y


def write_to_a_diagonal_and_pieces(x: torch.Tensor) -> torch.Tensor:
    x.diagonal(1).zero_()
    x.chunk(3, 1)[1].neg_()
    x.unbind()[2][1:] = 7
    x.view(2, 12)[1, ::5] += 1
    return x.sum(0)


def write_by_index_and_mask(x: torch.Tensor) -> None:
    x[x > 0.5] = 0
    x[torch.tensor([3, -4]), torch.tensor([1, 2])] += 10
    x[:, torch.tensor([True, False] * 3)] = -1.0


def write_to_out(x: torch.Tensor) -> torch.Tensor:
    torch.mul(x[0], 2, out=x[3])
    return x.amax(1)


def write_through_a_reshape(x: torch.Tensor) -> torch.Tensor:
    x.reshape(-1)[::7] = 5  # A view or a copy, as the strides decide.
    return x + 1


def write_after_a_private_transpose(x: torch.Tensor) -> torch.Tensor:
    return (x + 1).t_().unsqueeze_(0).add_(x[0, :4])


def shift_through_copies(x: torch.Tensor) -> torch.Tensor:
    x[1:] = x[:-1].clone()
    x[:, :-1] = x[:, 1:] * 1
    x.copy_(x.flip(0).roll(1, 1))
    x[:, :4] = x[:, :4].t().clone()
    return x.cumsum(1)


def write_through_another_dtype(x: torch.Tensor) -> Any:
    before = x.view(torch.int32) & 0xFF
    x.view(torch.int32)[::2] ^= -(2**31)
    return before, x + 1


def write_to_copies_of_an_expanded_tensor(x: torch.Tensor) -> Any:
    spread, rows = x[0].expand(4, 6), torch.tensor([2, 0])
    return (
        spread.clone().add_(x),
        spread.index_put((rows,), x[:2]),
        spread.scatter(0, rows[:, None], 5.0),
        spread.select_scatter(x[3], 0, 1),
    )


LAYOUTS: dict[str, Views] = {
    "plain": lambda s: (s[:24].view(4, 6),),
    "offset": lambda s: (s[5:29].view(4, 6),),
    "transposed": lambda s: (s[:24].view(6, 4).t(),),
    "stepped": lambda s: (s.view(8, 12)[::2, 1::2],),
}


@pytest.mark.parametrize(
    "function",
    [
        private_write,
        write_through_a_view,
        write_by_index_and_mask,
        write_to_out,
        shift_through_copies,
        write_through_another_dtype,
        write_to_copies_of_an_expanded_tensor,
        write_through_a_reshape,
        write_after_a_private_transpose,
    ],
)
def test_writes_reach_the_same_memory_in_every_layout(function: Any) -> None:
    compiled = sw.compile(function, (torch.randn(4, 6),), strict=True)
    for views in LAYOUTS.values():
        same_effect(compiled, function, views)


def test_a_write_after_contiguous_reaches_only_a_contiguous_argument() -> None:
    def function(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous().add_(1) * 2

    compiled = sw.compile(function, (torch.randn(8, 12),), strict=True)
    same_effect(compiled, function, lambda x: (x.view(8, 12),))
    same_effect(compiled, function, lambda x: (x.view(12, 8).t(),))


def test_a_write_to_a_reshape_is_seen_by_its_source_and_needs_no_second_trace_if_not() -> None:
    def unseen(x: torch.Tensor) -> torch.Tensor:
        return F.dropout((x * 2).flatten().add_(1), training=False, inplace=True)

    def seen(x: torch.Tensor) -> torch.Tensor:
        y = x * 2
        return y.flatten().add_(1).sum() + y

    for function, needs_second_trace in ((unseen, False), (seen, True)):
        original = torch.export.ExportedProgram.run_decompositions
        with mock.patch.object(
            torch.export.ExportedProgram, "run_decompositions", autospec=True, side_effect=original
        ) as second_trace:
            check(function, torch.randn(3, 4))
        assert second_trace.called == needs_second_trace


def test_writes_through_each_kind_of_view() -> None:
    function = write_to_a_diagonal_and_pieces
    same_effect(
        sw.compile(function, (torch.randn(4, 6),), strict=True), function, LAYOUTS["offset"]
    )


@pytest.mark.parametrize(
    ("target", "operand"),
    [(torch.float16, torch.float32), (torch.float32, torch.float64), (torch.int8, torch.int64)],
)
def test_a_write_computes_in_the_promoted_type(target: torch.dtype, operand: torch.dtype) -> None:
    def function(x: torch.Tensor, y: torch.Tensor) -> Any:
        return x.clone().add_(y), x.clone().remainder_(y), x.clone().lt_(y)

    x, y = (torch.randn(500) * 50).to(target), (torch.rand(500, dtype=torch.float64) * 900 + 1)
    arguments = x, y.to(operand)
    assert_close(sw.compile(function, arguments)(*arguments), function(*arguments), tolerance=0)


def write_then_read(a: torch.Tensor, b: torch.Tensor) -> Any:
    before = b * 1
    a.add_(1)
    b.mul_(2)
    return before, a + b


OVERLAPS: dict[str, Views] = {
    "apart": lambda s: (s[:12].view(3, 4), s[12:24].view(3, 4)),
    "identical": lambda s: (s[:12].view(3, 4),) * 2,
    "shifted": lambda s: (s[7:19].view(3, 4), s[2:14].view(3, 4)),
    "transposed": lambda s: (s[:12].view(3, 4), s[:12].view(4, 3).t()),
    "interleaved": lambda s: (s[:24:2].view(3, 4), s[1:24:2].view(3, 4)),
}


@pytest.mark.parametrize("example", ["apart", "identical"])
def test_arguments_that_overlap_see_each_others_writes(example: str) -> None:
    compiled = sw.compile(write_then_read, OVERLAPS[example](torch.randn(96)), strict=True)
    for views in OVERLAPS.values():
        same_effect(compiled, write_then_read, views)


def test_overlapping_arrays_and_keywords_in_the_interpreter() -> None:
    program = sw.capture(write_then_read, (), {"a": torch.randn(8), "b": torch.randn(8)})
    ours, theirs = np.arange(10, dtype=np.float32), torch.arange(10.0)

    results = sw.interpret(program, b=ours[2:], a=ours[:8])

    expected = write_then_read(theirs[:8], theirs[2:])
    assert_close([torch.from_numpy(x) for x in (*results, ours)], [*expected, theirs])


def test_overlapping_arguments_never_get_weights_newer_than_the_snapshot() -> None:
    layer = torch.nn.Linear(4, 4)
    compiled = sw.compile(lambda a, b: layer(a.add_(1) + b), (torch.randn(4), torch.randn(4)))
    torch.nn.init.zeros_(layer.weight)
    x = torch.randn(4)
    with pytest.raises(sw.InputError, match="changed since it was compiled"):
        compiled(x, x)


def test_writes_that_eager_refuses() -> None:
    compiled = sw.compile(write_then_read, (torch.randn(3, 4), torch.randn(3, 4)))
    with pytest.raises(sw.InputError, match="'a', which is read-only or expanded"):
        compiled(torch.randn(4).expand(3, 4), torch.randn(3, 4))


def test_reshaping_an_argument_in_place_is_refused() -> None:
    with pytest.raises(sw.UnsupportedError, match="shape or strides of an input"):
        sw.compile(lambda x: x.t_() + 1, (torch.randn(3, 3),))


def test_results_that_are_views_of_an_argument_share_its_memory() -> None:
    def function(x: torch.Tensor) -> Any:
        x.add_(1)
        return x, x.t()[1:, ::2], x.split(2)[1].unsqueeze(0).expand(2, 2, 6), x.clone(), x[0] + 0

    compiled = sw.compile(function, (torch.randn(4, 6),), strict=True)
    for views in LAYOUTS.values():
        ours, theirs = (views(torch.arange(96.0))[0] for _ in range(2))
        actual, expected = compiled(ours), function(theirs)
        ours.neg_(), theirs.neg_()

        assert actual[0] is ours
        assert_close(actual, expected)


def test_a_copy_of_an_argument_is_the_callers_own_beside_a_fallback() -> None:
    x = torch.randn(5)
    with pytest.warns(UserWarning, match="lgamma"):
        compiled = sw.compile(lambda x: (x.clone(), y := x.lgamma(), y.clone()), (x,))
    assert len({y.data_ptr() for y in (x, *compiled(x))}) == 4


def windows(x: torch.Tensor) -> Any:
    return x.as_strided((3, 2), (2, 5)) + 0, x.as_strided((4,), (3,), 2) + 0


def strides_of_intermediates(x: torch.Tensor) -> Any:
    y = x * 2
    y.as_strided((3,), (7,), 1).zero_()
    return y[1:].as_strided((2, 3), (1, 4)), x.t().exp().as_strided((5,), (2,)), y


@pytest.mark.parametrize("function", [windows, strides_of_intermediates])
@pytest.mark.parametrize("example", ["plain", "stepped"])
def test_as_strided_reads_the_storage_that_eager_would(function: Any, example: str) -> None:
    arguments = (torch.randn(4, 6),) if example == "plain" else LAYOUTS[example](torch.randn(96))
    compiled = sw.compile(function, arguments, strict=True)
    for views in LAYOUTS.values():
        same_effect(compiled, function, views)


def test_as_strided_at_any_size() -> None:
    def function(x: torch.Tensor) -> torch.Tensor:
        return (x * 2).as_strided((x.shape[0] - 1, 7), (4, 1))

    rows = {0: torch.export.Dim("rows", min=3)}
    compiled = sw.compile(function, (torch.randn(4, 6).t(),), dynamic_shapes=(rows,), strict=True)
    for x in (torch.randn(3, 4), torch.randn(9, 4), torch.randn(4, 5).t()):
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, torch.nn.InstanceNorm2d])
def test_running_statistics_are_updated_in_the_module(norm: Any) -> None:
    ours, theirs = (norm(3, track_running_stats=True).train() for _ in range(2))
    compiled = sw.compile(ours, (torch.randn(2, 3, 4, 5),), strict=True)
    for _ in range(2):
        x = torch.randn(2, 3, 4, 5) + 2
        assert_close(compiled(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


class Counter(torch.nn.Module):
    def __init__(self, is_buffer: bool = True) -> None:
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 3), persistent=False)
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))
        self.total = torch.nn.Buffer(torch.zeros(3)) if is_buffer else torch.zeros(3)

    def forward(self, x: torch.Tensor) -> Any:
        self.cache.index_copy_(0, self.position, x[None])
        self.position += 1
        before, self.total = self.total, self.total + x
        return before, self.total, self.cache.sum(0)


def test_buffers_that_are_written_or_assigned_carry_over_between_calls() -> None:
    ours, theirs = Counter(), Counter()
    compiled = sw.compile(ours, (torch.randn(3),), strict=True)
    steps = torch.randn(3, 3)

    assert_close([compiled(x) for x in steps], [theirs(x) for x in steps])
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


def test_state_that_would_be_lost_is_refused() -> None:
    with pytest.raises(sw.UnsupportedError, match="reads 'total' and assigns to it"):
        sw.compile(Counter(is_buffer=False), (torch.randn(3),))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 1, 4), (1, 1)], ids=str)
def test_empty_and_zero_dimensional_tensors(shape: tuple[int, ...]) -> None:
    def function(x: torch.Tensor) -> Any:
        return (
            (x.sum(), x.prod(-1), x.mean(0), x.cumsum(-1), x.softmax(0), x.flip(0), x.roll(1)),
            (*x.sort(), *x.cummax(0), x.logsumexp(0), x.any(), torch.stack([x, x], -1)),
            x.index_add(0, torch.zeros(0, dtype=torch.long), x[:0]) if shape else x.clone(),
            x.scatter(-1, torch.zeros(shape, dtype=torch.long), 2.0),
            x.masked_scatter(x > 0, torch.ones(4)),
        )

    check(function, torch.randn(shape))


def test_channels_last_and_expanded_arguments() -> None:
    def function(x: torch.Tensor, weight: torch.Tensor) -> Any:
        y = F.conv2d(x, weight, padding=1)
        return F.max_pool2d(y, 2, return_indices=True), y.flatten(1), x.sort(1)[0]

    last = torch.randn(2, 3, 6, 5).contiguous(memory_format=torch.channels_last)
    expanded, weight = torch.randn(1, 3, 1, 5).expand(2, 3, 6, 5), torch.randn(4, 3, 3, 3)
    for example in (last, expanded):
        compiled = sw.compile(function, (example, weight), strict=True)
        assert_close(compiled(last, weight), function(last, weight))
        assert_close(compiled(expanded, weight)[1:], function(expanded, weight)[1:])
