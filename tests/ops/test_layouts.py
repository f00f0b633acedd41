"""Arguments that are not row-major: a build reads its example's layout, and takes any other."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, compile_strictly, every_thread_working, fenced
from torch.export import Dim

import stridewise as sw
from stridewise.runtime.cpu import layouts


def guarded(*shape):
    return fenced(shape, torch.float32, at_end=True).copy_(torch.randn(shape))


LAYOUTS = {
    "dense": lambda a, b, c, new=guarded: new(a, b, c),
    "transposed": lambda a, b, c, new=guarded: new(c, a, b).permute(1, 2, 0),
    "sliced": lambda a, b, c, new=guarded: new(a, b + 3, c + 2)[:, 3:, 2:],
    "stepped": lambda a, b, c, new=guarded: new(a, b, 2 * c)[..., 1::2],
    "sliced and transposed": lambda a, b, c, new=guarded: new(a, c, b + 5)[..., 5:].mT,
    "expanded": lambda a, b, c, new=guarded: new(b, c).expand(a, b, c),
    "expanded last": lambda a, b, c, new=guarded: new(a, b, 1).expand(a, b, c),
    "windows": lambda a, b, c, new=guarded: new(a, b + c - 1).unfold(1, c, 1),
}
WEIGHT = torch.randn(19, 7)


def readers(x):
    return x * 2, x.softmax(1), x @ WEIGHT, x[1].cumsum(0), F.pad(x, (1, 2)).flatten(1)


@pytest.fixture
def copies(monkeypatch):
    """The arguments that were copied into their build's layout."""
    copied, to_array = [], layouts.to_array
    monkeypatch.setattr(layouts, "to_array", lambda x: copied.append(x) or to_array(x))
    return copied


@pytest.mark.parametrize("example", ["stepped", "sliced and transposed", "expanded last"])
def test_the_examples_layout_is_read_where_it_lies_and_any_other_works(example, copies):
    x = LAYOUTS[example](3, 21, 19)
    fast = sw.compile(readers, (x,), strict=True, check=False)
    assert fast.executable.strided_inputs == {0}
    fast(x), fast(x.numpy())
    assert not copies
    for make in LAYOUTS.values():
        x = make(3, 21, 19)
        results = fast(x)
        assert_close(results, readers(x))
        assert all(y.is_contiguous() for y in results)
    backward = x.numpy()[::-1, :, ::-1]
    assert_close(tuple(map(torch.from_numpy, fast(backward))), readers(x.flip(0, 2)))


@pytest.mark.parametrize("example", ["transposed", "sliced"])
def test_dynamic_sizes_and_saved_files(example, copies, tmp_path):
    def model(x):
        return x * 2, x.sum(1)

    shapes = [{0: Dim("a", min=0), 1: Dim("b", min=0)}]
    fast = sw.compile(model, (LAYOUTS[example](3, 21, 19),), dynamic_shapes=shapes, check=False)
    fast.save(tmp_path / "m.sw")
    loaded = pickle.loads(pickle.dumps(fast)), sw.load(tmp_path / "m.sw", target="cpu:x86-64")
    for build in (fast, *loaded):
        copies.clear()
        build(LAYOUTS[example](5, 40, 19))
        assert not copies
        for sizes in ((1, 1), (4, 1), (1, 9), (2, 70)):
            for make in LAYOUTS.values():
                x = make(*sizes, 19)
                assert_close(build(x), model(x))
        assert_close(build(torch.ones(2, 0, 19)), model(torch.ones(2, 0, 19)))


def writes_a_part(x, y):
    x[:, 4:6] = y[:, :2] * 2
    return x.sum(1)


def writes_all(x, y):
    return x.mul_(y[0]).sum(1)


def writes_what_it_cannot_in_place(x, y):
    x.copy_(x.flip(1) + y)
    return y.sum(1)


@pytest.mark.parametrize(
    ("write", "example"),
    [
        (writes_a_part, "sliced"),
        (writes_all, "transposed"),
        (writes_what_it_cannot_in_place, "sliced"),
    ],
)
def test_a_strided_argument_is_written_and_its_gaps_are_not(write, example):
    y = torch.randn(3, 21, 19)
    fast = sw.compile(write, (LAYOUTS[example](3, 21, 19), y), threads=2, check=False)
    assert fast.executable.updates_in_place(0) == (write is not writes_what_it_cannot_in_place)
    for name in [*LAYOUTS][:5]:
        x = LAYOUTS[name](3, 21, 19, torch.randn)
        whole = x.new_empty(0).set_(x.untyped_storage())
        twin = whole.clone()
        with every_thread_working():
            found = fast(x, y)
        expected = write(twin.as_strided(x.shape, x.stride(), x.storage_offset()), y)
        assert_close((found, whole), (expected, twin))
    with pytest.raises(sw.InputError, match="expanded"):
        fast(LAYOUTS["expanded"](3, 21, 19), y)


def test_a_view_of_memory_that_has_shrunk_is_refused():
    x = torch.randn(8, 64)[:, :4]
    fast = sw.compile(torch.neg, (x,))
    x.untyped_storage().resize_(x.nbytes)
    with pytest.raises(sw.InputError, match="shrunk"):
        fast(x)


def test_an_array_whose_strides_split_its_elements_is_copied():
    fast = sw.compile(torch.neg, (torch.randn(10)[::2],))
    records = np.zeros(5, [("value", "f4"), ("flag", "u1")])
    records["value"] = range(5)
    np.testing.assert_array_equal(fast(records["value"]), -records["value"])


def test_the_backend_reads_slices_where_they_lie(copies):
    fast = compile_strictly(readers)
    for name in ("sliced", "expanded"):
        x = LAYOUTS[name](3, 21, 19)
        assert_close(fast(x), readers(x))
    assert not copies
