"""What a model computes, and how it is called, survive a file: with its code, and without."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from fuzz.graphs import random_graph
from oracle import agrees, assert_close, assert_same_bits
from torch import nn, randn
from torch.export import Dim

import stridewise as sw


def test_dynamic_shapes_and_their_limits(reloaded) -> None:
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()

    def model(x):
        return layer(x)[:, ::2].cumsum(1), x.shape[1] // 2

    shapes = [{0: Dim("batch", max=8), 1: Dim.DYNAMIC(min=4, max=40)}]
    compiled = sw.compile(model, (randn(2, 6, 16),), dynamic_shapes=shapes)
    for loaded in reloaded(compiled):
        for x in (randn(1, 5, 16), randn(3, 33, 16)):
            agrees(loaded, model, x)
            assert_same_bits(loaded(x), compiled(x))
        with pytest.raises(sw.InputError, match="is 9, but the model was compiled for sizes"):
            loaded(randn(9, 5, 16))


def test_the_report_and_the_source(reloaded) -> None:
    compiled = sw.compile(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), (randn(3, 8),))
    cached, recompiled = reloaded(compiled)
    assert (cached.report, cached.source()) == (compiled.report, compiled.source())
    assert recompiled.report == compiled.report


def test_guards_raise_what_they_did(reloaded) -> None:
    table = nn.Embedding(5, 3)
    ids, divisors = torch.tensor([1, 4]), torch.tensor([2, 3])
    compiled = sw.compile(lambda ids, n: (table(ids), ids // n), (ids, divisors))
    for loaded in reloaded(compiled):
        with pytest.raises(IndexError, match="found 5, but the valid range is 0 to 4"):
            loaded(ids + 1, divisors)
        with pytest.raises(ZeroDivisionError):
            loaded(ids, divisors * 0)


def test_narrowing_and_its_guards(reloaded) -> None:
    def model(n, x):
        return n * n, x / 3

    n, x = torch.tensor([3, 999]), randn(2).double()
    narrow = sw.Narrow(float_tensors="force")
    compiled = sw.compile(model, (n, x), narrow=narrow, ranges={"n": (-5, 1000)})
    assert not compiled(n, x)[1].equal(x / 3)
    for loaded in reloaded(compiled):
        for entry, original in zip(loaded.report.narrowing, compiled.report.narrowing, strict=True):
            assert entry.cells[:-1] == original.cells[:-1] and original.line.endswith(entry.line)
        assert_same_bits(loaded(n, x), compiled(n, x))
        with pytest.raises(sw.InputError, match="found 1001, but the valid range is -5 to 1000"):
            loaded(n + 2, x)


def test_branches_sorts_and_scatters(reloaded) -> None:
    shared, own = nn.Linear(6, 6), nn.Linear(6, 6)

    def model(x, at):
        y = shared(x).index_add(0, at, x).sort(1, descending=True)[0]
        sides = lambda y: (own(shared(y)), -y), lambda y: (y.flip(0) * 2, y + 1)
        return torch.cond(x.sum() > 0, *sides, (y,))

    x, at = torch.rand(3, 6), torch.tensor([2, 0, 2])
    for loaded in reloaded(sw.compile(model, (x, at), strict=True)):
        assert_close([loaded(x, at), loaded(-x, at)], [model(x, at), model(-x, at)])


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(reloaded, seed: int) -> None:
    graph, outputs = random_graph(seed, False)
    scope = dict(graph.worlds[0])
    exec(graph.source(outputs), scope)
    args = [scope[x.name] for x in graph.inputs]
    compiled = sw.compile(scope["model"], args, strict=True)
    for loaded in reloaded(compiled):
        assert_same_bits(loaded(*args), compiled(*args))


class Counter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        return self.total * 2


def test_state_goes_on_from_where_it_was_saved(reloaded) -> None:
    model, x = Counter(), torch.ones(3)
    compiled = sw.compile(model, (x,))
    compiled(x)
    for loaded in reloaded(compiled):
        assert [loaded(x)[0], loaded(x.numpy())[0]] == [4, 6]
    assert model.total[0] == 1


def test_writes_and_views_of_arguments(reloaded) -> None:
    def model(x, y):
        return x.add_(y).t()[1:]

    for loaded in reloaded(sw.compile(model, (randn(2, 3), randn(2, 3)))):
        x, y = randn(2, 3), randn(2, 3)
        expected = x + y
        result = loaded(x, y)
        assert_close([x, result], [expected, expected.t()[1:]])
        assert result.data_ptr() == x[0, 1].data_ptr()
        with pytest.raises(sw.InputError, match="cannot be captured again"):
            loaded(x, x)


def test_names_containers_and_fixed_values(reloaded) -> None:
    def model(pair, options, *, scale, mode):
        y = pair[0] * scale + pair[1] * options["gain"]
        return {"y": [y, (y.sum(), None)], 3: ("text", -0.0, 1 << 70)}

    args, kwargs = ([randn(2), randn(2)], {"gain": randn(2)}), {"scale": 0.1, "mode": None}
    for loaded in reloaded(sw.compile(model, args, kwargs)):
        result = loaded(options=args[1], pair=args[0], **kwargs)
        assert_close(result, model(*args, **kwargs))
        assert repr(result[3]) == repr(("text", -0.0, 1 << 70))
        with pytest.raises(sw.InputError, match=r"'scale' is 0\.2, but capture fixed it at 0\.1"):
            loaded(*args, scale=0.2, mode=None)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    first: torch.Tensor
    second: torch.Tensor
    unused: torch.Tensor | None = None


torch.export.register_dataclass(Box, serialized_type_name="tests.saving.Box")


class Bag:
    def __init__(self, item: torch.Tensor) -> None:
        self.item, self.dtype = item, item.dtype


def boxes(pair: Pair, box: Box):
    return Box(pair.left + box.first, pair.right * box.second), pair.left.max(0), Bag(-pair.left)


def test_other_containers_come_back_as_mappings(reloaded) -> None:
    a, b, c, d = randn(4, 3)
    for loaded in reloaded(sw.compile(boxes, (Pair(a, b), Box(c, d)))):
        for pair, given in ((Pair(a, b), Box(c, d)), ((a, b), {"second": d, "first": c})):
            box, largest, bag = loaded(pair, given)
            assert list(box) == ["first", "second"]
            assert_close([box.first, box["first"], box[0], box[-1]], [a + c] * 3 + [b * d])
            assert_close([largest.values, largest.indices], [*a.max(0)])
            assert_close([bag.item, bag.dtype], [-a, "torch.float32"])
        assert_close(pickle.loads(pickle.dumps(largest)).values, a.max())
        with pytest.raises(sw.InputError, match="with the entries"):
            loaded(Pair(a, b), Box(c, d, unused=a))


def test_a_pickle_keeps_the_classes() -> None:
    a, b, c, d = randn(4, 3)
    compiled = pickle.loads(pickle.dumps(sw.compile(boxes, (Pair(a, b), Box(c, d)), threads=3)))
    box, largest, bag = compiled(Pair(a, b), Box(c, d))
    assert (type(box), type(largest), bag.dtype) == (Box, torch.return_types.max, torch.float32)
    assert_close(box.second, b * d)
    assert compiled.threads == 3


def test_a_program_from_mlir(reloaded) -> None:
    text = """
    func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
      %y = math.absf %x : tensor<?xf32>
      return %y : tensor<?xf32>
    }"""
    for loaded in reloaded(sw.compile(sw.parse(text))):
        assert loaded(np.float32([-1, 2, -3])).tolist() == [1, 2, 3]


def test_fallbacks_are_refused_by_name(path) -> None:
    with pytest.warns(UserWarning):
        compiled = sw.compile(lambda x: torch.linalg.qr(x)[0] + 1, (randn(3, 3),))
    for attempt in (lambda: compiled.save(path), lambda: pickle.dumps(compiled)):
        with pytest.raises(sw.UnsupportedError, match="linalg_qr"):
            attempt()
    assert not any(path.parent.iterdir())
