"""Writes the lines of one function, and in them its indices and scalar expressions."""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence

from stridewise.coords import Index, Var
from stridewise.coords.expr import Atom, Min
from stridewise.dtypes import boolean
from stridewise.ir.program import Value
from stridewise.ir.scalar import Apply, Const, IndexValue, Node, Op, as_index, walk
from stridewise.ir.signless import bits_of
from stridewise.ir.text import listed
from stridewise.mlir.spelling import legalized, opcode
from stridewise.mlir.syntax import affine
from stridewise.mlir.syntax.types import Type, element_name, word


def type_of(x: Value) -> str:
    return str(Type.of(x.dtype, x.shape))


class Emitter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._known: ChainMap[str, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("  " * (1 + len(self._known.maps)) + text)

    def fresh(self) -> str:
        return f"%{next(self._numbers)}"

    def op(self, text: str, results: int = 1) -> list[str]:
        """Write an op, and return the names of its results."""
        name = self.fresh() if results else ""
        self.line(f"{name}{f':{results}' * (results > 1)} = {text}" if results else text)
        return [name] if results == 1 else [f"{name}#{i}" for i in range(results)]

    def value(self, text: str) -> str:
        """Write a pure op, unless it is already in scope."""
        if text not in self._known:
            (self._known[text],) = self.op(text)
        return self._known[text]

    @contextlib.contextmanager
    def region(self, end: str = "}") -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.line(end)

    def constant(self, value: Const) -> str:
        stated = "" if value.dtype == boolean else f" : {element_name(value.dtype)}"
        return self.value(f"arith.constant {word(value)}{stated}")

    def variable(self, loop: Var) -> str:
        return self.value(f"linalg.index {loop.name.removeprefix('d')} : index")

    def index(self, index: Index) -> str:
        if isinstance(index, int):
            return self.value(f"arith.constant {index} : index")
        if isinstance(index, Var):
            return self.variable(index)
        operands: dict[str, str] = {}

        def leaf(atom: Atom) -> str | None:
            if isinstance(atom, Var | Min):
                return operands.setdefault(self.index(atom), f"s{len(operands)}")
            return None

        name, parts = ("min", index.operands) if isinstance(index, Min) else ("apply", [index])
        formulas = listed([affine.write(part, leaf) for part in parts])
        mapping = f"affine_map<()[{listed([*operands.values()])}] -> ({formulas})>"
        return self.value(f"affine.{name} {mapping}()[{listed([*operands])}]")

    def scalars(self, roots: Sequence[Node], leaf: Callable[[Node, list[str]], str]) -> list[str]:
        """Write `roots`. `leaf` writes a node that reads a tensor, given its coordinates."""
        roots = [legalized(root) for root in roots]
        names: dict[Node, str] = {}

        def name(node: Node) -> str:
            match node := bits_of(node):
                case Const():
                    return self.constant(node)
                case IndexValue(dtype, index):
                    stated = f"index to {element_name(dtype)}"
                    return self.value(f"arith.index_cast {self.index(index)} : {stated}")
            return names[node]

        def coordinate(node: Node) -> str:
            if (index := as_index(node)) is not None:
                return self.index(index)
            return self.value(
                f"arith.index_cast {name(node)} : {element_name(node.dtype)} to index"
            )

        for node in walk(*roots):
            if isinstance(node, Apply) and bits_of(node) is node:
                stated = element_name(node.operands[-1].dtype)
                if node.op in (Op.CAST, Op.BITCAST):
                    stated += f" to {element_name(node.dtype)}"
                operands = listed([name(x) for x in node.operands])
                names[node] = self.value(f"{opcode(node)} {operands} : {stated}")
            elif not isinstance(node, Apply | Const | IndexValue):
                names[node] = leaf(node, [coordinate(x) for x in node.children])
        return [name(root) for root in roots]
