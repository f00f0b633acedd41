"""What importing the package does, and does not do."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import stridewise as sw


def test_importing_loads_nothing_else() -> None:
    script = """
import sys, stridewise
print([x for x in sys.modules if x.startswith(("stridewise.", "torch", "numpy", "llvmlite"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_type_checkers_see_the_names_that_run() -> None:
    statements = ast.walk(ast.parse(Path(sw.__file__).read_text()))
    imports = (x for x in statements if isinstance(x, ast.ImportFrom) and x.module != "typing")
    seen = {alias.asname: x.module for x in imports for alias in x.names}
    assert seen == {name: f"stridewise.{home}" for name, home in sw._HOMES.items()}
    assert all(callable(getattr(sw, name)) for name in sw.__all__)
    assert set(sw.__all__) <= set(dir(sw))


def test_an_unknown_name_is_an_attribute_error() -> None:
    with pytest.raises(AttributeError, match="no attribute 'compiled'"):
        sw.compiled  # noqa: B018
