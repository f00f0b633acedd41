"""A result that is all of an argument's memory, under another type or shape."""

import pytest
import torch
from oracle import assert_same_bits

import stridewise as sw


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
@pytest.mark.parametrize(
    ("shape", "model"),
    [
        ((5, 2), lambda x: torch.view_as_complex(x)),
        ((6,), lambda x: x.view(torch.int32)),
        ((6,), lambda x: x.view(torch.float64)),
        ((3, 2), lambda x: x.view(torch.int32).view(torch.float32).flatten()),
    ],
)
def test_it_has_eagers_type_and_shape(shape, model) -> None:
    x = torch.randn(shape)
    found, expected = sw.compile(model, (x,), check=False)(x), model(x)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.data_ptr() == x.data_ptr()
    assert_same_bits(found.view(torch.uint8), expected.view(torch.uint8))
