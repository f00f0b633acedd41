"""The stage form and the nest form as text, for people to read. A program's text is MLIR.

Tensors, loops and subexpressions are numbered as they appear, so the text is the same in every run.
"""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from stridewise.coords import Check, Expr, Index, Shape, Var, substitute
from stridewise.dtypes import DType
from stridewise.ir.nests import Buffer, Load, Nest, Nests
from stridewise.ir.program import Origin, Value
from stridewise.ir.scalar import Apply, Const, IndexValue, Node, Op, walk
from stridewise.ir.stages import Element, Graph, Stores, Weight

_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.AND: "&", Op.OR: "|", Op.XOR: "^",
    Op.SHL: "<<", Op.SHR: ">>", Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<=",
}  # fmt: skip
_LONGEST_OPERAND = 60
"""A longer subexpression gets a line of its own."""


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def mnemonic(x: object) -> str:
    """The name of the class of `x`, in snake case."""
    return re.sub(r"\B[A-Z]", r"_\g<0>", type(x).__name__).lower()


def type_text(dtype: DType, shape: Shape) -> str:
    return f"{dtype}[{listed(shape)}]"


def buffer_text(buffer: Buffer) -> str:
    return f"{buffer.name}: {'const ' if buffer.is_constant else ''}{buffer.dtype}"


def graph_text(graph: Graph) -> str:
    names = _Tensors(graph, (x for stage in graph.stages for x in (*stage.reads, *stage.written)))
    lines = []
    for stage in graph.stages:
        lines.append(listed(map(names.declared, stage.written)) + _comment(stage.origins))
        body = _Body(stage.axes, stage.value, names)
        lines.append(_indented(body.lines(names[stage.tensor], stage.at)))
    return names.function("stages", lines)


def nests_text(nests: Nests) -> str:
    """Each distinct nest once, and then the launches."""
    names = _Tensors(nests, (x for y in nests.launches for x in (*y.tensors[1:], y.tensors[0])))
    numbers: dict[Nest, int] = {}
    lines = []
    for launch in nests.launches:
        number = numbers.setdefault(launch.nest, len(numbers))
        arguments = (
            f"{names[x]} + {launch.starts[buffer]}" if buffer in launch.starts else names[x]
            for buffer, x in zip(launch.nest.buffers, launch.tensors)
        )
        call = f"nest{number}({listed(arguments)})"
        call += "" if launch.runs == 1 else f" if {launch.runs}"
        written = listed(map(names.declared, launch.written))
        lines.append(f"{written} by {call}{_comment(launch.origins)}")
    definitions = []
    for nest, number in numbers.items():
        body = _Body(nest.axes, nest.value, {}).lines(nest.buffers[0].name, [nest.offset])
        definitions += [f"nest{number}({listed(map(buffer_text, nest.buffers))}):", _indented(body)]
    return "\n".join([*definitions, names.function("nests", lines)])


