"""A call that differs from the examples gets eager's answer, or an error that says why."""

import collections
import dataclasses
import types

import pytest
import torch
from oracle import assert_close
from torch import nn, randn
from torch.fx.experimental.proxy_tensor import make_fx

import stridewise as sw

pytestmark = pytest.mark.filterwarnings("ignore:Stridewise cannot compile")


def compiled(model, *args, **kwargs):
    return sw.compile(model, args, kwargs, check=False)


def saved(fast, folder):
    fast.save(folder / "model.sw")
    return sw.load(folder / "model.sw")


def test_a_model_that_asks_for_strides(tmp_path):
    def model(x):
        return (x + 1 if (x * 2).is_contiguous() else x - 1), x * x.stride(0)

    fast, x = compiled(model, randn(3, 3)), randn(3, 3)
    assert_close([fast(x), fast(x.t())], [model(x), model(x.t())])
    with pytest.raises(sw.InputError, match="other strides"):
        saved(fast, tmp_path)(x.t())


def test_a_size_of_one_that_would_change_an_answer_about_strides():
    def model(x):
        return x + 1 if (x * 2).t().is_contiguous() else x - 1

    fast = sw.compile(model, (randn(4, 3),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert_close(fast(torch.ones(2, 3)), torch.zeros(2, 3))
    with pytest.raises(sw.InputError, match=r"= 1: dimension 0"):
        fast(randn(1, 3))


def test_what_makes_no_difference_is_never_refused(tmp_path):
    def model(x, y, features, **rest):
        if not x.is_contiguous():
            x = x.contiguous()
        scaled = {name: 2 * value for name, value in features.items()}
        return x + y + scaled["a"] - scaled["b"] + rest["c"] * rest["d"], x is None

    x, y, a, b, c, d = randn(6, 3, 3)
    fast = saved(compiled(model, x, y, {"a": a, "b": b}, c=c, d=d), tmp_path)
    args = (x.t(),) * 2 + ({"b": a, "a": b},)
    assert_close(fast(*args, d=c, c=d), model(*args, d=c, c=d))


def test_one_tensor_passed_twice(tmp_path):
    def model(query, key):
        return query + 1 if query is key else query - key

    x, y = randn(2, 3)
    for example in ((x, x), (x, y)):
        fast = sw.compile(model, example)
        for args in ((x, x), (x, y), (y, y.view(3))):
            assert_close(fast(*args), model(*args))
    with pytest.raises(sw.InputError, match="separate"):
        saved(fast, tmp_path)(x, x)


def test_an_example_that_the_model_also_holds():
    x, y = randn(2, 3)
    assert_close(compiled(lambda z: z - x, x)(y), y - x)


def test_a_collection_of_shapes_knows_the_examples():
    x, shapes = randn(4, 3), torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("rows")}
    y = randn(7, 3)
    assert_close(sw.compile(torch.sin, (x,), dynamic_shapes=shapes)(y), y.sin())


def test_the_order_of_a_dict_and_of_keywords(tmp_path):
    def model(features, **rest):
        return torch.cat([*features[0].values(), *rest.values()])

    a, b, c, d = randn(4, 2)
    fast = compiled(model, [{"a": a, "b": b}], c=c, d=d)
    for features, rest in (
        ({"b": b, "a": a}, {"c": c, "d": d}),
        ({"a": a, "b": b}, {"d": d, "c": c}),
    ):
        assert_close(fast([features], **rest), model([features], **rest))
        with pytest.raises(sw.InputError, match="order"):
            saved(fast, tmp_path)([features], **rest)


def test_changes_to_the_callers_containers(tmp_path):
    def model(x, cache):
        cache["h"] = cache["h"] + x
        cache["seen"].append(x * 2)
        del cache["old"]
        return x + 1

    def fresh():
        return {"h": torch.ones(3), "seen": [], "old": 1}

    x, example = randn(3), fresh()
    fast = sw.compile(model, (x, example))
    assert_close(example, fresh())
    for function in (fast, saved(fast, tmp_path)):
        ours, theirs = fresh(), fresh()
        assert_close((function(x, ours), ours), (model(x, theirs), theirs))
    with pytest.raises(sw.InputError, match="must be a list"):
        fast(x, fresh() | {"seen": ()})


class Tagged(torch.Tensor):
    pass


class Saturating(torch.Tensor):
    def __add__(self, other):
        return super().__add__(other).clamp(max=1)


def test_subclasses():
    x = randn(3)
    fast = compiled(lambda x: x + 5, x.as_subclass(Tagged))
    assert_close([fast(x.as_subclass(Tagged)), fast(nn.Parameter(x))], [x + 5] * 2)
    with pytest.raises(sw.InputError, match="Saturating with its own __add__"):
        fast(x.as_subclass(Saturating))
    with pytest.raises(sw.UnsupportedError, match="Saturating with its own __add__"):
        compiled(lambda x: x + 5, x.as_subclass(Saturating))
    with pytest.raises(sw.InputError, match="Tagged, a class that the model's code names"):
        compiled(lambda x: x + isinstance(x, Tagged), x)(x.as_subclass(Tagged))


@pytest.mark.parametrize(
    "view", [lambda x: x[2:], lambda x: x[:4], lambda x: x[::2].expand(4, 3)[:, 2]]
)
def test_a_storage_that_has_shrunk(view):
    x = randn(6)
    fast, argument = compiled(torch.sum, randn(4)), view(x)
    x.untyped_storage().resize_(12)
    with pytest.raises(sw.InputError, match="shrunk"):
        fast(argument)


@torch.library.custom_op("assumptions::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T + torch.ones(())


gram.register_fake(lambda x: x @ x.T + torch.ones(()))


def test_a_build_keeps_its_modes():
    layer, x = nn.Linear(8, 8), randn(4, 8)

    def model(x):
        with torch.autocast("cpu", enabled=False):
            exact = torch.linalg.solve(x @ x.T, x) @ x.T
        return gram(x), layer(x), exact, torch.rand(2).dtype

    plain, expected = compiled(model, x), model(x)
    with torch.autocast("cpu"):
        narrow, rounded = compiled(model, x), model(x)
        assert_close(plain(x), expected, 1e-4)
    assert_close(narrow(x), rounded, 1e-4)

    noisy = compiled(lambda x: x + torch.rand(8), x)
    torch.set_default_dtype(torch.float64)
    try:
        assert noisy(x).dtype == torch.float32
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


RESULTS = {
    "contiguous": lambda x: x.contiguous(),
    "transposed": lambda x: x.t().contiguous(),
    "to": lambda x: x.to(memory_format=torch.contiguous_format).float(),
    "reshape": lambda x: x.reshape(-1)[1:],
    "bits": lambda x: x[1:].view(torch.int32),
    "bits of a row": lambda x: x.view(torch.int32)[1],
    "dropout": torch.nn.Dropout().eval(),
    "unfold": lambda x: x.detach().unfold(0, 2, 1),
    "diagonal": lambda x: x.data.diagonal(),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_aliases_an_argument_exactly_when_eagers_does(name):
    fast = compiled(RESULTS[name], randn(4, 4))
    for layout in (lambda x: x[:4], lambda x: x[1:5].t(), lambda x: x[::2]):
        memory = randn(8, 4)
        ours, theirs = fast(layout(memory)), RESULTS[name](layout(memory))
        memory.add_(1)
        assert_close(ours, theirs)


def test_a_whole_argument_under_another_dtype():
    x = randn(4)
    bits = compiled(lambda x: x.view(torch.int32), x)(x)
    assert (bits.dtype, bits.data_ptr()) == (torch.int32, x.data_ptr())


def test_foreach_writes_one_tensor_after_another():
    def model(x, y):
        torch._foreach_add_([x, x, y], [y, x, x], alpha=2)
        torch._foreach_mul_([x[:2], x[1:]], [2.0, 3.0])
        return x + y

    x, y = randn(2, 3)
    ours, theirs = ((x.clone(), y.clone()) for _ in range(2))
    assert_close((compiled(model, x, y)(*ours), ours), (model(*theirs), theirs))


WRITES = {
    "overlap or leave gaps": lambda x: x.unfold(0, 4, 4).mul_(10).sum() + x,
    "as unfold and expand make": lambda x: (x * 2).expand(2, 6).fill_(1)[0] + x,
    "resizes the out argument": lambda x: torch.ones(2, 3, out=x),
    r"assigns to the \.data": lambda x: setattr(x, "data", x + 1),
    "strides that roll gives": lambda x: (
        x.repeat(4).view(2, 2, 2, 3).permute(0, 3, 1, 2).roll(1, 0).as_strided((2,), (2,))
    ),
}


@pytest.mark.parametrize("cause", WRITES)
def test_what_tracing_would_get_wrong_is_refused(cause):
    with pytest.raises(sw.UnsupportedError, match=cause):
        compiled(WRITES[cause], randn(6))


def test_writes_that_tracing_gets_right():
    def model(x):
        x.unfold(0, 2, 2)[:, 0].mul_(10)
        rounded = x * 3
        rounded.data = rounded.data.round()
        return torch.add(x, rounded, out=torch.empty(0)), torch.mul(x, 2, out=x)

    ours, theirs = (torch.arange(6) / 7 for _ in range(2))
    assert_close((compiled(model, randn(6))(ours), ours), (model(theirs), theirs))


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    y: torch.Tensor


def test_results_of_any_class_hold_real_tensors():
    def model(x):
        return (
            Slotted(x * 2),
            types.SimpleNamespace(y=x * 2),
            torch.distributions.Normal(x * 2, 1, False),
        )

    x = randn(3)
    slotted, namespace, normal = sw.compile(model, (x,))(x)
    assert_close([slotted.y, namespace.y, normal.loc], [x * 2] * 3)
    for wrap in (lambda y: {y}, lambda y: lambda: y):
        with pytest.raises(sw.UnsupportedError, match="that holds tensors"):
            compiled(lambda x, wrap=wrap: wrap(x * 2), x)


def test_a_saved_named_tuple_unpacks_to_its_values(tmp_path):
    pair, x = collections.namedtuple("Pair", "count best"), randn(3, 4)
    count, best = result = saved(compiled(lambda x: pair(x + 1, x.max(0)), x), tmp_path)(x)
    assert_close([count, *best], [x + 1, *x.max(0)])
    assert result.count is result["count"] is count
    assert best.indices is best[1]


TRACERS = {
    "jit": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "make_fx": lambda f, x: make_fx(f)(x),
    "symbolic": lambda f, x: torch.fx.symbolic_trace(f),
    "vmap": lambda f, x: torch.vmap(f)(x.expand(2, 3)),
    "stridewise": lambda f, x: sw.compile(f, (x,)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRACERS)
def test_a_compiled_model_refuses_other_tracers(name):
    fast = compiled(lambda x: x * 2, randn(3))
    with pytest.raises(sw.Error):
        TRACERS[name](lambda x: fast(x) + 1, randn(3))


def test_dynamo_calls_a_compiled_model():
    fast = compiled(lambda x: x * 2, randn(3))
    outer = torch.compile(lambda x: fast(x + 1) + 1, backend="eager")
    for x in randn(2, 3):
        assert_close(outer(x), (x + 1) * 2 + 1)
