"""Sizes with no declared bound."""

import torch
from oracle import assert_close
from torch.export import Dim

import stridewise as sw


def test_sorts_and_scans_over_a_product_of_unbounded_sizes(native):
    def model(x):
        flat = x.flatten()
        return flat.sort().values, x.median(), flat.cumsum(0), flat.argmax()

    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    compiled = sw.compile(model, (torch.randn(2, 3),), dynamic_shapes=shapes, target="webgpu")
    for x in map(torch.randn, [(1, 1), (40, 33)]):
        assert_close(compiled(x), model(x))
