"""Views, products, pools, gathers and scatters: right, and made of TOSA's ops for them."""

import math

import pytest
import torch
import torch.nn.functional as F

import stridewise as sw
from tosa.trial import ops


def test_views_that_do_not_overlap_need_no_gather(check) -> None:
    def model(x):
        heads = x.view(4, 6, 2, 5).permute(2, 0, 3, 1)
        return (
            x[1:, ::2, 3:9:3],
            x.flip(0, 2),
            heads.reshape(2, 20, 6),
            x[2, :, None].expand(6, 3, 10).reshape(18, 10),
            x.repeat(2, 1, 2),
            x.diagonal(1, 0, 1),
            F.pad(x, (2, -1, 0, 3), value=1.5),
            torch.stack([x[0], x[3] * 2, torch.ones(6, 10)], 1),
            x.select_scatter(x[0, :4], 1, 2),
            x[3, 5, 9],
        )

    assert not {"gather", "select"} & set(ops(check(model, torch.randn(4, 6, 10))))


def test_any_other_view_is_a_gather(check) -> None:
    def model(x):
        return (
            x.unfold(2, 4, 3),
            x.roll(3, 2),
            x.transpose(0, 2).flatten()[5:100].view(5, 19),
            F.unfold(x[None], 3, padding=1, stride=2),
            F.pad(x, (2, 3), mode="reflect"),
            F.interpolate(x[None], (7, 13), mode="bilinear"),
            (x > 0).roll(1, 1).tril(),
        )

    check(model, torch.randn(4, 6, 10))


def test_ranks_and_lists_beyond_the_level(check) -> None:
    def model(x, y, row):
        crossed = x.permute(7, 5, 3, 1, 6, 4, 2, 0) * y
        return (
            crossed,
            crossed.sum((1, 3, 5)),
            torch.cat([v * i for i, v in enumerate(row.view(70, 1))]),
        )

    check(model, torch.randn([2] * 8), torch.randn([2, 1] * 4), torch.arange(70, dtype=torch.int16))


def test_every_contraction_is_one_matmul(check) -> None:
    def model(a, b, v, bytes_):
        words = bytes_.int()
        return (
            a @ b.mT,
            torch.einsum("bik,bjk->jbi", a, b),
            F.linear(a, b[0]),
            a[1] @ v,
            v @ b.mT,
            (words * 2**20) @ words.T,
        )

    bytes_ = torch.randint(-128, 128, (4, 9), dtype=torch.int8)
    compiled = check(model, torch.randn(2, 3, 5), torch.randn(2, 4, 5), torch.randn(5), bytes_)
    assert [kernel.kind for kernel in compiled.report.kernels].count("gemm") == 5


CONVOLUTIONS = {
    "conv2d": [
        (F.conv2d, (2, 3, 9, 8), (4, 3, 3, 2), {"stride": (2, 3), "padding": (1, 0)}),
        (F.conv2d, (1, 2, 11, 11), (3, 2, 3, 3), {"stride": 2, "dilation": 3, "padding": 2}),
        (F.conv2d, (1, 2, 5, 5), (3, 2, 2, 2), {"padding": 3}),
        (F.conv2d, (1, 3, 8, 8), (5, 3, 4, 4), {"stride": 4}),
        (F.conv1d, (2, 3, 10), (4, 3, 4), {"padding": "same"}),
        (F.conv2d, (1, 6, 6, 6), (4, 3, 3, 3), {"groups": 2}),
        (F.conv_transpose2d, (2, 3, 5, 4), (3, 2, 4, 4), {"stride": 2, "padding": 1}),
    ],
    "depthwise_conv2d": [
        (F.conv2d, (2, 3, 7, 7), (6, 1, 3, 3), {"groups": 3, "padding": 1, "stride": 2}),
        (F.conv1d, (1, 4, 9), (4, 1, 3), {"groups": 4, "dilation": 2}),
    ],
    "conv3d": [(F.conv3d, (1, 2, 5, 6, 7), (3, 2, 2, 3, 3), {"stride": (1, 2, 2), "padding": 1})],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("op", CONVOLUTIONS)
def test_convolutions(check, op) -> None:
    cases = CONVOLUTIONS[op]

    def model(pairs):
        return [f(x, w, **settings) for (f, _, _, settings), (x, w) in zip(cases, pairs)]

    made = ops(check(model, [(torch.randn(x), torch.randn(w)) for _, x, w, _ in cases]))
    assert made[op] >= len(cases) and not made["matmul"]


def test_a_network_stays_channels_last_in_whichever_form_it_is_written(check) -> None:
    layers = [torch.nn.Conv2d(3, 4, 3, 2, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU()]
    layers += [torch.nn.MaxPool2d(3, 2, 1), torch.nn.Conv2d(4, 5, 3, 1, 1), torch.nn.ReLU6()]
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(2, 3, 12, 12)

    made = ops(check(model, x))

    assert [made[op] for op in ("conv2d", "max_pool2d", "clamp", "transpose", "pad")] == [
        2,
        1,
        3,
        2,
        0,
    ]
    generic = sw.parse(str(sw.morph(sw.capture(model, (x,)), to="generic")))
    assert ops(sw.compile(generic, target="tosa"))["conv2d"] == 2


def test_pools(check) -> None:
    def model(x, trip_count):
        return (
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 2),
            F.max_pool2d(x, 2, 1, dilation=2),
            *F.max_pool2d(x, (2, 3), padding=1, return_indices=True),
            F.max_pool1d(x[0], 3, 1, 1),
            F.max_pool3d(trip_count, 3, 2, 1),
            F.avg_pool3d(trip_count, 2, 1, 1),
            F.avg_pool2d(trip_count[0], 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(trip_count[0], (3, 4)),
        )

    x = torch.randn(2, 3, 8, 7)
    x[0, 0, 3, 3], x[1, 1] = math.nan, -math.inf
    check(model, x, torch.randn(1, 2, 4, 5, 6))


def test_gathers_scatters_and_scans(check) -> None:
    def model(x, rows, index, updates):
        return (
            x[rows],
            x[rows[:, None], rows - 1],
            x.gather(1, index),
            x.index_put((rows,), updates),
            x.scatter_add(1, index, x),
            x.scatter_reduce(1, index, x, "amax", include_self=False),
            x.cumsum(1),
            x.cumprod(0),
            *x.cummin(1),
            x.argmax(1),
        )

    rows, index = torch.tensor([4, -1, 0, 2]), torch.randint(0, 3, (5, 7))
    check(model, torch.randn(5, 7), rows, index, torch.randn(4, 7))


def test_a_reduction_that_runs_in_order_is_unrolled(check) -> None:
    program = sw.parse("""
      func.func @main(%x: tensor<3x5xf32>, %start: tensor<3xf32>) -> tensor<3xf32> {
        %y = linalg.reduce ins(%x : tensor<3x5xf32>) outs(%start : tensor<3xf32>) dimensions = [1]
          (%term: f32, %total: f32) {
            %0 = arith.subf %term, %total : f32
            linalg.yield %0 : f32
          }
        return %y : tensor<3xf32>
      }""")
    x, start = torch.randn(3, 5), torch.randn(3)
    expected = x @ torch.tensor([1.0, -1, 1, -1, 1]) - start
    torch.testing.assert_close(sw.compile(program, target="tosa")(x, start), expected)
