"""One compilation for every size."""

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGETS, agrees, assert_close, check
from torch import nn, randn
from torch.export import Dim

import stridewise as sw


def image_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ConvTranspose2d(32, 8, 3, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    ).eval()


def text_model() -> nn.Module:
    layer = nn.TransformerEncoderLayer(24, 2, 40, dropout=0, batch_first=True)
    return nn.Sequential(nn.Linear(10, 24), layer)


IMAGES = [(2, 3, 20, 23), (5, 3, 33, 9), (3, 3, 64, 64), (4, 3, 11, 150)]
TEXTS = [(2, 9, 10), (5, 2, 10), (3, 300, 10), (17, 16, 10)]


@pytest.mark.parametrize("target", TARGETS)
def test_batch_and_image_size(target: str) -> None:
    model, sizes = image_model(), {0: Dim("n"), 2: Dim("h", max=200), 3: Dim("w", max=200)}
    compiled = check(model, randn(IMAGES[0]), dynamic_shapes=[sizes], target=target)
    for shape in [*IMAGES[1:], (1, 3, 9, 9), (2, 3, 4, 3), (1, 3, 1, 1)]:
        agrees(compiled, model, randn(shape))


@pytest.mark.parametrize("target", TARGETS)
def test_batch_and_length(target: str) -> None:
    model, sizes = text_model(), {0: Dim("batch"), 1: Dim("length")}
    compiled = check(model, randn(TEXTS[0]), dynamic_shapes=[sizes], target=target)
    for shape in [*TEXTS[1:], (1, 1, 10), (0, 5, 10), (2, 0, 10)]:
        agrees(compiled, model, randn(shape))


def test_every_size_of_a_product() -> None:
    m, n, k = torch.export.dims("m", "n", "k")

    def model(x, y):
        return x @ y

    compiled = check(model, randn(4, 5), randn(5, 6), dynamic_shapes=[(m, k), (k, n)])
    for rows, columns, depth in ((1, 1, 1), (9, 70, 5000), (1100, 3, 17), (3, 4, 0), (0, 4, 3)):
        agrees(compiled, model, randn(rows, depth), randn(depth, columns))


@pytest.mark.parametrize(("build", "shapes"), [(image_model, IMAGES), (text_model, TEXTS)])
def test_the_backend_compiles_once(build, shapes, builds: list[sw.Compiled]) -> None:
    model = build()
    fast = torch.compile(model, backend="stridewise", dynamic=True, options={"strict": True})
    with torch.no_grad():
        for x in map(randn, shapes):
            assert_close(fast(x), model(x))
    assert len(builds) == 1


