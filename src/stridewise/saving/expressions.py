"""Indices, chains and scalar bodies as JSON. Each distinct expression is one row of a table.

Rows hold meaning, not this release's normal form: reading one computes it anew.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from stridewise import dtypes
from stridewise.coords import Chain, Expr, Index, Map, Shape, Symbol, Var, axis, minimum, product
from stridewise.coords.expr import Div, Min, Mod, Sum
from stridewise.coords.transforms import Transform
from stridewise.ir.scalar import Apply, Arg, Const, Extract, IndexValue, Node, Op, index_value, walk

TRANSFORMS = {transform.name.lower(): transform for transform in Transform}
SCALAR_OPS = {op.name.lower(): op for op in Op}
"""A scalar op's word is its row's name. The tests check that no released word is lost."""


class Writer:
    def __init__(self) -> None:
        self.tables: dict[str, list[Any]] = {"indices": [], "scalars": []}
        self._rows: dict[Expr | Node, int] = {}

    def index(self, x: Index) -> int | str:
        if isinstance(x, int):
            return int(x)
        if x not in self._rows:
            self._add("indices", x, self._index_row(x))
        return f"#{self._rows[x]}"

    def indices(self, xs: Iterable[Index]) -> list[int | str]:
        return [*map(self.index, xs)]

    def chain(self, chain: Chain) -> dict[str, Any]:
        maps = [
            [x.transform.name.lower(), self.indices(x.upper), self.indices(x.results), x.checked]
            for x in chain.maps
        ]
        return {"source": self.indices(chain.source), "maps": maps}

    def scalar(self, root: Node) -> int:
        for node in walk(root) if root not in self._rows else ():
            if node not in self._rows:
                self._add("scalars", node, [node.dtype.name, *self._scalar_row(node)])
        return self._rows[root]

    def _add(self, table: str, x: Expr | Node, row: list[Any]) -> None:
        self._rows[x] = len(self.tables[table])
        self.tables[table].append(row)

    def _index_row(self, x: Expr) -> list[Any]:
        match x:
            case Symbol(name, low, high):
                return ["size", name, *self.indices((low, high))]
            case Var(name, 0) if name[0] == "d":  # One of `coords.dims`.
                return ["dim", int(name[1:]), self.index(x.extent)]
            case Sum(summands):
                return ["sum", *(self.indices((factor, *atoms)) for atoms, factor in summands)]
            case Div() | Mod() | Min():
                word = "min" if isinstance(x, Min) else "mod" if isinstance(x, Mod) else "floordiv"
                return [word, *self.indices(x.operands)]
        raise AssertionError(f"the format has no index like {x!r}")

    def _scalar_row(self, node: Node) -> list[Any]:
        children = [self._rows[child] for child in node.children]
        match node:
            case Const(_, bits):
                return ["bits", bits]
            case Arg(_, position):
                return ["operand", position]
            case IndexValue(_, index):
                return ["index", self.index(index)]
            case Extract(_, position):
                return ["gather", position, *children]
            case Apply(_, op):
                return [op.name.lower(), *children]
        raise AssertionError(f"the format has no scalar like {node!r}")


class Reader:
    def __init__(self, tables: Any) -> None:
        self._indices: list[Index] = []
        self.scalars: list[Node] = []
        for row in tables["indices"]:
            self._indices.append(self._index(row))
        for row in tables["scalars"]:
            self.scalars.append(self._scalar(dtypes.BY_NAME[row[0]], row[1:]))

    def index(self, x: int | str) -> Index:
        return x if isinstance(x, int) else self._indices[int(x[1:])]

    def indices(self, xs: Iterable[int | str]) -> Shape:
        return tuple(map(self.index, xs))

    def chain(self, entry: Any) -> Chain:
        source = lower = self.indices(entry["source"])
        maps = []
        for word, upper, results, checked in entry["maps"]:
            upper, results = self.indices(upper), self.indices(results)
            maps.append(Map(TRANSFORMS[word], upper, lower, results, tuple(checked)))
            lower = upper
        return Chain(source, tuple(maps))

    def _index(self, row: Any) -> Index:
        match row:
            case ["size", name, low, high]:
                return Symbol(name, *self.indices((low, high)))
            case ["dim", position, extent]:
                return axis(self.index(extent), f"d{position}")
            case ["sum", *terms]:
                return sum(product(self.indices(term)) for term in terms)
            case ["floordiv", a, b]:
                return self.index(a) // self.index(b)
            case ["mod", a, b]:
                return self.index(a) % self.index(b)
            case ["min", a, b]:
                return minimum(self.index(a), self.index(b))
        raise KeyError(row[0])

    def _scalar(self, dtype: dtypes.DType, row: Any) -> Node:
        match row:
            case ["bits", bits]:
                return Const(dtype, bits)
            case ["operand", position]:
                return Arg(dtype, position)
            case ["index", index]:
                return index_value(self.index(index))
            case ["gather", position, *at]:
                return Extract(dtype, position, tuple(self.scalars[i] for i in at))
        return Apply(dtype, SCALAR_OPS[row[0]], tuple(self.scalars[i] for i in row[1:]))
