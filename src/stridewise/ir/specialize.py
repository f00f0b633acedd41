"""Finding, by meaning, the rows of the table that a structured op could be written as.

The op's maps are read as a pattern, which forgets the loops' names and order. Each row that allows
the pattern gives a body, which must be the op's own up to commuted operands.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from stridewise.coords import Index, Var, stride, variables
from stridewise.dtypes import boolean
from stridewise.ir import named
from stridewise.ir.named import KINDS, TABLE, Row, join_pattern, split_pattern
from stridewise.ir.program import Structured
from stridewise.ir.scalar import Arg, renumber, walk
from stridewise.ir.signless import same

Pattern = list[list[str]]
Attributes = dict[str, Any]

_COMBINING_KINDS = ("add", "mul", "max", "min", "max_unsigned", "min_unsigned")


def specialize(op: Structured, names: Iterable[str]) -> Structured | None:
    """`op` as one of `names` that linalg accepts and means the same by, if there is one."""
    # A standard layout comes before the same op with maps of its own.
    found = _spellings(op, list(names))
    return min(found, key=lambda spelling: "pattern" in dict(spelling.attributes), default=None)


def why_not(op: Structured, form: str) -> str:
    """Why `op` has no spelling in `form`."""
    if len(op.results) != 1:
        return f"it has {len(op.results)} results, and a {form} op has one"
    if None in op.maps:
        return f"it gathers, which no {form} op does"
    if op.name == "elementwise":
        kind = dict(op.attributes)["kind"]
        if kind in TABLE:
            return f"it broadcasts or transposes an operand, which linalg.{kind} cannot"
    if op.name != "generic":
        return f"no {form} op computes what it does"
    if not (reading := _read_maps(op, range(len(op.inputs)))):
        return f"no {form} op has indexing maps like its own"
    return f"no {form} op has its body over the indices '{join_pattern(reading[0])}'"


def _spellings(op: Structured, names: Sequence[str]) -> Iterator[Structured]:
    if len(op.results) != 1 or None in op.maps:
        return
    (result,), (body,) = op.results, op.body
    kind = named.letter(result.dtype)
    for order in _operand_orders(op):
        if not (reading := _read_maps(op, order)):
            continue
        inputs = [op.inputs[i] for i in order]
        dtypes = [x.dtype for x in inputs]
        positions = {old: new for new, old in enumerate([*order, len(op.inputs)])}
        wanted = renumber(body, positions)
        for name in names:
            row = TABLE[name]
            if row.accumulates != op.accumulates or (row.indexed and op.result_maps != (op.loops,)):
                continue
            if row.casts and result.dtype == boolean and set(dtypes) != {boolean}:
                continue  # Linalg would keep the lowest bit, if anything.
            for attributes in _variations(name, row, len(inputs), kind, *reading):
                if same(named.meaning(name, dtypes, result.dtype, op.loops, attributes), wanted):
                    operands = [*inputs, *op.operands[len(op.inputs) :]]
                    spelled = named.instantiate(
                        name, operands, result.dtype, result.shape, op.origin, **attributes
                    )
                    yield replace(spelled, results=op.results)
                    break


def _operand_orders(op: Structured) -> Iterator[Sequence[int]]:
    count = len(op.inputs)
    yield range(count)
    if op.accumulates and count in (2, 4):  # The factors commute, each with its zero point.
        yield [1, 0, 3, 2][:count]
    used = {node.position for node in walk(*op.body) if isinstance(node, Arg)}
    if not used.issuperset(range(count)):
        yield [i for i in range(count) if i in used]


def _read_maps(op: Structured, order: Sequence[int]) -> tuple[Pattern, Attributes] | None:
    """The pattern of the inputs in `order` and the result, and the steps of its windows."""
    tensors = [*((op.inputs[i], op.maps[i]) for i in order), (op.results[0], op.result_maps[0])]
    pattern: Pattern = []
    steps, plain = [], set()
    for value, at in tensors:
        pattern.append([])
        for index, size in zip(at or (), value.shape):
            if isinstance(index, Var) and index.extent == size:
                pattern[-1].append(index.name)
                plain.add(index)
            elif index == 0 and size == 1:
                pattern[-1].append("0")
            elif window := _window(index, op):
                pattern[-1].append("+".join(loop.name for loop in window))
                steps.append(tuple(window.values()))
            else:
                return None
    if plain != set(op.loops) or "0" in pattern[-1]:
        return None
    return _renamed(pattern), dict(zip(("strides", "dilations"), zip(*steps)))


def _window(index: Index, op: Structured) -> dict[Var, int] | None:
    """The stride of the position and the dilation of the tap, if `index` is a window."""
    loops = sorted(variables(index), key=lambda loop: loop in op.reduced)
    if [loop in op.reduced for loop in loops] != [False, True]:
        return None
    steps = {v: s for v in loops if isinstance(s := stride(index, v), int) and s > 0}
    return steps if index == sum(loop * step for loop, step in steps.items()) else None


def _renamed(pattern: Pattern) -> Pattern:
    """Number the loops as they appear, starting from the result."""
    entries = [entry for tensor in (pattern[-1], *pattern) for entry in tensor if entry != "0"]
    loops = dict.fromkeys(loop for entry in entries for loop in entry.split("+"))
    new = {"0": "0", **{loop: f"i{i}" for i, loop in enumerate(loops)}}
    return [["+".join(map(new.__getitem__, e.split("+"))) for e in tensor] for tensor in pattern]


def _variations(
    name: str, row: Row, inputs: int, kind: str, pattern: Pattern, windows: Attributes
) -> Iterator[Attributes]:
    """Each set of attributes with which the op `name` has these operands."""
    choices: list[Attributes] = [{}] if row.inputs == inputs and kind in row.kinds else []
    if "kind" in row.options:
        arity = inputs + row.accumulates
        kinds = _COMBINING_KINDS if row.accumulates else KINDS
        choices = [
            {"kind": k} for k in kinds if KINDS[k].inputs == arity and kind in KINDS[k].kinds
        ]
    if choices and (layout := _layout(name, row, pattern, windows)) is not None:
        for choice, cast in itertools.product(choices, named.casts(name)):
            yield {**layout, **choice, "cast": cast}


def _layout(name: str, row: Row, pattern: Pattern, windows: Attributes) -> Attributes | None:
    """The attributes that give the op `name` this pattern, if any do."""
    *sources, result = pattern
    if row.pattern:
        if "strides" not in row.options:
            if any(step != 1 for steps in windows.values() for step in steps):
                return None
            windows = {}
        chosen = _allowed_patterns(name).get(join_pattern(pattern))
        return None if chosen is None else chosen | windows
    repeats_a_loop = any(s.count(i) > 1 for s in sources for i in s if i != "0")
    if windows or repeats_a_loop:
        return None
    if name == "elementwise":
        return {} if all(s == result for s in sources) else {"pattern": join_pattern(pattern)}
    if name == "contract":
        a, b = (set(source).difference(result) for source in sources)
        return {"pattern": join_pattern(pattern)} if a and a == b and "0" not in a else None
    source = sources[0]
    kept = [i for i in source if i in result]
    match name:
        case "fill" if not source:
            return {}
        case "transpose" if sorted(source) == sorted(result):
            return {"permutation": tuple(map(source.index, result))}
        case "broadcast" if [i for i in result if i in source] == source:
            return {"dimensions": tuple(d for d, i in enumerate(result) if i not in source)}
        case "reduce" if kept == result and result != source and "0" not in source:
            return {"dimensions": tuple(d for d, i in enumerate(source) if i not in result)}
        case "fill" | "transpose" | "broadcast" | "reduce":
            return None
    return {} if all(s == result for s in sources) else None


@functools.cache
def _allowed_patterns(name: str) -> dict[str, Attributes]:
    """The patterns that a row can have, renamed, each with the attributes that choose it."""
    row = TABLE[name]
    *sources, result = standard = split_pattern(row.pattern or "")
    allowed: dict[str, Attributes] = {join_pattern(_renamed(standard)): {}}
    if "pattern" in row.options:  # A matmul may transpose a factor, or broadcast it.
        variants = ([s, [*s[:-2], s[-1], s[-2]], s[-2:], ["k"]] for s in sources)
        for chosen in itertools.product(*variants):
            pattern = [*chosen, result]
            if {loop for tensor in pattern for loop in tensor} == {*sources[0], *sources[1]}:
                attributes = {"pattern": join_pattern(pattern)}
                allowed.setdefault(join_pattern(_renamed(pattern)), attributes)
    return allowed
