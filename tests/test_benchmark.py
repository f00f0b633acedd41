"""The benchmark's scoring: a wrong or missing result must never improve a ratio."""

import numpy as np
import pytest

from benchmarks.contender import EngineError
from benchmarks.race import Result, relative_error
from benchmarks.report import BASELINES, mean_speedup, speedup

PEERS = BASELINES["fastest peer"]


def result(seconds: float, error: float = 1e-6) -> Result:
    return Result(0.0, 0, error, None, [seconds])


def test_the_fastest_peer_is_the_fastest_with_a_right_answer():
    outcomes = {
        "stridewise": result(2),
        "stridewise-backend": result(1),
        "eager": result(8),
        "inductor": EngineError("no compiler"),
        "onnxruntime": result(3),
        "openvino": result(1, error=2e-4),
    }

    assert speedup(outcomes, "stridewise", PEERS) == 1.5
    assert speedup(outcomes, "stridewise", ["inductor"]) is None


def test_the_mean_needs_every_workload():
    races = {
        "a": {"stridewise": result(1), "eager": result(2)},
        "b": {"stridewise": result(1), "eager": result(8)},
    }
    wrong = {"c": {"stridewise": result(1, error=1.0), "eager": result(2)}}

    assert mean_speedup(races, "stridewise", PEERS) == pytest.approx(4)
    assert mean_speedup(races | wrong, "stridewise", PEERS) is None


def test_the_error_is_the_worse_of_the_inputs():
    right = np.ones((2, 2))

    assert relative_error([right, 1.5 * right], [right, right]) == pytest.approx(0.5)
    assert relative_error([right, np.nan * right], [right, right]) == np.inf
    assert relative_error([right[0]], [right]) == np.inf
