"""What a compiled model accepts, refuses and returns."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from oracle import assert_close, check
from torch import nn, randn

import stridewise as sw


def affine(x, weight, scale=2.0, mode="plain", bias=None):
    return x @ weight * scale


X, WEIGHT = randn(3, 5), randn(5, 4)
FIXED = {"scale": 2.0, "mode": "plain", "bias": None}


@pytest.fixture(scope="module")
def compiled() -> sw.Compiled:
    return sw.compile(affine, (X, WEIGHT), FIXED)


@pytest.mark.parametrize(
    ("args", "changes", "message"),
    [
        ((randn(4, 5), WEIGHT), {}, r"'x' has shape \[4, 5\].*\[3, 5\]"),
        ((X, randn(5, 4, 1)), {}, r"'weight' has shape \[5, 4, 1\]"),
        ((X, WEIGHT.double()), {}, "'weight' has dtype float64.*float32"),
        ((X.numpy().astype(">f4"), WEIGHT), {}, "'x' has dtype >f4"),
        ((X,), {}, "'weight' is missing"),
        ((X, WEIGHT, 1, 2, 3, 4), {}, "Got 6 positional arguments"),
        ((X, WEIGHT), {"x": X}, "'x' was given twice"),
        ((X, WEIGHT), {"other": X}, "'other' was not among the examples"),
        ((X, [[1.0] * 4] * 5), {}, "'weight' must be a tensor, not list"),
        ((None, WEIGHT), {}, "'x' must be a tensor, not NoneType"),
        ((X.to_sparse(), WEIGHT), {}, "'x' must be a dense tensor on the CPU"),
        ((X, WEIGHT.to("meta")), {}, "'weight' must be a dense tensor on the CPU"),
        ((X, WEIGHT), {"scale": 3.0}, "'scale' is 3.0, but capture fixed it at 2.0"),
        ((X, WEIGHT), {"scale": 2}, "'scale' is 2, but"),
        ((X, WEIGHT), {"mode": "other"}, "'mode' is 'other', but"),
        ((X, WEIGHT), {"bias": randn(1)}, "'bias' is tensor.*fixed it at None"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_argument_is_named(compiled: sw.Compiled, args, changes, message: str) -> None:
    with pytest.raises(sw.InputError, match=message):
        compiled(*args, **FIXED | changes)
    assert_close(compiled(X, WEIGHT, **FIXED), affine(X, WEIGHT))


def test_a_tensor_whose_memory_was_freed_is_refused(compiled: sw.Compiled) -> None:
    x = X.clone()
    x.untyped_storage().resize_(0)
    with pytest.raises(sw.InputError, match="'x'"):
        compiled(x, WEIGHT, **FIXED)


def test_arguments_go_by_position_or_by_name(compiled: sw.Compiled) -> None:
    assert_close(compiled(X, WEIGHT, 2.0, "plain", None), affine(X, WEIGHT))
    assert_close(compiled(weight=WEIGHT, **FIXED, x=X), affine(X, WEIGHT))


@pytest.mark.parametrize(
    "x",
    [
        randn(5, 3).t(),
        randn(6, 15)[::2, 1::3],
        randn(1, 5).expand(3, 5),
        randn(16)[1:].view(3, 5),
        randn(3, 5, dtype=torch.complex64).conj().imag,
        nn.Parameter(randn(3, 5)),
    ],
    ids=["transposed", "strided", "expanded", "offset", "negated", "parameter"],
)
def test_any_strides(compiled: sw.Compiled, x: torch.Tensor) -> None:
    assert_close(compiled(x, WEIGHT, **FIXED), affine(x, WEIGHT))


def test_strides_of_the_example_do_not_matter() -> None:
    layer, x = nn.Conv2d(3, 4, 3), randn(2, 3, 6, 6)
    compiled = sw.compile(layer, (x.to(memory_format=torch.channels_last),))
    assert_close(compiled(x), layer(x))


def test_numpy_in_numpy_out(compiled: sw.Compiled) -> None:
    misaligned = np.frombuffer(b"\0" + X.numpy().tobytes(), np.float32, offset=1).reshape(3, 5)
    for x in (X.numpy(), np.asfortranarray(X), X.numpy()[::-1], misaligned):
        result = compiled(x, WEIGHT.numpy(), **FIXED)
        assert type(result) is np.ndarray
        assert_close(torch.from_numpy(result), affine(torch.tensor(x.copy()), WEIGHT))


def test_numpy_examples() -> None:
    x = np.arange(4.0)
    np.testing.assert_array_equal(sw.compile(lambda x: x * 2, (x,))(x), x * 2)


@pytest.mark.parametrize("bad", [10, -1, 2**40, -(2**62)])
def test_an_index_out_of_range_is_named(bad: int) -> None:
    table = nn.Embedding(10, 20)

    def model(x, token_ids):
        return table(token_ids) + x

    x, ids = randn(20), torch.randint(10, (3, 7))
    compiled = check(model, x, ids)
    spoiled = ids.clone()
    spoiled[2, 6] = bad

    with pytest.raises(IndexError, match=f"'token_ids'.*found {bad}.*0 to 9") as caught:
        compiled(x, spoiled)

    assert isinstance(caught.value, sw.InputError)
    assert_close(compiled(x, ids), model(x, ids))


Pair = collections.namedtuple("Pair", "first second")


def test_structured_arguments_and_results() -> None:
    def model(batch, pair):
        total = batch["a"] + batch["b"][0] * batch["b"][1]
        return {"sum": total, "rest": [Pair(pair.second, None), (3, "text", total.shape[0])]}

    batch, pair = {"a": randn(3), "b": [randn(3), randn(3)]}, Pair(randn(2), randn(4))
    compiled = check(model, batch, pair)

    assert_close(compiled(dict(reversed(batch.items())), pair), model(batch, pair))
    with pytest.raises(sw.InputError, match=r"batch\['b'\]\[1\]' has shape"):
        compiled({"a": randn(3), "b": [randn(3), randn(2)]}, pair)
    with pytest.raises(
        sw.InputError, match=r"'batch' must be a dict with the entries \['a', 'b'\]"
    ):
        compiled({"a": randn(3)}, pair)


def test_a_result_of_any_class() -> None:
    @dataclasses.dataclass
    class Result:
        doubled: torch.Tensor
        label: str

    result = sw.compile(lambda x: Result(x * 2, "twice"), (X,))(X + 1)
    assert (type(result), result.label) == (Result, "twice")
    assert_close(result.doubled, (X + 1) * 2)


def test_an_example_given_twice_is_two_arguments() -> None:
    other = randn(3, 5)
    assert_close(sw.compile(lambda a, b: a - b, (X, X))(X, other), X - other)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "abacus"}, sw.UnsupportedError, "no target 'abacus'"),
        ({"target": "cpu:z80"}, sw.UnsupportedError, "no chip called 'z80'.*haswell"),
        ({"threads": 0}, sw.InputError, "threads must be"),
        ({"args": X}, sw.InputError, "args must be a tuple"),
        ({"model": 3}, sw.InputError, "must be a module or a function"),
        ({"model": lambda x: x if x.sum() > 0 else -x}, sw.UnsupportedError, "could not trace"),
    ],
)
def test_bad_options(options: dict, error: type, message: str) -> None:
    with pytest.raises(error, match=message):
        sw.compile(**{"model": nn.ReLU(), "args": (X,), **options})
