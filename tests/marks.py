"""Marks for the cases that only `make test-all` runs."""

import pytest


def slow_after(count, cases):
    return [pytest.param(x, marks=[pytest.mark.slow] * (i >= count)) for i, x in enumerate(cases)]
