"""Reads types and attributes, as plain Python values where there are any."""

from __future__ import annotations

import builtins
import math
import re
from typing import Any, TypeVar

import numpy as np

from stridewise.coords import MAX_SIZE
from stridewise.dtypes import i64
from stridewise.errors import ParseError, VerificationError
from stridewise.mlir.syntax import affine
from stridewise.mlir.syntax.scanner import WORD, Scanner
from stridewise.mlir.syntax.types import (
    ELEMENTS,
    MAX_RANK,
    FunctionType,
    Literal,
    Type,
    from_bytes,
    from_words,
)

T = TypeVar("T")

ALIAS = re.compile(r"[#!][\w$.-]+", re.ASCII)
NUMBER = re.compile(
    r"(?:-\s*)?(?:0x[0-9A-Fa-f]{1,32}|\d{1,400}(?:\.\d*(?:[eE][-+]?\d+)?)?)", re.ASCII
)

_PLAIN_TYPE = re.compile(r"tensor<[\d?x]*+\w+>|[a-z]\w*+(?![<.$])", re.ASCII)
_SIZE = re.compile(r"(\d{1,19}|\?)\s*x", re.ASCII)
_RANK = re.compile(r"<\s*(\d{1,2})\s*>", re.ASCII)
_STORAGE = re.compile(r"<\s*([iu](?:8|16|32))\s*[:<]", re.ASCII)
_ELEMENTS = re.compile(r"(?:[-+\w.,\[\]\s]++|//[^\n]*+)*+", re.ASCII)
_FILLER = re.compile(r"//[^\n]*|(?<=-)\s+")
_SPARSE = re.compile(r"(\[[^.]*?\]\s*\]|\[[^\[\]]*\]|\w+)\s*,(.*)", re.DOTALL)
_MNEMONIC = re.compile(r"\w+\s*<(.*)>", re.DOTALL)
_MOST_SPARSE_ELEMENTS = 1 << 28
_NOT_BRACKETS = re.compile(r"[^\[\],]+")


class UnreadableError(ParseError):
    """Valid MLIR that has no meaning here. An attribute holds it as a value, raised on use."""


