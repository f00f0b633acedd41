"""Searches the source of a program that the user exported for branches on a size of 1.

Export drops a test such as `n > 1`, keeps the example's branch, and records no guard. Only the
source, which the graph's stack traces point to, still shows the test.
"""

from __future__ import annotations

import ast
import linecache
import os
from collections.abc import Iterable, Iterator

import torch

from stridewise.frontend.origins import frames_of

_FUNCTIONS = ast.FunctionDef, ast.Lambda
_SIZES = {"shape", "size", "numel", "nelement"}


def small_size_test(graph: torch.fx.Graph) -> str | None:
    """The first test that may tell a size of 1 from larger ones, with its file and line.

    Raises OSError if a source file is not on this machine.
    """
    lines: dict[str, set[int]] = {}
    for node in graph.nodes:
        for path, line in frames_of(node):
            lines.setdefault(path, set()).add(line)
    for path, numbers in lines.items():
        for test in _tests(_functions(_parsed(path), numbers)):
            return f"`{ast.unparse(test)}` at {os.path.basename(path)}:{test.lineno}"
    return None


def _parsed(path: str) -> ast.Module:
    try:
        if text := "".join(linecache.getlines(path)):
            return ast.parse(text)
    except SyntaxError:
        pass
    raise OSError(f"There is no Python source at {path}.")


def _functions(module: ast.Module, lines: set[int]) -> list[ast.AST]:
    """The innermost functions around `lines`, and those of the module that they call."""
    every = [x for x in ast.walk(module) if isinstance(x, _FUNCTIONS)]  # Outermost first.
    around = ([f for f in every if f.lineno <= line <= (f.end_lineno or 0)] for line in lines)
    found: list[ast.AST] = [*dict.fromkeys(nest[-1] for nest in around if nest)]
    for function in found:
        calls = (x.func for x in ast.walk(function) if isinstance(x, ast.Call))
        # A submodule's `forward` is found by its own stack traces.
        called = {name for x in calls for name in _names(x)} - {"forward"}
        found += [f for f in every if getattr(f, "name", "") in called and f not in found]
    return found


def _tests(functions: Iterable[ast.AST]) -> Iterator[ast.expr]:
    nodes = [node for function in functions for node in ast.walk(function)]
    sizes = set(_SIZES)

    def is_size(x: ast.AST) -> bool:
        match x:
            case ast.Name(name) | ast.Attribute(attr=name):
                return name in sizes
            case ast.Subscript(value=inner) | ast.UnaryOp(ast.USub(), inner):
                return is_size(inner)
            case ast.Call(ast.Name("int" | "max" | "min"), parts) | ast.Tuple(parts):
                return any(map(is_size, parts))
            case ast.Call(function):
                return is_size(function)
            case ast.BinOp(left, operator, right):  # Export does guard a remainder.
                return not isinstance(operator, ast.Mod) and (is_size(left) or is_size(right))
        return False

    for node in nodes:
        if isinstance(node, ast.Assign) and is_size(node.value):
            sizes.update(name for target in node.targets for name in _names(target))
    for node in nodes:
        match node:
            case ast.Compare(left, _, others):
                operands = [left, *others]
                if any(map(is_size, operands)) and any(map(_is_small, operands)):
                    yield node
            case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.UnaryOp(ast.Not(), test):
                yield from filter(is_size, [test])
            case ast.BoolOp(values=tests) | ast.Call(ast.Name("bool"), tests):
                yield from filter(is_size, tests)


def _names(x: ast.AST) -> Iterator[str]:
    match x:
        case ast.Name(name) | ast.Attribute(attr=name):
            yield name
        case ast.Tuple(parts):
            yield from (name for part in parts for name in _names(part))


def _is_small(x: ast.AST) -> bool:
    if isinstance(x, ast.Tuple | ast.List):
        return any(map(_is_small, x.elts))
    return isinstance(x, ast.Constant) and x.value in (1, 2)
