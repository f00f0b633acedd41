"""Sizes 0 and 1, which PyTorch's tracing takes to be impossible, and sizes with no bound."""

import io
import os

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGETS, agrees, assert_close, check
from torch import nn, randn
from torch.export import Dim

import stridewise as sw


def served(model, program, sizes=(0, 1, 2, 3), call=sw.interpret):
    """The numbers of rows that `program` takes. For each, eager must give the same."""
    taken = []
    for n in sizes:
        x = randn(n, 3)
        try:
            result = call(program, x)
        except sw.InputError:
            continue
        assert_close(result, model(x))
        taken.append(n)
    return taken


def captured(model, dim=None):
    return sw.capture(model, (randn(7, 3),), dynamic_shapes=[{0: dim or Dim("n")}])


def rows(x):
    return x.shape[0]


def checked(x):
    torch._check(rows(x) > 1)
    return x + 1


def written(x):
    y = x.clone()
    y[1:] = x[:-1]
    return y


def written_through_a_copy(x):
    y = x + 1
    y.T.flatten().zero_()
    return y


def written_copy(x):
    y = x + 1
    return y.sum() + y.T.contiguous().relu_()


def by_size(x):
    return torch.cond(rows(x) > 1, lambda x: x[1] + 1, lambda x: x.sum(0), (x,))


def branch_in_a_cond(x):
    return torch.cond(x.sum() < 1e9, lambda x: x + (1 if rows(x) > 1 else 2), torch.neg, (x,))


def image(x):
    return x[None, None]


