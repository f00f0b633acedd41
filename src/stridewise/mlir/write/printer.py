"""A program as MLIR that LLVM 22 accepts, and that reads back as the same program."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from stridewise import coords
from stridewise.coords import MAX_SIZE, Index, Symbol, Var
from stridewise.dtypes import Array, Kind, boolean, i32, i64
from stridewise.ir import named
from stridewise.ir.named import TABLE
from stridewise.ir.program import (
    Assert,
    Bernoulli,
    Call,
    Cond,
    Constant,
    Loop,
    Operation,
    Program,
    Structured,
    Value,
    View,
)
from stridewise.ir.scalar import Arg, Const, Extract, Node, const, index_value, rewrite
from stridewise.ir.signless import only_changes_sign
from stridewise.ir.specialize import specialize
from stridewise.ir.text import listed
from stridewise.ir.unfold import grouping, spans, unfold, view_kind
from stridewise.mlir import interface, loops
from stridewise.mlir.read.scalars import ERRORS
from stridewise.mlir.spelling import clamped
from stridewise.mlir.syntax import affine
from stridewise.mlir.syntax.scanner import quoted
from stridewise.mlir.syntax.types import element_name, word
from stridewise.mlir.write.emitter import Emitter, type_of
from stridewise.weights.store import WeightStore

_LONGEST_LIST = 16
"""A constant with more elements goes into a resource at the end, out of the way of the ops."""


def to_text(program: Program, elide_weights: bool = False) -> str:
    """With `elide_weights`, large constants have no data, so the text cannot be read back."""
    program = unfold(program)
    return _Printer(program.weights, elide_weights).module(program)


class _Printer(Emitter):
    def __init__(self, weights: WeightStore, elide_weights: bool) -> None:
        super().__init__()
        self._weights, self._elide_weights = weights, elide_weights
        self._names: dict[Value, str | Const] = {}
        """A constant of rank 0 is written where it is used, as a scalar or as a tensor."""
        self._maps: dict[str, str] = {}
        self._functions: dict[tuple[str, str], str] = {}
        self._resources: list[Array] = []
        self._sizes: dict[Var, str] = {}
        self._late_sizes: dict[Var, None] = {}
        """The sizes that depend on data, which fallbacks determine."""
        self._after_fallback = 0

    def module(self, program: Program) -> str:
        arguments, results = interface.arguments(program), interface.results(program)
        self._names = {x: f"%arg{i}" for i, (_, x) in enumerate(arguments) if isinstance(x, Value)}
        for symbol, size, argument, dim in interface.definitions(program):
            self._define(symbol, size, arguments[argument][1], f"%arg{argument}", dim)
        self._operations(program.operations)
        self._terminator("return", [x if isinstance(x, Value) else x.value for x, _ in results])
        ports = [
            f"%arg{i}: {interface.write_port(x, name)}" for i, (name, x) in enumerate(arguments)
        ]
        types = [interface.write_port(x, writes=writes) for x, writes in results]
        attributes = interface.write_attributes(program, list(self._late_sizes))
        header = f"({listed(ports)}) -> ({listed(types)}){attributes}"
        parts = [f"{alias} = {text}\n" for text, alias in self._maps.items()]
        parts += [f"module {{\n  func.func @main{header} {{\n", "\n".join(self.lines), "\n  }\n"]
        parts += [f"  func.func private {f}{text}\n" for (_, text), f in self._functions.items()]
        parts.append("}\n")
        return "".join([*parts, *_resource_section(self._resources)])

    def _define(self, symbol: Var, size: Index, x: Any, name: str, dim: int) -> None:
        given = Symbol(f"<{name}:{dim}>", 0, MAX_SIZE)
        if isinstance(x, Value):
            name = self.value(f"tensor.dim {name}, {self.index(dim)} : {type_of(x)}")
        self._sizes[given] = name
        slope = coords.stride(size, symbol)
        assert isinstance(slope, int)
        scaled = given - (size - slope * symbol)
        self._sizes[symbol] = self.index((scaled if slope > 0 else -scaled) // abs(slope))

    def variable(self, variable: Var) -> str:
        if not isinstance(variable, Symbol):
            return super().variable(variable)
        if variable not in self._sizes:  # A number from the last fallback, as `item` gives.
            name = interface.formula(variable)
            declaration = f"() -> index attributes {{stridewise.size = {name}}}"
            self._sizes[variable], self._late_sizes[variable] = self.fresh(), None
            call = f"func.call {self._function('stridewise.size', declaration)}() : () -> index"
            self.lines.insert(self._after_fallback, f"    {self._sizes[variable]} = {call}")
        return self._sizes[variable]

    def _operations(self, operations: Sequence[Operation]) -> None:
        for op in operations:
            self._names.update(zip(op.results, self._operation(op)))
            if isinstance(op, Call):
                self._measure(op.results)

    def _measure(self, results: Sequence[Value]) -> None:
        for x in results:
            for dim, size in enumerate(x.shape):
                if isinstance(size, Symbol) and size not in self._sizes:
                    self._late_sizes[size] = None
                    self._define(size, size, x, self._tensor(x), dim)
        self._after_fallback = len(self.lines)

    def _operation(self, op: Operation) -> Sequence[str | Const]:
        match op:
            case Constant():
                return [self._constant(op.results[0], self._weights[op.name])]
            case View():
                return self._view(op)
            case Structured() if only_changes_sign(op):
                return [self._names[op.operands[0]]]
            case Structured():
                # The IR's `max` of unsigned integers, for one, is not linalg's op of that name.
                spelled = op.name in TABLE and (specialize(op, [op.name]) or specialize(op, TABLE))
                return self._named(spelled) if spelled else self._generic(op)
            case Assert():
                return self._assert(op)
            case Cond():
                return self._cond(op)
            case Loop():
                return self._while(op) if op.count is None else self._for(op, op.count)
            case Call():
                return self._fallback(op)
            case Bernoulli(operands, results):  # It reads back as a fallback that cannot run.
                return self._fallback(
                    Call(operands, results, "stridewise.bernoulli", lambda *_: [])
                )
        assert isinstance(op, loops.Looped)
        return self._call(op, f"stridewise.{type(op).__name__.lower()}", loops.definition(op))

    # Operands

    def _tensor(self, x: Value) -> str:
        name = self._names[x]
        if isinstance(name, Const):
            return self.value(f"arith.constant dense<{word(name)}> : {type_of(x)}")
        return name

    def _scalar(self, x: Value) -> str:
        name = self._names[x]
        if isinstance(name, Const):
            return self.constant(name)
        return self.value(f"tensor.extract {name}[] : {type_of(x)}")

    def _typed(self, values: Sequence[Value | Index], scalars: Sequence[bool] = ()) -> str:
        """Operands and then their types, as in `ins` and `return`."""
        pairs = []
        for x, is_scalar in zip(values, scalars or [False] * len(values)):
            if not isinstance(x, Value):
                pairs.append((self.index(x), "index"))
            elif is_scalar:
                pairs.append((self._scalar(x), element_name(x.dtype)))
            else:
                pairs.append((self._tensor(x), type_of(x)))
        return " : ".join(map(listed, zip(*pairs)))

    def _terminator(self, name: str, values: Sequence[Value | Index]) -> None:
        self.line(f"{name} {self._typed(values)}".rstrip())

    def _empty(self, x: Value) -> str:
        sizes = [self.index(size) for size in x.shape if not isinstance(size, int)]
        return self.value(f"tensor.empty({listed(sizes)}) : {type_of(x)}")

    def _outs(self, op: Structured) -> str:
        if op.accumulates:
            return f"outs({self._typed(op.operands[len(op.inputs) :])})"
        return f"outs({listed([*map(self._empty, op.results)])} : {_types(op.results)})"

    def _indexing_maps(self, loops: Sequence[Var], maps: Sequence[Sequence[Index] | None]) -> str:
        names: dict[Any, str] = {loop: f"d{i}" for i, loop in enumerate(loops)}
        aliases = []
        for at in maps:
            formulas = listed([affine.write(index, names.get) for index in at or ()])
            text = f"affine_map<({listed([*names.values()])}) -> ({formulas})>"
            aliases.append(self._maps.setdefault(text, f"#map{len(self._maps)}"))
        return f"indexing_maps = [{listed(aliases)}]"

    # Data

    def _constant(self, x: Value, data: Array) -> str | Const:
        is_real = x.dtype.kind is not Kind.COMPLEX
        if is_real and not x.shape:
            return const(data, x.dtype)
        if self._elide_weights and data.size > _LONGEST_LIST:
            return self.op(f"arith.constant dense_resource<__elided__> : {type_of(x)}")[0]
        # Releases differ on how to pack bools into bytes.
        if is_real and (data.size <= _LONGEST_LIST or x.dtype == boolean):
            words = [word(const(element, x.dtype)) for element in data.flat]
            for size in reversed(data.shape if data.size else ()):
                words = [f"[{listed(words[i : i + size])}]" for i in range(0, len(words), size)]
            return self.op(f"arith.constant dense<{''.join(words)}> : {type_of(x)}")[0]
        resource = f"dense_resource<weight{len(self._resources)}>"
        self._resources.append(data)
        return self.op(f"arith.constant {resource} : {type_of(x)}")[0]

    def _list(self, indices: Sequence[Index]) -> str:
        """A list that mixes numbers and values."""
        return f"[{listed(x if isinstance(x, int) else self.index(x) for x in indices)}]"

    def _view(self, op: View) -> list[str]:
        (x,), (result,) = op.operands, op.results
        source, before, after = self._tensor(x), type_of(x), type_of(result)
        kind = view_kind(op.chain.maps[0])
        if kind == "reshape":
            return self.op(self._reshape(source, x, result))
        offsets, sizes, strides = zip(*spans(op.chain))
        if kind == "slice":
            lists = " ".join(map(self._list, (offsets, sizes, strides)))
            return self.op(f"tensor.extract_slice {source}{lists} : {before} to {after}")
        low = self._list([-offset for offset in offsets])
        high = self._list([offset + new - old for offset, new, old in zip(offsets, sizes, x.shape)])
        fill = self.constant(op.fill)
        names = self.op(f"tensor.pad {source} low{low} high{high} {{")
        self.line(f"^bb0({listed([f'%i{dim}: index' for dim in range(len(sizes))])}):")
        with self.region(f"}} : {before} to {after}"):
            self.line(f"tensor.yield {fill} : {element_name(x.dtype)}")
        return names

    def _reshape(self, source: str, x: Value, result: Value) -> str:
        before, after, shape = type_of(x), type_of(result), result.shape
        if len(shape) < len(x.shape) and (groups := grouping(x.shape, shape)) is not None:
            return f"tensor.collapse_shape {source} {groups} : {before} into {after}"
        if len(shape) > len(x.shape) and (groups := grouping(shape, x.shape)) is not None:
            sizes = f"output_shape {self._list(shape)}"
            return f"tensor.expand_shape {source} {groups} {sizes} : {before} into {after}"
        stated = f"tensor<{len(shape)}xindex>"
        sizes = self.value(f"tensor.from_elements {listed([*map(self.index, shape)])} : {stated}")
        return f"tensor.reshape {source}({sizes}) : ({before}, {stated}) -> {after}"

    # Linalg

    def _named(self, op: Structured) -> list[str]:
        row, given = TABLE[op.name], dict(op.attributes)
        takes_scalars = op.name == "fill" or (row.pattern is not None and row.inputs > 2)
        ins = self._typed(op.inputs, [takes_scalars and not x.shape for x in op.inputs])
        words = [f"linalg.{op.name}"]
        if op.name == "elementwise":
            kind = re.sub("^(max|min)$", r"\1_signed", given["kind"])
            words.append(f"kind=#linalg.elementwise_kind<{kind}>")
        if "pattern" in given:
            words.append(self._indexing_maps(*_standard_loops(op)))
        entries = [
            f"{key} = dense<{list(given[key])}> : tensor<{len(given[key])}xi64>"
            for key in ("dilations", "strides")
            if key in given
        ]
        if "cast" in row.options and given["cast"] is Kind.UINT:
            entries.append("cast = #linalg.type_fn<cast_unsigned>")
        words += [f"{{{listed(entries)}}}"] if entries else []
        words += [f"ins({ins})", self._outs(op)]
        lists = [
            f"{key} = {list(given[key])}" for key in ("permutation", "dimensions") if key in given
        ]
        text = " ".join(words + (lists or [f"-> {type_of(op.results[0])}"]))
        if op.name != "reduce":
            return self.op(text)
        names = self.op(f"{text} ({self._block_arguments(op)}) {{")
        with self.region():
            self._body(op)
        return names

    def _generic(self, op: Structured) -> list[str]:
        mapped = [(x, at) for x, at in zip(op.inputs, op.maps) if at is not None]
        ins = f" ins({self._typed([x for x, _ in mapped])})" if mapped else ""
        traits = self._traits(op.loops, [*(at for _, at in mapped), *op.result_maps], op.reduced)
        for table in (x for x, at in zip(op.inputs, op.maps) if at is None and x.size != 0):
            self._tensor(table)
        names = self.op(f"linalg.generic {traits}{ins} {self._outs(op)} {{", len(op.results))
        self.line(f"^bb0({self._block_arguments(op)}):")
        types = _types(op.results)
        with self.region(f"}} -> {types}" if len(names) == 1 else f"}} -> ({types})"):
            self._body(op)
        return names

    def _traits(
        self, loops: Sequence[Var], maps: Sequence[Sequence[Index]], reduced: frozenset[Var]
    ) -> str:
        iterators = ['"reduction"' if loop in reduced else '"parallel"' for loop in loops]
        return f"{{{self._indexing_maps(loops, maps)}, iterator_types = [{listed(iterators)}]}}"

    def _block_arguments(self, op: Structured) -> str:
        types = [element_name(x.dtype) for x in (*op.inputs, *op.results)]
        return listed([f"{name}: {types[i]}" for i, name in _block_names(op).items()])

    def _body(self, op: Structured) -> None:
        def kept_inside(node: Node) -> Node | None:
            if not isinstance(node, Extract):
                return None
            if (table := op.operands[node.position]).size == 0:
                return const(0, node.dtype)
            return Extract(node.dtype, node.position, tuple(map(clamped, node.at, table.shape)))

        def leaf(node: Node, at: list[str]) -> str:
            assert isinstance(node, Arg | Extract)
            if isinstance(node, Arg):
                return arguments[node.position]
            x = op.operands[node.position]
            return self.value(f"tensor.extract {self._tensor(x)}[{listed(at)}] : {type_of(x)}")

        arguments = _block_names(op)
        names = self.scalars([rewrite(root, kept_inside) for root in op.body], leaf)
        types = [element_name(x.dtype) for x in op.results]
        self.line(f"linalg.yield {listed(names)} : {listed(types)}")

    def _assert(self, op: Assert) -> list[str]:
        (x,) = op.operands
        at = coords.dims(x.shape)
        traits = self._traits(at, [at], frozenset())
        self.op(f"linalg.generic {traits} ins({self._typed([x])}) {{", results=0)
        self.line(f"^bb0(%in0: {element_name(x.dtype)}):")
        holds: Node = Arg(x.dtype, 0)
        if (x.dtype, op.low, op.high) != (boolean, 1, 2):
            holds = _within(holds, op.low, op.high)
        kinds = [kind for kind, error in ERRORS.items() if error is op.error]
        error = f' {{stridewise.error = "{kinds[0]}"}}' if kinds else ""
        with self.region():
            (name,) = self.scalars([holds], lambda *_: "%in0")
            self.line(f"cf.assert {name}, {quoted(op.message)}{error}")
            self.line("linalg.yield")
        return []

    # Control flow

    def _cond(self, op: Cond) -> list[str]:
        types = f" -> ({_types(op.results)})" if op.results else ""
        names = self.op(f"scf.if {self._scalar(op.operands[0])}{types} {{", len(op.results))
        arguments, outside = [self._names[x] for x in op.operands[1:]], self._after_fallback
        for branch, end in zip(op.branches, ("} else {", "}")):
            self._names.update(zip(branch.inputs, arguments))
            with self.region(end):
                self._operations(branch.operations)
                self._terminator("scf.yield", branch.results)
            self._after_fallback = outside
        return names

    def _for(self, op: Loop, count: Index) -> list[str]:
        """The rows are slices, in the form that `mlir.read.rows` finds again."""
        (initial, sequences, _), stacked = op.split(op.operands), op.results[op.carried :]
        starts = [*map(self._tensor, initial), *map(self._empty, stacked)]
        sizes = {x: self._list((1, *x.shape[1:])) for x in (*sequences, *stacked)}
        zero, stop, one = map(self.index, (0, count, 1))
        last = self.index(count - 1) if op.reverse else ""
        position, *arguments = (self.fresh() for _ in range(1 + len(starts)))
        pairs = listed([f"{name} = {start}" for name, start in zip(arguments, starts)])
        carried = f" iter_args({pairs}) -> ({_types(op.results)})" if starts else ""
        names = self.op(
            f"scf.for {position} = {zero} to {stop} step {one}{carried} {{", len(starts)
        )

        def row_of(x: Value) -> str:
            rank = len(x.shape)
            return f"[{listed([position, *['0'] * (rank - 1)])}] {sizes[x]} {[1] * rank}"

        with self.region():
            if op.reverse:
                (position,) = self.op(f"arith.subi {last}, {position} : index")
            rows = []
            for x, row in zip(sequences, op.split(op.body.inputs)[1]):
                types = f"{type_of(x)} to {type_of(row)}"
                rows += self.op(f"tensor.extract_slice {self._tensor(x)}{row_of(x)} : {types}")
            made = self._iteration(op, [*arguments[: op.carried], *rows])
            for i, x in enumerate(stacked, op.carried):
                place = f"{arguments[i]}{row_of(x)} : {type_of(op.body.results[i])}"
                (made[i],) = self.op(
                    f"tensor.insert_slice {made[i]} into {place} into {type_of(x)}"
                )
            self.line(f"scf.yield {listed(made)} : {_types(op.results)}" if made else "scf.yield")
        return names

    def _while(self, op: Loop) -> list[str]:
        starts, types = [*map(self._tensor, op.operands[: op.carried])], _types(op.results)
        tested, state = ([self.fresh() for _ in starts] for _ in range(2))
        pairs = listed([f"{name} = {start}" for name, start in zip(tested, starts)])
        names = self.op(f"scf.while ({pairs}) : ({types}) -> ({types}) {{", len(starts))
        with self.region("} do {"):
            (flag,) = self.op(f"tensor.extract {tested[0]}[] : tensor<i1>")
            self.line(f"scf.condition({flag}) {listed(tested)} : {types}")
        arguments = [f"{name}: {type_of(x)}" for name, x in zip(state, op.results)]
        self.line(f"^bb0({listed(arguments)}):")
        with self.region():
            self.line(f"scf.yield {listed(self._iteration(op, state))} : {types}")
        return names

    def _iteration(self, op: Loop, arguments: Sequence[str]) -> list[str]:
        """Write the body, given the names of the state and the rows. Returns its results' names."""
        captured, outside = op.split(op.operands)[2], self._after_fallback
        self._names.update(zip(op.body.inputs, [*arguments, *(self._names[x] for x in captured)]))
        self._operations(op.body.operations)
        self._after_fallback = outside
        return [*map(self._tensor, op.body.results)]

    def _fallback(self, op: Call) -> list[str]:
        declaration = f"{_function_type(op)} attributes {{stridewise.op = {quoted(op.name)}}}"
        shapes = [interface.write_shape(x.shape) for x in op.results]
        attributes = f" {{stridewise.shapes = [{listed(shapes)}]}}" if set(shapes) - {"[]"} else ""
        stem = re.sub(r"[^\w.]|^(?=[\d.])", "_", op.name, flags=re.ASCII)
        return self._call(op, stem, declaration, attributes)

    def _function(self, stem: str, text: str) -> str:
        """The name of a private function, which is `text` from its arguments on."""
        return self._functions.setdefault((stem, text), f"@{stem}_{len(self._functions)}")

    def _call(self, op: Operation, stem: str, text: str, attributes: str = "") -> list[str]:
        call = f"{self._function(stem, text)}({listed([self._tensor(x) for x in op.operands])})"
        return self.op(f"func.call {call}{attributes} : {_function_type(op)}", len(op.results))


