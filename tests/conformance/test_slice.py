"""A quick slice of `make conformance`."""

import pytest
import torch

from conformance import entries, outcomes
from conformance.outcomes import Case, Outcome
from conformance.trial import judge
from stridewise.frontend.ops import RULES
from stridewise.testing import instantiate

CASES, EXPECTED = entries.cases(), outcomes.read()
EVERY = 45


@pytest.mark.parametrize("case", CASES[::EVERY], ids=lambda case: f"{case.name} {case.column}")
def test_an_entry_does_as_well_as_expected(case: Case) -> None:
    verdict = judge(case)
    assert verdict.outcome <= EXPECTED.get(case, Outcome.REFUSED), verdict.detail


def test_every_entry_has_an_expected_outcome() -> None:
    if not EXPECTED:
        pytest.skip("the outcomes are those of another release of torch")
    assert EXPECTED.keys() >= set(CASES)


@instantiate(dtypes=[torch.float32, torch.bfloat16, torch.int64])
def test_a_wrong_rule_is_caught(dtype: torch.dtype, monkeypatch: pytest.MonkeyPatch) -> None:
    case = Case("neg", str(dtype).removeprefix("torch."))
    assert judge(case, most=2).outcome is Outcome.COMPILED
    monkeypatch.setitem(RULES, "neg", RULES["abs"])
    assert judge(case, most=2).outcome is Outcome.WRONG