LEAST_SERVED = {
    "nothing special": (0, lambda x: (x @ x.T).softmax(0).cumsum(1).sort().values),
    "equal to zero": (1, lambda x: x.new_zeros(3) if rows(x) == 0 else x.mean(0)),
    "truth": (1, lambda x: x.mean(0) if x.numel() else x.new_zeros(3)),
    "truth of a difference": (2, lambda x: x + 1 if rows(x) - 1 and rows(x) else x),
    "int of a test": (2, lambda x: x * int(rows(x) > 1)),
    "sum of tests": (2, lambda x: x * ((rows(x) > 1) + (rows(x) > 0))),
    "membership": (2, lambda x: x if rows(x) in (0, 1) else -x),
    "max": (1, lambda x: x.sum(0) / max(rows(x), 1)),
    "max of three": (2, lambda x: x * max(rows(x), 1, 2)),
    "max that is kept": (0, lambda x: x * max(rows(x), 2)),
    "abs": (1, lambda x: x.sum() + abs(rows(x) - 1)),
    "range": (2, lambda x: sum(x for _ in range(min(rows(x), 2)))),
    "division": (1, lambda x: x.sum() * (1 / rows(x))),
    "division by a difference": (2, lambda x: x.sum() * (6 // (rows(x) * (rows(x) - 1)))),
    "division by a float": (2, lambda x: x.sum() + 1 / (rows(x) - 1.0)),
    "division by a root": (2, lambda x: x.sum() + 1 / (rows(x) - 1) ** 0.5),
    "negative power": (1, lambda x: x.sum() + rows(x) ** -0.5),
    "remainder": (1, lambda x: x.sum() + 1 % (rows(x) + 1)),
    "check": (2, checked),
    "cond": (1, by_size),
    "branch in a cond": (2, branch_in_a_cond),
    "tail": (1, lambda x: torch.cat([x[1:], torch.ones(2, 3)])),
    "last but one": (2, lambda x: x[-2:-1] + 1),
    "steps": (0, lambda x: x[::2] + 1),
    "written slice": (1, written),
    "written through a copy": (2, written_through_a_copy),
    "written copy": (0, written_copy),
    "attention with no features": (
        1,
        lambda x: F.scaled_dot_product_attention(x.T, x.T, torch.eye(3)),
    ),
    "diagonal": (1, lambda x: x.diagonal(2) + 1),
    "narrow": (2, lambda x: x.narrow(0, 1, 1) + 1),
    "unfold": (2, lambda x: x.unfold(0, 2, 1).sum()),
    "ambiguous view": (1, lambda x: x.reshape(rows(x), -1) + 1),
    "topk": (2, lambda x: x.topk(2, 0).values),
    "topk of all": (1, lambda x: x.flatten().topk(2).values),
    "kthvalue": (2, lambda x: x.kthvalue(2, 0).values),
    "amax": (1, lambda x: x.amax(0)),
    "amax across": (0, lambda x: x.amax(1)),
    "argmin": (1, lambda x: x.argmin()),
    "median": (1, lambda x: x.median()),
    "gather": (2, lambda x: x.gather(1, torch.zeros(2, 1, dtype=torch.long))),
    "reflection": (2, lambda x: F.pad(x.T, (1, 1), "reflect")),
    "replication": (1, lambda x: F.pad(x.T, (1, 1), "replicate")),
    "convolution": (2, lambda x: F.conv2d(image(x), torch.ones(1, 1, 2, 2)).sum()),
    "pool": (2, lambda x: F.max_pool2d(image(x), (2, 1), 1).sum()),
    "batch statistics": (2, lambda x: F.batch_norm(x, None, None, training=True) + 0 * x[0]),
    "tensordot": (1, lambda x: torch.tensordot(x, x) + x[0]),
}


@pytest.mark.parametrize("name", LEAST_SERVED)
def test_a_small_size_is_right_or_refused(name):
    least, model = LEAST_SERVED[name]
    taken = served(model, captured(model), (0, 1, 2, 7))
    assert set(taken) >= {n for n in (0, 1, 7) if n >= least}


def test_a_saved_model_refuses_too(tmp_path):
    def model(x):
        return x[1:] / max(rows(x), 1)

    sw.compile(captured(model)).save(tmp_path / "model.sw")
    loaded = sw.load(tmp_path / "model.sw")
    assert served(model, loaded, call=sw.Compiled.__call__) == [1, 2, 3]


def test_the_error_names_the_op_and_the_argument():
    with pytest.raises(sw.InputError, match=r"s0 >= 2 \(for topk\), but s0 = 1: .* argument 'x'"):
        sw.interpret(captured(lambda x: x.topk(2, 0)), randn(1, 3))


def test_a_package_named_like_torch_is_the_users():
    path = torch.__path__[0] + os.path.join("audio", "model.py")
    model = eval(compile("lambda x: x + 1 if x.shape[0] > 1 else x", path, "eval"))
    program = captured(model)
    assert served(model, program) == [2, 3]
    assert program.operations[-1].origin.line == f"{path}:1"


@pytest.mark.parametrize("take", [slice(2, None), slice(None, None, 3)])
def test_a_derived_size_of_one_broadcasts(take):
    def model(x):
        return x[take].reshape(1, -1, 3) * torch.arange(4.0).view(4, 1, 1) * x[take, 0] + x

    compiled = check(model, randn(3, 3), dynamic_shapes=[{0: Dim.AUTO}])
    assert 3 in served(model, compiled, range(8), sw.Compiled.__call__)


def test_a_slice_may_take_all_of_a_table():
    table = randn(9, 9)

    def model(x):
        return table[: rows(x), : rows(x)].reshape(-1).sum() + x

    assert served(model, captured(model, Dim.AUTO), (1, 8, 9, 10)) == [1, 8, 9]


def test_sizes_that_tracing_leaves_unrelated_must_agree():
    def model(x, index, values):
        return x.index_put((index,), values)

    args = randn(5, 3), torch.tensor([1, 3]), randn(2, 3)
    compiled = check(model, *args, dynamic_shapes=[None, {0: Dim.AUTO}, {0: Dim.AUTO}])
    for count in (1, 3):
        with pytest.raises(sw.InputError, match="argument 'values'"):
            compiled(*args[:2], randn(count, 3))


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_an_empty_selection_has_no_maximum():
    compiled = sw.compile(lambda x: x[x > 0].amax(), (randn(9).abs(),))
    assert compiled(torch.arange(9.0)) == 8
    with pytest.raises(sw.InputError):
        compiled(torch.zeros(9))


def test_a_number_past_64_bits_is_refused():
    def model(x, count):
        return x * (count**3 % 1000)

    program = sw.capture(model, (randn(3), 5), dynamic_shapes=[None, Dim.DYNAMIC])
    assert_close(sw.interpret(program, torch.ones(3), 2_000_001), model(torch.ones(3), 2_000_001))
    with pytest.raises(sw.InputError, match="fits 64 bits"):
        sw.interpret(program, torch.ones(3), 3_000_001)


@pytest.mark.parametrize("target", TARGETS)
def test_sorts_and_scans_over_a_product_of_unbounded_sizes(target):
    def model(x):
        flat = x.flatten()
        ordered = flat.sort().values
        return ordered, flat.argsort(descending=True), flat.cumsum(0), torch.bucketize(x, ordered)

    free = dict.fromkeys(range(3), Dim.DYNAMIC)
    compiled = check(model, randn(2, 3, 4), dynamic_shapes=[free], target=target)
    for shape in ((1, 1, 1), (5, 1, 13), (9, 8, 7)):
        agrees(compiled, model, randn(shape))


def test_batch_statistics_compile_for_any_number_of_channels():
    def model(x, mean, variance):
        return F.batch_norm(x, mean.clone(), variance.clone(), training=True)

    channels = {0: Dim.AUTO}
    shapes = [{0: Dim.AUTO, 1: Dim.AUTO}, channels, channels]
    assert not sw.capture(model, (randn(5, 3), randn(3), randn(3)), dynamic_shapes=shapes).calls


def test_a_product_with_no_rows_reads_nothing():
    def model(x, weight):
        return F.conv1d(x.relu(), weight, stride=3)

    compiled = check(model, randn(9, 1, 17), randn(5, 1, 4), dynamic_shapes=[{0: Dim("n")}, None])
    agrees(compiled, model, randn(0, 1, 17), randn(5, 1, 4))


def test_sizes_far_from_the_cost_models_guess():
    def model(x):
        tail, blocks = x[300:], x[: rows(x) // 256]
        return (tail @ tail.T).softmax(1) @ tail, (blocks @ x.T).sum(0), tail.sum()

    compiled = check(model, randn(800, 3), dynamic_shapes=[{0: Dim.AUTO}])
    agrees(compiled, model, randn(1030, 3))


class Plain(nn.Module):
    def forward(self, x):
        y = x.view(x.size(0), -1)
        return y.relu() if y.shape[1] > 1000 else y.tanh()


class Tail(nn.Module):
    def forward(self, x):
        return x[1:-1].sum(0) + x.topk(2, 0).values


class Centred(nn.Module):
    def forward(self, x):
        count, _ = x.shape
        return x - x.mean(0) if count - 1 else x


class Helped(nn.Module):
    def scale(self, x):
        return 1 if x.size(0) == 1 else 2

    def forward(self, x):
        return x * self.scale(x)


class Thirds(nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 3 else x - 1


def exported(model, dim, is_loaded):
    program = torch.export.export(model, (randn(7, 3),), dynamic_shapes=[{0: dim}])
    if not is_loaded:
        return program
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("model", "dim", "sizes"),
    [
        (Plain(), Dim("n"), [1, 2, 3, 4]),
        (Plain(), Dim.DYNAMIC, [1, 2, 3, 4]),
        (nn.Sequential(nn.Linear(3, 2)), Dim.AUTO, [1, 2, 3, 4]),
        (Tail(), Dim.AUTO, [4]),
        (Centred(), Dim("n"), [2, 3, 4]),
        (Helped(), Dim.DYNAMIC, [2, 3, 4]),
        (Thirds(), Dim.AUTO, [2, 4]),
    ],
)
def test_a_program_exported_elsewhere(model, dim, sizes, is_loaded):
    program = sw.capture(exported(model.requires_grad_(False), dim, is_loaded))
    assert set(served(model, program, range(5))) >= set(sizes)


def test_without_its_source_an_exported_program_keeps_its_range():
    forward = eval(compile("lambda _, x: x + (x.shape[0] > 1)", "gone.py", "eval"))
    forward.__code__ = forward.__code__.replace(co_name="forward")
    model = type("Gone", (nn.Module,), {"forward": forward})()
    assert served(model, sw.capture(exported(model, Dim.DYNAMIC, False))) == [2, 3]