def _indented(lines: Iterable[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


def _comment(origins: Iterable[Origin]) -> str:
    ops = listed(dict.fromkeys(origin.op for origin in origins if origin.op))
    return f"  # {ops}" if ops else ""


class _Tensors(dict[Value, str]):
    """The names of a form's tensors: `%arg0` is an input, `%w0` a weight, and `%0` is computed."""

    def __init__(self, form: Graph | Nests, tensors: Iterable[Value]) -> None:
        self._form = form
        every = dict.fromkeys((*tensors, *form.outputs, *form.error_slots))
        self._weights = [x for x in every if isinstance(x, Weight)]
        computed = [x for x in every if not isinstance(x, Weight) and x not in form.inputs]
        for prefix, group in (("%arg", form.inputs), ("%w", self._weights), ("%", computed)):
            self.update({x: f"{prefix}{i}" for i, x in enumerate(group)})

    def declared(self, x: Value) -> str:
        return f"{self[x]}: {type_text(x.dtype, x.shape)}"

    def function(self, title: str, body: Sequence[str]) -> str:
        form = self._form
        lines = [f"weight {self.declared(x)} {x.name}".rstrip() for x in self._weights]
        lines += body
        lines += [f"check {self[x]}: {op.message!r}" for x, op in form.error_slots.items()]
        lines.append(f"return {listed(self[x] for x in form.outputs)}")
        return f"{title}({listed(map(self.declared, form.inputs))}):\n{_indented(lines)}"


class _Body:
    """One loop nest. Its loops are `i0`, `i1`..., and `e0`, `e1`... abbreviate subexpressions."""

    def __init__(self, axes: Sequence[Var], value: Node, tensors: dict[Value, str]) -> None:
        self._axes, self._value, self._tensors = axes, value, tensors
        loops = dict.fromkeys((*axes, *(v for node in walk(value) for v in node.binds)))
        self._loops = {v: Var(f"i{i}", v.low, v.high) for i, v in enumerate(loops)}
        self._texts: dict[Node, str] = {}

    def lines(self, result: str, at: Sequence[Index]) -> list[str]:
        uses = Counter(child for node in walk(self._value) for child in node.children)
        lines: list[str] = []
        for node in walk(self._value):
            text = self._node(node)
            is_shared = uses[node] > 1 and not isinstance(node, Const)
            if is_shared or (uses[node] and len(text) > _LONGEST_OPERAND):
                lines.append(f"e{len(lines)} = {text}")
                text = f"e{len(lines) - 1}"
            self._texts[node] = text
        place = "" if isinstance(self._value, Stores) else f"{result}[{self._field(tuple(at))}] = "
        lines.append(place + self._texts[self._value])
        return [f"for {self._ranges(self._axes)}:", _indented(lines)] if self._axes else lines

    def _ranges(self, loops: Iterable[Var]) -> str:
        return listed(f"{self._field(v)} < {self._field(v.extent)}" for v in loops)

    def _node(self, node: Node) -> str:
        match node:
            case Const():
                return str(node.array)
            case IndexValue(dtype, index):
                return f"{dtype}({self._field(index)})"
            case Apply(dtype, Op.CAST, (x,)):
                return f"{dtype}({self._texts[x]})"
            case Apply(dtype, Op.BITCAST, (x,)):
                return f"bitcast({self._texts[x]}, {dtype})"
            case Apply(_, op, operands) if op in _INFIX:
                return f" {_INFIX[op]} ".join(map(self._grouped, operands))
            case Apply(_, op, operands):
                return f"{self._field(op)}({self._field(operands)})"
            case Element(_, tensor, at):
                return f"{self._tensors[tensor]}[{self._field(at)}]"
            case Load(_, buffer, offset, checks):
                condition = f" if {self._field(checks)}" if checks else ""
                return f"{buffer.name}[{self._field(offset)}{condition}]"
        loops = f"[{self._ranges(node.binds)}]" if node.binds else ""
        return f"{mnemonic(node)}{loops}({listed(self._arguments(node))})"

    def _grouped(self, node: Node) -> str:
        text = self._texts[node]
        is_infix = isinstance(node, Apply) and node.op in _INFIX and not text.isidentifier()
        return f"({text})" if is_infix else text

    def _arguments(self, node: Node) -> Iterator[str]:
        """The fields, but for the type and the node's own loops. Several are told apart by name."""
        fields = {
            name: self._field(x)
            for name, x in zip(node.__match_args__, node.fields)
            if name != "dtype" and x not in (node.binds, *node.binds, ())
        }
        return (f"{name}={x}" if len(fields) > 2 else x for name, x in fields.items())

    def _field(self, x: object) -> str:
        match x:
            case Node():
                return self._texts[x]
            case Check(value, size):
                return f"0 <= {self._field(value)} < {self._field(size)}"
            case tuple():
                return listed(map(self._field, x))
            case Op():
                return x.name.lower()
            case Expr():
                return str(substitute(x, self._loops))
        return str(x)