def _within(x: Node, low: Index, high: Index) -> Node:
    """Whether `x` lies in `[low, high)`, compared in 32 bits where all three fit."""
    limits = [abs(end) for limit in (low, high) for end in coords.bounds(limit)]
    x = x if x.dtype == i32 and max(limits) <= i32.extremes[1] else x.to(i64)
    if high == 1 << 63:
        return x >= index_value(low)
    return (x >= index_value(low, x.dtype)) & (x < index_value(high, x.dtype))


def _resource_section(arrays: Sequence[Array]) -> Iterator[str]:
    for i, data in enumerate(arrays):
        yield "," if i else "\n{-#\n  dialect_resources: {\n    builtin: {"
        yield f'\n      weight{i}: "0x08000000'  # These four bytes are the alignment.
        yield data.tobytes().hex()
        yield '"'
    yield "\n    }\n  }\n#-}\n" if arrays else ""


def _types(values: Sequence[Value]) -> str:
    return listed([type_of(x) for x in values])


def _function_type(op: Operation) -> str:
    return f"({_types(op.operands)}) -> ({_types(op.results)})"


def _block_names(op: Structured) -> dict[int, str]:
    """The region's argument for each operand that has a map, by its position."""
    mapped = [i for i in range(len(op.inputs)) if op.maps[i] is not None]
    names = {position: f"%in{i}" for i, position in enumerate(mapped)}
    return names | {len(op.inputs) + i: f"%out{i}" for i in range(len(op.results))}


def _standard_loops(op: Structured) -> tuple[list[Var], list[Sequence[Index] | None]]:
    """The loops in the order that linalg expects of the op, and its maps."""
    maps: list[Sequence[Index] | None] = [*op.maps[: len(op.inputs)], *op.result_maps]
    letters = named.split_pattern(dict(op.attributes)["pattern"])
    loops = {name: v for names, at in zip(letters, maps) for name, v in zip(names, at or ())}
    return sorted(op.loops, key=lambda loop: loop is not loops.get("b")), maps