def test_sizes_as_values() -> None:
    def model(x):
        n = x.shape[0]
        return x[n // 2 :] * n**-0.5 + torch.arange(n - n // 2) / n, x.var(0), n + 1

    compiled = check(model, randn(8), dynamic_shapes=[{0: Dim.DYNAMIC}])
    for n in (5, 70):
        agrees(compiled, model, randn(n))


def test_sizes_scaled_by_floats() -> None:
    def model(x):
        return [F.interpolate(x, scale_factor=scale) for scale in (0.5, 1.25, 2.0)]

    compiled = check(model, randn(1, 2, 12), dynamic_shapes=[{2: Dim("n", min=4)}])
    for n in (4, 7, 50):
        agrees(compiled, model, randn(1, 2, n))
    with pytest.raises(sw.UnsupportedError, match="Compute it with integers"):
        check(lambda x: x[: int(x.shape[0] * 0.7)] + 1, randn(12), dynamic_shapes=[[Dim.DYNAMIC]])


def test_an_integer_argument() -> None:
    def model(x, count):
        return x.repeat(count) + count

    compiled = check(model, randn(3), 4, dynamic_shapes=[None, Dim.DYNAMIC])
    agrees(compiled, model, randn(3), 9)
    with pytest.raises(sw.InputError, match="'count' must be an int"):
        compiled(randn(3), 2.0)


def test_memory_follows_the_actual_size() -> None:
    model, arenas = text_model(), []
    compiled = check(model, randn(2, 9, 10), dynamic_shapes=[{0: Dim("batch", max=10**6)}])
    for batch in (100, 1000):
        compiled(randn(batch, 9, 10))
        arenas.append(compiled.report.arena_bytes)
    assert arenas[0] < arenas[1] <= 10 * arenas[0] < 10**7


@pytest.fixture(scope="module")
def related() -> sw.Compiled:
    def model(x, y, z):
        return x + y + z[::2, None]

    n, m = Dim("n", min=2, max=8), Dim("m", min=3)
    shapes = {"x": {0: n, 1: m}, "y": {1: m}, "z": {0: 2 * n}}
    return check(model, randn(4, 5), randn(1, 5), randn(8), dynamic_shapes=shapes)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(9, 5), (1, 5), (18,)], "Dimension 0 of argument 'x' is 9.*from 2 to 8"),
        ([(1, 5), (1, 5), (2,)], "Dimension 0 of argument 'x' is 1.*from 2 to 8"),
        ([(4, 2), (1, 2), (8,)], "Dimension 1 of argument 'x' is 2.*at least 3"),
        ([(4, 5), (1, 6), (8,)], "argument 'y' is 6, but must be 5 to agree with .* argument 'x'"),
        ([(4, 5), (1, 5), (7,)], "argument 'z' is 7, but must be 8"),
        ([(4, 5), (2, 5), (8,)], r"'y' has shape \[2, 5\]"),
    ],
    ids=str,
)
def test_a_size_that_does_not_fit_is_explained(related: sw.Compiled, shapes, message: str) -> None:
    with pytest.raises(sw.InputError, match=message):
        related(*map(randn, shapes))


def test_a_size_may_follow_from_a_later_argument() -> None:
    def model(halves, Whole):
        return halves + Whole[::2]

    compiled = check(model, randn(6), randn(11), dynamic_shapes=[[Dim.AUTO], [Dim.AUTO]])
    agrees(compiled, model, randn(20), randn(40))
    with pytest.raises(sw.InputError, match="'Whole'"):
        compiled(randn(21), randn(40))


def test_a_declared_range_may_have_holes() -> None:
    def model(x):
        return x.view(-1, 3) * 2

    compiled = check(model, randn(12), dynamic_shapes=[{0: Dim("n", min=6, max=99)}])
    agrees(compiled, model, randn(33))
    with pytest.raises(sw.InputError, match=r"sizes where .*s0 = 34: dimension 0 of argument 'x'"):
        compiled(randn(34))


def test_each_size_keeps_its_own_range() -> None:
    def model(x):
        return x * 2

    compiled = check(model, randn(3, 4), dynamic_shapes=[(Dim("a", min=2), Dim("b"))])
    agrees(compiled, model, randn(2, 1))
    agrees(compiled, model, randn(2, 0))
    with pytest.raises(sw.InputError, match=r"is 1.*at least 2"):
        compiled(randn(1, 4))


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1, 9, 10),
        (lambda x: x + 1 if x.shape[0] > 4 else x - 1, 5, 4),
        (lambda x: x + 1 if x.shape[0] > 1 else x - 1, 2, 1),
        (lambda x: x + 1 if x.shape[0] != 1 else x - 1, 2, 1),
        (lambda x: x.squeeze() + 1, 2, 1),
        (lambda x: x[::2].squeeze() + 1, 3, 2),
        (lambda x: x + 1 if x.shape[0] // 2 != 1 else x - 1, 4, 3),
        (lambda x: x + 1 if x.shape[0] * 0.5 > 2 else x - 1, 5, 4),
        (lambda x: x[1] + 1, 2, 1),
        (lambda x: x[:2] + 1, 2, 1),
        (lambda x: x.view(-1, 2), 4, 5),
        (lambda x: F.avg_pool2d(x[None, None], (1, 4)), 8, 3),
    ],
)
def test_what_tracing_assumed_is_checked(model, good: int, bad: int) -> None:
    compiled = check(model, randn(12), dynamic_shapes=[{0: Dim.AUTO}])
    agrees(compiled, model, randn(good))
    with pytest.raises(sw.InputError, match="argument 'x'"):
        compiled(randn(bad))
