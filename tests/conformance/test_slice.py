"""A quick slice of `make conformance`."""

import pytest
import torch

from conformance import entries
from conformance.trial import Outcome, judge

TYPES = [torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.float64]
EVERY = 40
SLICE = [
    pytest.param(name, dtype, id=f"{name}-{dtype}")
    for start, dtype in enumerate(TYPES)
    for name in entries.names(dtype)[start * 7 :: EVERY]
]


@pytest.mark.parametrize(("name", "dtype"), SLICE)
def test_no_entry_is_wrong(name: str, dtype: torch.dtype) -> None:
    verdict = judge(name, dtype, most=3)
    assert verdict.outcome < Outcome.WRONG, verdict.detail
