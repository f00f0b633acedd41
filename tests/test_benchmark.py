"""The benchmark's scoring: a wrong or missing result must never improve a ratio."""

import numpy as np
import pytest
import torch

import stridewise as sw
from benchmarks import ops, precision, samples
from benchmarks.contender import EngineError
from benchmarks.race import Result, relative_error
from benchmarks.report import BASELINES, mean_speedup, speedup
from benchmarks.simulator import BARRIER, VISIT, Costs, Simulator, replay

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


def test_a_rounding_peer_counts_however_far_off_but_never_with_a_nan():
    def rounded(seconds: float, error: float) -> Result:
        return Result(0.0, 0, error, None, [seconds], tolerance=np.inf)

    outcomes = {
        "stridewise-int8": rounded(4, 0.01),
        "stridewise-int8-calibrated": rounded(2, 0.01),
        "onnxruntime-int8": rounded(3, 1.6),
        "openvino-int8": rounded(1, np.inf),
    }
    races, sides = {"a": outcomes}, precision.LEADS["int8 vs fastest int8 peer"]

    assert mean_speedup(races, *sides) == pytest.approx(0.75)
    assert mean_speedup(precision.with_calibration(races), *sides) == pytest.approx(1.5)


def test_the_cosine_is_the_worst_text_s_and_leaves_out_padding():
    references = np.tile([1.0, 0.0], (2, 3, 1))
    states, masks = references.copy(), np.array([[1, 1, 0], [1, 1, 1]])
    states[0, 2] = 1e6
    states[1, 0, 1] = 4

    assert precision.lowest_cosine(states, references, masks) == pytest.approx(3 / 5)


def test_calibration_and_test_share_nothing():
    assert set(samples.paragraphs("calibration")).isdisjoint(samples.paragraphs("test"))
    assert set(samples.PHOTOGRAPHS["calibration"]).isdisjoint(samples.PHOTOGRAPHS["test"])


def test_an_op_must_give_eagers_values_and_types():
    floats, integers = torch.ones(4), torch.arange(4) + 10**6

    assert ops.agree((floats + 1e-6, [integers]), (floats, [integers]))
    assert not ops.agree(floats + 1e-3, floats)
    assert not ops.agree(floats * torch.nan, floats)
    assert not ops.agree(floats.double(), floats)
    assert not ops.agree((floats, integers + 1), (floats, integers))


def test_the_simulator_steals_as_the_driver_does():
    even, uneven = [[2, 1, 1], [2, 1, 1]], [[4, 2, 2], [1, 0, 0]]
    assert replay(Costs(even, even)) == pytest.approx(4 + BARRIER, abs=1e-9)
    # The second member takes the first's middle slice at its price to a thief, and the first then
    # has to pay that price for its last.
    found = replay(Costs(uneven, [[9, 5, 3], [9, 9, 9]]))
    assert found == pytest.approx(max(1 + VISIT + 5, 4 + 3) + BARRIER, abs=1e-9)
    assert replay(Costs([[1, 2]], [[9, 9]])) == 3


def test_the_simulator_runs_each_slice_once_in_a_call():
    """A slice that ran again would find its operands in a cache, and seem cheap to steal."""
    x, calls = torch.zeros(1 << 18), []
    count = sw.compile(lambda x: x.add_(1), (x.clone(),), threads=4, check=False)
    Simulator().phases(lambda: calls.append(count(x)))
    assert calls and (x == len(calls)).all()
