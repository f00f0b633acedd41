"""A cursor over MLIR text. Tokens depend on context (`4x?xf32`), so the parser asks for each."""

from __future__ import annotations

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from stridewise.errors import ParseError

T = TypeVar("T")

MAX_TEXT = 1 << 35
MAX_LINES = 5_000_000
MAX_NESTING = 64

WORD = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)

_SPACE = re.compile(r"(?:[ \t\n\f\v\0]+|//[^\n]*)*+")
_STRING = re.compile(r'"((?:[^"\\\n]++|\\.)*+)"')
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)", re.DOTALL)
_SKIPPED = re.compile(r'(?:->|>=|<=|"(?:[^"\\\n]++|\\.)*+"|[^"()<>\[\]{}])*+')
_EXCERPT = 60
_BINARY_FORMATS = {
    r"ML[^ -~]R": "This is MLIR bytecode. Convert it to text first: "
    "mlir-opt model.mlirbc -o model.mlir",
    r"...\0TOSA": "This is a .tosa file. Convert it to text first: "
    "tosa-translate --deserialize model.tosa -o model.mlir",
}


def decode(source: str | bytes) -> str:
    """The text, with no byte-order mark and with plain newlines."""
    if not isinstance(source, str | bytes | bytearray):
        raise ParseError(f"parse takes MLIR text, not a {type(source).__name__}.")
    if len(source) > MAX_TEXT:
        raise ParseError(f"The text is larger than the limit of {MAX_TEXT >> 30} GiB.")
    start = source[:8] if isinstance(source, str) else source[:8].decode("latin-1")
    for magic, advice in _BINARY_FORMATS.items():
        if re.match(magic, start, re.DOTALL):
            raise ParseError(advice)
    try:
        text = source if isinstance(source, str) else source.decode(json.detect_encoding(source))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"line {line}: this is not valid {error.encoding}. Save the file as UTF-8 text."
        raise ParseError(problem, line) from None
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    if text.count("\n") > MAX_LINES:
        raise ParseError(f"The text is longer than the limit of {MAX_LINES:,} lines.")
    return text.removeprefix("\ufeff")


def quoted(text: str) -> str:
    """`text` as an MLIR string."""
    data = text.encode(errors="replace")
    plain = (chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data)
    return f'"{"".join(plain)}"'


class Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        """It is always at the start of a token, or at the end."""
        self._depth = 0
        self._counted = 0, 1
        self.advance(0)

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    @property
    def line(self) -> int:
        """The current line. The count carries on from last time, so asking often is cheap."""
        start, line = self._counted
        self._counted = self.position, line + self.text.count("\n", start, self.position)
        return self._counted[1]

    def error(self, message: str, position: int | None = None) -> ParseError:
        """An error that shows the line at `position`, with a caret under it."""
        at = self.position if position is None else position
        start = self.text.rfind("\n", 0, at) + 1
        line, column = self.text.count("\n", 0, at) + 1, at - start + 1
        # A line of weights can be gigabytes long.
        before = "..." * (at - start > _EXCERPT) + self.text[max(start, at - _EXCERPT) : at]
        after, newline, _ = self.text[at : at + 2 * _EXCERPT].partition("\n")
        after += "..." * (not newline and at + len(after) < len(self.text))
        shown = "".join(c if c.isprintable() or c == "\t" else "?" for c in before + after)
        caret = re.sub(r"[^\t]", " ", before) + "^"
        text = f"line {line}, column {column}: {message}\n{shown}\n{caret}"
        return ParseError(text, line, column)

    def expected(self, what: str) -> ParseError:
        return self.error(f"expected {what}" + ", but the text ends" * self.at_end)

    def advance(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        assert space
        self.position = space.end()

    def sees(self, literal: str) -> bool:
        if not self.text.startswith(literal, self.position):
            return False
        word = WORD.match(self.text, self.position)
        return not word or word.end() == self.position + len(literal)

    def accept(self, literal: str) -> bool:
        if found := self.sees(literal):
            self.advance(self.position + len(literal))
        return found

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise self.expected(f"'{literal}'")

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.advance(found.end())
        return found

    def token(self, pattern: re.Pattern[str], what: str) -> str:
        if not (found := self.match(pattern)):
            raise self.expected(what)
        return found[0]

    def string(self) -> str:
        if not (found := self.match(_STRING)):
            raise self.expected("a string that ends on its line")

        def unescaped(escape: re.Match[bytes]) -> bytes:
            code = escape[1]
            known = {b"n": b"\n", b"t": b"\t"}
            return bytes.fromhex(code.decode()) if len(code) == 2 else known.get(code, code)

        return _ESCAPE.sub(unescaped, found[1].encode(errors="replace")).decode(errors="replace")

    def name(self) -> str:
        """A bare word, or any name in quotes."""
        return self.string() if self.sees('"') else self.token(WORD, "a name")

    def blob(self) -> bytes:
        """The bytes of a string of hex digits."""
        start, end = self.position, self.text.find('"', self.position + 1)
        if not self.sees('"0x') or end < 0:
            raise self.expected('a string of hex digits, such as "0x0000803F"')
        self.advance(end + 1)
        try:
            return bytes.fromhex(self.text[start + 3 : end])
        except ValueError:
            raise self.error("this string is not pairs of hex digits", start) from None

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """A list, which may be empty, between a pair of brackets."""
        with self.nested():
            self.expect(brackets[0])
            items = [] if self.sees(brackets[1]) else self.separated(item)
            self.expect(brackets[1])
        return items

    def skip_brackets(self) -> str:
        """Pass over an opening bracket and all up to its match, and return what lay between."""
        start = position = self.position
        depth = 0
        while (
            position < len(self.text) and self.text[position] != '"' and depth <= 16 * MAX_NESTING
        ):
            depth += 1 if self.text[position] in "(<[{" else -1
            if depth <= 0:
                self.advance(position + 1)
                return self.text[start + 1 : position]
            between = _SKIPPED.match(self.text, position + 1)
            assert between
            position = between.end()
        raise self.error("this bracket is never closed, or nests too deeply", start)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        if self._depth == MAX_NESTING:
            raise self.error(f"nesting is deeper than the limit of {MAX_NESTING}")
        self._depth += 1
        yield
        self._depth -= 1
