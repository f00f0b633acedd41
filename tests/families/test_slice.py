"""A quick slice of `make families`."""

import pytest

from families import outcomes
from families.trial import Outcome, judge
from stridewise.frontend.ops import RULES

EXPECTED = outcomes.read(outcomes.EXPECTED)


@pytest.mark.parametrize(
    "family",
    ["causal/mixtral", pytest.param("seq2seq/bart", marks=pytest.mark.slow), "vision/poolformer"],
)
def test_the_outcomes_are_those_checked_in(family):
    for verdict in judge(family):
        assert verdict.outcome is EXPECTED[family, verdict.method].outcome, verdict.detail


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "sin", RULES["cos"])
    assert [x.outcome for x in judge("encoder/eurobert")] == [Outcome.WRONG]
