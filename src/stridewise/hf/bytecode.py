"""Whose code a function is, the user's or a library's, and what its bytecode uses."""

from __future__ import annotations

import dis
import hashlib
import marshal
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from stridewise.frontend.state.reachable import is_a, is_stateless
from stridewise.support.source_files import is_installed

_PURE_PACKAGES = {
    *("abc", "argparse", "builtins", "cmath", "collections", "contextlib", "contextvars", "copy"),
    *("copyreg", "dataclasses", "decimal", "enum", "fractions", "functools", "inspect"),
    *("logging", "math", "numbers", "operator", "re", "reprlib", "types", "typing", "warnings"),
    *("itertools", "numpy", "stridewise", "sympy", "torch", "weakref"),
}
"""Those of the stateless packages that the user's code may use. The others read files or clocks."""
IMPURE_NAMES = re.compile(
    r"open|input|eval|exec|globals|__import__|load\w*|\w*from_?(file|txt)|memmap"
    r"|backends|(is|are)_\w+_enabled|get_(num|float32|deterministic)_\w+"
)
"""The functions of those packages that read files, or settings that no digest covers."""


def is_a_library(home: Any) -> bool:
    module = sys.modules.get(home)
    return is_stateless(home) or bool(module and is_installed(str(vars(module).get("__file__"))))


def is_the_users_function(value: Any) -> bool:
    if not is_a(value, types.FunctionType):
        return False
    is_library = is_a_library(value.__globals__.get("__name__"))
    return not (is_library or is_installed(value.__code__.co_filename))


def impure_package(value: Any) -> str | None:
    """The package of Python's own that `value` comes from, unless it is known to be pure."""
    if is_a(value, types.ModuleType):
        home = vars(value).get("__name__")
    elif is_a(value, type | types.FunctionType | types.BuiltinFunctionType):
        home = value.__module__
    else:
        home = type(value).__module__
    package = package_of(home)
    is_impure = is_stateless(package) and package.lstrip("_") not in _PURE_PACKAGES
    return package if is_impure else None


def package_of(home: Any) -> str:
    return str(home).partition(".")[0]


def instructions(codes: Iterable[types.CodeType], *opnames: str) -> Iterator[dis.Instruction]:
    return (x for code in codes for x in dis.get_instructions(code) if x.opname in opnames)


def imports(code: types.CodeType) -> Iterator[tuple[int, str]]:
    """The level and the name of each module that the code imports itself."""
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        steps = [*instructions([code], "LOAD_CONST", "LOAD_SMALL_INT", "IMPORT_NAME")]
        for level, step in zip(steps, steps[2:]):
            if step.opname == "IMPORT_NAME":
                yield level.argval, step.argval


def imported(level: int, name: str, space: dict[str, Any]) -> Any:
    package = str(space.get("__package__")).rsplit(".", level - 1)[0] if level else ""
    return sys.modules.get(".".join(filter(None, (package, name))))


def code_digest(code: types.CodeType) -> bytes:
    # Later versions of the format depend on reference counts.
    return hashlib.sha1(marshal.dumps(code, 2), usedforsecurity=False).digest()
