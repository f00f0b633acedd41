"""From text to ops in MLIR's generic form: a name, operands, attributes and regions."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stridewise.mlir.syntax.attributes import ALIAS, AttributeParser
from stridewise.mlir.syntax.formats import FORMATS, PREDICATES
from stridewise.mlir.syntax.scanner import WORD
from stridewise.mlir.syntax.types import FunctionType, Literal, Type

DYNAMIC = -(1 << 63)
"""In a list of static sizes, this stands for the next operand."""

_VALUE = re.compile(r"%[\w$.-]+(?:\s*#\d+)?", re.ASCII)
_RESULTS = re.compile(r"(%[\w$.-]+)(?:\s*:\s*(\d{1,3}))?", re.ASCII)
_LABEL = re.compile(r"\^[\w$.-]+", re.ASCII)
_FLAGS = re.compile(r"(?:fastmath|overflow)\s*<[\w\s,]*>|(?:exact|nneg|to_nearest_even)\b")
_CLAUSE = re.compile(r"(?!loc\b)\w++(?=\s*[(=])")
_PAYLOAD = re.compile(r"\{\s*(?:arith|math)\.\w+\s*[{}]")
_ENTRIES = re.compile(r"""\{\s*(?:\}|(?:[\w$.]+|"[^"\n]*")\s*[=,}])""")
_SHORT_NAMES = {"module": "builtin.module", "return": "func.return", "call": "func.call"}


class Use(NamedTuple):
    name: str
    position: int


@dataclass(slots=True)
class Region:
    arguments: list[str]
    types: list[Type]
    ops: list[ParsedOp]


@dataclass(slots=True)
class ParsedOp:
    """An op as the text states it. Nothing about it has been checked but its syntax."""

    name: str
    position: int
    line: int
    results: list[str] = field(default_factory=list)
    operands: list[Use] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    operand_types: list[Type] = field(default_factory=list)
    result_types: list[Type] = field(default_factory=list)
    """Custom syntax may state only the first few types of either list."""