class AttributeParser(Scanner):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.aliases: dict[str, Any] = {}
        self._types: dict[str, Type] = {}

    def type(self) -> Type:
        spelled = self.peek(_PLAIN_TYPE)
        if spelled and spelled[0] in self._types:
            self.advance(spelled.end())
            return self._types[spelled[0]]
        result = self._type()
        if spelled and (result.shape is None or "<" in spelled[0]):
            self._types[spelled[0]] = result
        return result

    def _unreadable(self, message: str, position: int | None = None) -> UnreadableError:
        error = self.error(message, position)
        return UnreadableError(str(error), error.line, error.column)

    def _type(self) -> Type:
        start = self.position
        if alias := self.match(ALIAS):
            if isinstance(known := self.aliases.get(alias[0]), Type):
                return known
            if isinstance(known, UnreadableError):
                raise known
            if alias[0] == "!tosa.shape" and (rank := self.match(_RANK)):
                return Type("index", (int(rank[1]),))
            if alias[0] == "!quant.uniform" and (storage := self.peek(_STORAGE)):
                self.skip_brackets()  # TOSA's ops carry their own scales and zero points.
                return Type(storage[1].replace("u", "ui"))
            hint = ': export with output_type="linalg-on-tensors"' * alias[0].startswith("!torch.")
            raise self._unreadable(f"unknown type '{alias[0]}'{hint}", start)
        name = self.token(WORD, "a type")
        if name == "complex" and self.sees("<"):
            name += f"<{self.skip_brackets().strip()[:8]}>"
        if name in ELEMENTS:
            return Type(name)
        if name not in ("tensor", "vector"):
            hint = ": only linalg on tensors can be read" if name == "memref" else ""
            raise self._unreadable(f"the type '{name}' is not supported{hint}", start)
        self.expect("<")
        if self.sees("*") or self.sees("["):
            raise self._unreadable("a tensor must have a rank, and plain sizes")
        shape: list[int | None] = []
        while len(shape) <= MAX_RANK and (size := self.match(_SIZE)):
            shape.append(None if size[1] == "?" else int(size[1]))
        if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_SIZE:
            limits = f"rank {MAX_RANK} and 2^{MAX_SIZE.bit_length() - 1} elements"
            raise self.error(f"this tensor is beyond the limits of {limits}", start)
        with self.nested():
            element = self.type()
        if element.shape is not None:
            raise self.error("the elements of a tensor must be scalars", start)
        if self.accept(","):  # An encoding says how elements are stored, not what they are.
            with self.nested():
                self.attribute()
        self.expect(">")
        return Type(element.element, tuple(shape))

    def result_types(self) -> list[Type]:
        return self.enclosed("()", self.type) if self.sees("(") else [self.type()]

    def function_type(self) -> FunctionType:
        if known := self.aliased(FunctionType):
            return known
        inputs = self.enclosed("()", self.type)
        self.expect("->")
        return FunctionType(tuple(inputs), tuple(self.result_types()))

    def aliased(self, kind: builtins.type[T]) -> T | None:
        """The value of the alias that comes next, if there is one and it is of this kind."""
        if (alias := self.peek(ALIAS)) and isinstance(known := self.aliases.get(alias[0]), kind):
            self.match(ALIAS)
            return known
        return None

    def dictionary(self) -> dict[str, Any]:
        """The entries between braces, if any come next."""

        def entry() -> tuple[str, Any]:
            return self.name(), self.attribute() if self.accept("=") else True

        return dict(self.enclosed("{}", entry)) if self.sees("{") else {}

    def integer(self) -> int:
        start, text = self.position, _FILLER.sub("", self.token(NUMBER, "an integer"))
        if (
            "." in text
            or not -(1 << 63) <= (value := int(text, 16 if "x" in text else 10)) < 1 << 63
        ):
            raise self.error("expected a 64-bit integer", start)
        return value

    def attribute(self) -> Any:
        start, depth = self.position, self._depth
        try:
            return self._attribute()
        except VerificationError as error:
            raise self.error(str(error), start) from None
        except UnreadableError as error:
            self.position, self._depth = start, depth
            self._skip_attribute()
            return error

    def _skip_attribute(self) -> None:
        """Pass over a type, or an attribute that is no list and no dictionary."""
        if self.sees("("):
            self.skip_brackets()
            self.expect("->")
            if self.sees("("):
                self.skip_brackets()
                return
        if not (self.match(NUMBER) or self.match(ALIAS)):
            self.name()
        if self.sees("<"):
            self.skip_brackets()
        if self.accept(":"):
            with self.nested():
                self._skip_attribute()

    def _typed(self, value: T) -> T:
        """A string or an attribute of some dialect may state a type, which says nothing."""
        if self.accept(":"):
            self._skip_attribute()
        return value

    def _attribute(self) -> Any:
        start = self.position
        if number := self.match(NUMBER):
            stated = self.type() if self.accept(":") else Type("f64" if "." in number[0] else "i64")
            if stated.shape is not None:
                raise VerificationError("a number cannot have the type of a tensor")
            value = from_words([_FILLER.sub("", number[0])], stated.dtype).reshape(())
            return bool(value) if stated.element == "i1" else Literal(stated, value)
        if self.sees("["):
            return self.enclosed("[]", self.attribute)
        if self.sees("{"):
            return self.dictionary()
        if self.sees("("):
            return self.function_type()
        if self.sees('"'):
            return self._typed(self.string())
        if self.accept("@"):
            name = self.name()
            while self.accept("::"):
                self.expect("@")
                name = self.name()
            return name
        if known := self.aliased(FunctionType):
            return known
        if not self.sees("!") and (alias := self.match(ALIAS)):
            if self.sees("<"):  # An attribute of some dialect: those that matter are enums.
                body = self.skip_brackets().strip()
                spelled_out = "." not in alias[0] and _MNEMONIC.fullmatch(body)  # #tosa<mode<X>>
                return self._typed(spelled_out[1].strip() if spelled_out else body)
            if alias[0] not in self.aliases and "." not in alias[0]:
                raise self.error(f"'{alias[0]}' is not defined", start)
            return self.aliases[alias[0]] if alias[0] in self.aliases else self._typed(None)
        match word[0] if (word := self.peek(WORD)) else "":
            case "true" | "false" | "unit":
                return self.token(WORD, "") != "false"
            case "affine_map":
                self.match(WORD)
                return affine.read_map(self)
            case "dense" | "dense_resource":
                return self._dense(self.token(WORD, ""))
            case "sparse":
                return self._sparse()
            case "distinct":
                self.match(WORD)
                self.skip_brackets()
                self.skip_brackets()
                return None
            case "array":
                self.match(WORD)
                self.expect("<")
                self.type()
                items = self.separated(self.attribute) if self.accept(":") else []
                self.expect(">")
                return items
            case "loc" | "affine_set" | "strided":
                self.match(WORD)
                self.skip_brackets()
                return None
            case "" if not self.sees("!"):
                raise self.expected("an attribute")
            case name if name.isupper():  # A case of one of TOSA's enums.
                return self.token(WORD, "")
        return self.type()

    def _dense(self, keyword: str) -> Literal:
        self.expect("<")
        is_resource, is_hex = keyword == "dense_resource", self.sees('"')
        body = self.name() if is_resource else self.blob() if is_hex else self._elements()
        stated, shape = self._constant_type()
        if isinstance(body, bytes):
            return Literal(stated, from_bytes(body, stated.dtype, shape))
        if is_resource:
            return Literal(stated, body)
        words = _words(body)
        is_splat = len(words) == 1 and "[" not in body
        if not is_splat and not (len(words) == math.prod(shape) and _has_shape(body, shape)):
            raise VerificationError(f"these elements do not have the shape of {stated}")
        return Literal(stated, from_words(words, stated.dtype).reshape(() if is_splat else shape))

    def _sparse(self) -> Literal:
        self.match(WORD)
        self.expect("<")
        body = self._elements()
        stated, shape = self._constant_type()
        if math.prod(shape) > _MOST_SPARSE_ELEMENTS:
            raise VerificationError(
                f"a sparse constant may have {_MOST_SPARSE_ELEMENTS:,} elements"
            )
        data = np.zeros(shape, stated.dtype.numpy)
        if not body:
            return Literal(stated, data)
        if not (found := _SPARSE.fullmatch(body)):
            raise VerificationError("a sparse constant needs positions and values")
        positions, values = found.groups()
        at, elements = from_words(_words(positions), i64), from_words(_words(values), stated.dtype)
        at = at if "[" in positions else at.repeat(len(shape))
        try:
            places = np.asarray(np.ravel_multi_index(tuple(at.reshape(-1, len(shape)).T), shape))
            data.reshape(-1)[places[::-1]] = elements[::-1]  # Of two for one place, the first wins.
        except ValueError:
            raise VerificationError(f"these positions and values do not fit {stated}") from None
        return Literal(stated, data)

    def _elements(self) -> str:
        return _FILLER.sub("", self.token(_ELEMENTS, ""))

    def _constant_type(self) -> tuple[Type, tuple[int, ...]]:
        self.expect(">")
        self.expect(":")
        stated = self.type()
        if stated.shape is None or None in stated.shape:
            raise VerificationError("a dense constant needs a tensor type with static sizes")
        return stated, tuple(size or 0 for size in stated.shape)


def _words(elements: str) -> list[str]:
    return re.sub(r"[\[\],]", " ", elements).split()


def _has_shape(elements: str, shape: tuple[int, ...]) -> bool:
    """Whether the brackets and commas are those of `shape`."""
    skeleton = ""
    for size in reversed(shape if all(shape) else ()):
        skeleton = f"[{','.join([skeleton] * size)}]"
    return not all(shape) or _NOT_BRACKETS.sub("", elements) == skeleton
