"""The expected outcome of each entry, which `outcomes.txt` holds."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

PATH = Path(__file__).with_name("outcomes.txt")
DTYPES = ["float32", "float64", "bfloat16", "int64", "bool"]
SAMPLES = 3
"""The outcomes are those of this many samples, from seed 0."""

_RELEASE = f"# torch {torch.__version__.partition('+')[0]}"
_LEGEND = f"""\
# `make conformance ARGS=--record` writes this. C: compiled. F: falls back. R: refused. -: not run.
# Each row has {", ".join(DTYPES)} with static shapes, then with dynamic ones."""
_COLUMNS = [(dtype, is_dynamic) for is_dynamic in (False, True) for dtype in DTYPES]


class Outcome(enum.IntEnum):
    """From best to worst. An entry has the worst outcome of its samples."""

    COMPILED = enum.auto()
    FALLS_BACK = enum.auto()
    REFUSED = enum.auto()
    WRONG = enum.auto()
    CRASHED = enum.auto()


_LETTERS = {Outcome.COMPILED: "C", Outcome.FALLS_BACK: "F", Outcome.REFUSED: "R"}


class Case(NamedTuple):
    name: str
    dtype: str
    is_dynamic: bool = False

    @property
    def column(self) -> str:
        return self.dtype + " dynamic" * self.is_dynamic


def read() -> dict[Case, Outcome]:
    """Another release of torch has other samples and decompositions, so it expects nothing."""
    release, *lines = PATH.read_text().splitlines()
    if release != _RELEASE:
        return {}
    outcomes = {letter: outcome for outcome, letter in _LETTERS.items()}
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {
        Case(name, *column): outcomes[letter]
        for static, dynamic, name in rows
        for column, letter in zip(_COLUMNS, static + dynamic, strict=True)
        if letter != "-"
    }


def write(outcomes: Mapping[Case, Outcome]) -> None:
    letters = {case: _LETTERS[outcome] for case, outcome in outcomes.items()}
    lines = [_RELEASE, _LEGEND]
    for name in sorted({case.name for case in outcomes}):
        row = "".join(letters.get((name, *column), "-") for column in _COLUMNS)
        lines.append(f"{row[: len(DTYPES)]} {row[len(DTYPES) :]} {name}")
    PATH.write_text("\n".join(lines) + "\n")