class Parser(AttributeParser):
    """Reads a whole file. `known` are the names of the ops that have a meaning."""

    def __init__(self, text: str, known: Collection[str]) -> None:
        super().__init__(text)
        self.resources: dict[str, bytes] = {}
        self.known = known
        self.op_count = 0

    def file(self) -> list[ParsedOp]:
        ops = []
        while not self.at_end:
            if self.accept("{-#"):
                if not self.sees("#-}"):
                    self.separated(self._metadata)
                self.expect("#-}")
            elif alias := self.match(ALIAS):
                self.expect("=")
                self.aliases[alias[0]] = self.attribute()
            else:
                ops.append(self._op())
        return ops

    def _metadata(self) -> None:
        name = self.name()
        self.expect(":")
        if self.sees("{"):
            self.enclosed("{}", self._metadata)
        elif self.sees('"0x'):
            self.resources[name] = self.blob()
        else:
            self.attribute()

    def _op(self) -> ParsedOp:
        results: list[str] = []
        if self.sees("%"):
            for group in self.separated(self._result_group):
                results += group
            self.expect("=")
        start, line, is_generic = self.position, self.line, self.sees('"')
        spelled = self.string() if is_generic else self.token(WORD, "an op")
        name = _SHORT_NAMES.get(spelled, spelled)
        if name not in self.known:
            raise self.error(_unknown(name, self.known), start)
        self.op_count += 1
        op = ParsedOp(name, start, line, results)
        if is_generic:
            self._generic(op)
        elif name in FORMATS:
            self._formatted(op, _items(FORMATS[name]))
        elif name.startswith(("arith.", "math.")):
            self._arithmetic(op)
        elif name.startswith(("linalg.", "tm_tensor.")):
            self._structured(op)
        elif name == "tosa.cond_if":
            self._tosa_if(op)
        elif name in ("scf.while", "tosa.while_loop"):
            self._while(op)
        elif name.startswith("tosa."):
            self._tosa(op)
        else:
            {"func.func": self._function, "scf.for": self._loop}[name](op)
        self._location()
        return op

    def _result_group(self) -> list[str]:
        if not (found := self.match(_RESULTS)):
            raise self.expected("the name of a result")
        return [found[1], *(f"{found[1]}#{i}" for i in range(1, int(found[2] or 1)))]

    def _use(self) -> Use:
        start, name = self.position, self.token(_VALUE, "a value, such as %0")
        return Use("".join(name.split()).removesuffix("#0"), start)

    def _uses(self) -> list[Use]:
        return self.separated(self._use) if self.sees("%") else []

    def _location(self) -> None:
        if self.accept("loc"):
            self.skip_brackets()

    def _argument(self) -> tuple[str, Type, dict[str, Any]]:
        name = self._use().name
        self.expect(":")
        argument = name, self.type(), self.dictionary()
        self._location()
        return argument

    def _region(self, arguments: Sequence[tuple[str, Type, Any]] = ()) -> Region:
        with self.nested():
            self.expect("{")
            if self.match(_LABEL):
                if self.sees("("):
                    arguments = self.enclosed("()", self._argument)
                self.expect(":")
            ops = []
            while not self.accept("}"):
                if self.sees("^"):
                    raise self.error("a region must have one block: use scf for control flow")
                ops.append(self._op())
        return Region([a[0] for a in arguments], [a[1] for a in arguments], ops)

    def _signature(self, op: ParsedOp) -> None:
        op.operand_types, op.result_types = map(list, self.function_type())

    def _generic(self, op: ParsedOp) -> None:
        op.operands = self.enclosed("()", self._use)
        if self.accept("<"):
            op.attributes |= self.aliased(dict) or self.dictionary()
            self.expect(">")
        if self.sees("("):
            op.regions = self.enclosed("()", self._region)
        op.attributes |= self.dictionary()
        self.expect(":")
        self._signature(op)

    def _formatted(self, op: ParsedOp, items: Sequence[Any]) -> None:
        """Follow one of `FORMATS`."""
        for item in items:
            match item:
                case [first, *_]:
                    if self.sees(first[0] if first[0] in "%@" else first):
                        self._formatted(op, item)
                case "%":
                    op.operands.append(self._use())
                case "%second":
                    op.operands.insert(1, self._use())
                case "%*":
                    op.operands += self._uses()
                case "{}":
                    op.attributes |= self.dictionary() if self.peek(_ENTRIES) else {}
                case "REGION":
                    op.regions.append(self._region())
                case "T" | "R":
                    (op.operand_types if item == "T" else op.result_types).append(self.type())
                case "T*":
                    op.operand_types += self.separated(self.type)
                case "R*":
                    op.result_types += self.result_types()
                case "T->R":
                    self._signature(op)
                case "_":
                    self.type()
                case "_*":
                    self.separated(self.type)
                case _ if item[0] in "$@":
                    op.attributes[item[1:]] = self.attribute()
                case _ if item[0] == "#":
                    op.attributes[item[1:]] = self.aliased(Literal) or self.integer()
                case _ if item[0] == "=" != item:
                    op.attributes[item[1:]] = True
                case _ if item[0] == "[" != item:
                    entry = functools.partial(self._static_or_operand, op)
                    op.attributes[item[1:-1]] = self.enclosed("[]", entry)
                case _:
                    self.expect(item)

    def _static_or_operand(self, op: ParsedOp) -> int:
        if not self.sees("%"):
            return self.integer()
        op.operands.append(self._use())
        return DYNAMIC

    def _arithmetic(self, op: ParsedOp) -> None:
        if predicates := PREDICATES.get(op.name):
            start, name = self.position, self.name()
            if name not in predicates:
                raise self.error(f"{op.name} has no predicate '{name}'", start)
            op.attributes["predicate"] = predicates.index(name)
            self.expect(",")
        op.operands = self._uses()
        if op.name == "math.clampf":
            self.expect("to")
            op.operands += self.enclosed("[]", self._use)
        while self.match(_FLAGS):
            pass
        op.attributes |= self.dictionary()
        self.expect(":")
        types = self.separated(self.type)
        if op.name == "arith.select":
            op.result_types = types[-1:]
        else:
            op.operand_types = types[:1]
            op.result_types = [self.type()] if self.accept("to") else []

    def _structured(self, op: ParsedOp) -> None:
        """The ops of linalg and tm_tensor are all made of the same few clauses."""
        payload = None
        op.attributes |= self.aliased(dict) or {}
        if self.peek(_PAYLOAD):
            self.expect("{")
            payload = ParsedOp("", self.position, op.line)
            payload.name, payload.attributes = self.token(WORD, "an op"), self.dictionary()
            self.expect("}")
        elif self.sees("<{"):
            self._formatted(op, ["<", "{}", ">"])
        elif self.sees("<"):
            op.attributes["kind"] = self.skip_brackets().strip()
        while True:
            if self.peek(_ENTRIES):
                op.attributes |= self.dictionary()
            elif self.sees("{") or self.sees("("):
                arguments = self.enclosed("()", self._argument) if self.sees("(") else []
                op.regions.append(self._region(arguments))
            elif self.accept("->"):
                op.result_types = self.result_types()
                while self.accept(","):
                    op.result_types.append(self.type())
            elif clause := self.match(_CLAUSE):
                self._clause(op, clause[0])
            else:
                break
        if payload:
            op.regions = [_payload_region(op, payload)]

    def _clause(self, op: ParsedOp, keyword: str) -> None:
        if keyword in ("ins", "outs"):
            self._formatted(op, _items("( (? %* : T* ?) )"))
        elif self.accept("="):
            entries = self.dictionary() if keyword == "attrs" else {keyword: self.attribute()}
            op.attributes |= entries
        else:
            self._formatted(op, ["(", f"${keyword}", ")"])

    def _tosa(self, op: ParsedOp) -> None:
        """Up to LLVM 22 attributes are in a dictionary. Since then each is a clause."""
        op.operands = self._uses()
        while name := self.match(WORD):
            if self.sees("<"):
                op.attributes[name[0]] = self.skip_brackets().strip()
            else:
                self._clause(op, name[0])
        self._formatted(op, _items("{} : T->R"))

    def _tosa_if(self, op: ParsedOp) -> None:
        def passed() -> None:
            self._use()  # Each branch names its arguments again.
            self._formatted(op, ["=", "%"])

        op.operands = [self._use()]
        if self.sees("("):
            self.enclosed("()", passed)
        self._formatted(op, _items(": T (? ( T* ) ?) (? -> R* ?) REGION else REGION {}"))

    def _function(self, op: ParsedOp) -> None:
        if not self.sees("@"):
            op.attributes["sym_visibility"] = self.token(WORD, "the function's name")
        self.expect("@")
        op.attributes["sym_name"] = self.name()

        def entry() -> tuple[str, Type, dict[str, Any]]:
            return self._argument() if self.sees("%") else ("", self.type(), self.dictionary())

        arguments, results = self.enclosed("()", entry), []
        if self.accept("->"):
            results = self.enclosed("()", entry) if self.sees("(") else [("", self.type(), {})]
        types = FunctionType(tuple(a[1] for a in arguments), tuple(r[1] for r in results))
        op.attributes["function_type"] = types
        op.attributes["arg_attrs"] = [a[2] for a in arguments]
        op.attributes["res_attrs"] = [r[2] for r in results]
        if self.accept("attributes"):
            op.attributes |= self.dictionary()
        op.regions = [self._region(arguments) if self.sees("{") else Region([], [], [])]

    def _loop(self, op: ParsedOp) -> None:
        if self.accept("unsigned"):
            op.attributes["unsignedCmp"] = True
        names = [self._use().name]
        self._formatted(op, _items("= % to % step %"))

        def carried() -> None:
            names.append(self._use().name)
            self._formatted(op, ["=", "%"])

        if self.accept("iter_args"):
            self.enclosed("()", carried)
            self._formatted(op, ["->", "R*"])
        if len(names) != 1 + len(op.result_types):
            raise self.error("each of iter_args needs one type", op.position)
        types = [self.type() if self.accept(":") else Type("index"), *op.result_types]
        op.regions = [self._region([(name, stated, {}) for name, stated in zip(names, types)])]
        self._formatted(op, ["{}"])

    def _while(self, op: ParsedOp) -> None:
        def carried() -> str:
            name = self._use().name
            self._formatted(op, ["=", "%"])
            return name

        names = self.enclosed("()", carried) if self.sees("(") else []
        self._formatted(op, [":", "T->R"])
        if len(names) != len(op.operand_types):
            raise self.error("each of its arguments needs one type", op.position)
        op.regions = [self._region([(name, x, {}) for name, x in zip(names, op.operand_types)])]
        self._formatted(op, _items("do REGION (? attributes {} ?)"))


