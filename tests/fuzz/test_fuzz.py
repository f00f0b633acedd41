"""The slice of the fuzzer that CI runs. `make fuzz` runs more."""

import pytest
from marks import slow_after

from fuzz.trial import trial


@pytest.mark.parametrize("seed", slow_after(30, range(60)))
def test_a_random_graph_matches_eager(seed: int) -> None:
    trial(seed)
