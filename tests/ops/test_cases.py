"""Small programs that other compilers have got wrong."""

from collections.abc import Callable
from typing import Any

import pytest
import torch

import stridewise as sw
from ops import cases

CASES = [case for name, case in vars(cases).items() if name.startswith("case_")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__.removeprefix("case_"))
@pytest.mark.parametrize("engine", ["compiled", "interpreted"])
def test_case_matches_eager(case: Callable[[], Any], engine: str) -> None:
    (function, arguments), (_, eager_arguments) = case(), case()
    rtol, atol = cases.TOLERANCES.get(case.__name__, (None, None))

    if engine == "compiled":
        actual = sw.compile(function, arguments, strict=True)(*arguments)
    else:
        actual = sw.interpret(sw.capture(function, arguments), *arguments)

    expected = function(*eager_arguments)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    torch.testing.assert_close(arguments, eager_arguments, rtol=0, atol=0, equal_nan=True)