@functools.cache
def _items(text: str) -> list[Any]:
    """The words of a format, with each optional group as a list."""
    stack: list[list[Any]] = [[]]
    for word in text.split():
        if word == "(?":
            stack.append([])
        elif word == "?)":
            stack[-2].append(stack.pop())
        else:
            stack[-1].append(word)
    return stack[0]


def _payload_region(op: ParsedOp, payload: ParsedOp) -> Region:
    """The region that `linalg.map { arith.addf }` is short for."""
    types = [Type(stated.element) for stated in op.operand_types]
    names = [f"%<{i}>" for i in range(len(types))]
    order = names[:-1] if op.name == "linalg.map" else [*names[-1:], *names[:-1]]
    payload.operands = [Use(name, payload.position) for name in order]
    payload.results, payload.result_types = ["%<result>"], types[-1:]
    result = Use("%<result>", payload.position)
    terminator = ParsedOp("linalg.yield", op.position, op.line, [], [result])
    return Region(names, types, [payload, terminator])


def _unknown(name: str, known: Collection[str]) -> str:
    message = f"unknown op '{name[:80]}'"
    if name.endswith(".mlir"):
        return f"{message}: parse takes the text of a file, not its name"
    if name.startswith(("torch.", "stablehlo.")):
        return f'{message}: export with output_type="linalg-on-tensors"'
    close = difflib.get_close_matches(name[:80], known, 1, cutoff=0.85)
    if name.startswith("tosa.") and not close:
        return (
            f"{message}: only the ops of TOSA 1.0's two profiles can be read, and its control flow"
        )
    return f"{message}: did you mean {close[0]}?" if close else message


def as_integer(value: Any) -> int | None:
    """The integer that an attribute is, if it is one."""
    if isinstance(value, Literal) and value.type.shape is None and value.type.dtype.is_integer:
        return int(value.data)
    return value if type(value) is int else None
