"""Verdicts as lines of text: those that are checked in, and those of a run under way."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from families.trial import Outcome, Verdict

EXPECTED = Path(__file__).with_name("outcomes.tsv")

Verdicts = dict[tuple[str, str], Verdict]
"""By family and method."""


def read(path: Path) -> Verdicts:
    rows = (line.split("\t") for line in path.read_text().splitlines()) if path.exists() else ()
    return {
        (family, method): Verdict(family, method, Outcome[outcome.upper()], *detail)
        for family, method, outcome, *detail in rows
    }


def text(verdicts: Iterable[Verdict]) -> str:
    rows = ((x.family, x.method, x.outcome.name.lower(), x.detail) for x in verdicts)
    return "".join("\t".join(row).rstrip() + "\n" for row in rows)


def is_failure(verdict: Verdict, expected: Verdicts) -> bool:
    """Whether it is wrong, or worse than what is checked in."""
    before = expected.get((verdict.family, verdict.method))
    return verdict.outcome > (before.outcome if before else Outcome.SKIPPED)
