"""`stridewise opt`: read MLIR, morph or narrow it, and print it."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

from stridewise.cli.options import add_examples, add_narrowing, narrowing
from stridewise.errors import ParseError, UnsupportedError
from stridewise.ir.named import TABLE
from stridewise.ir.program import Program
from stridewise.mlir.program import mlir_text
from stridewise.mlir.read.module import parse
from stridewise.narrowing.passes import narrow
from stridewise.narrowing.policies import KEEP, Narrow, read_promises
from stridewise.passes.program.fold import fold_constants
from stridewise.passes.program.morph import FORMS, morph
from stridewise.passes.program.raise_dequantize import raise_dequantize
from stridewise.support.files import replacing

_NAMED, _CATEGORY = (
    {name for name, row in TABLE.items() if row.form == form} for form in FORMS[:2]
)

# Each option names the ops that move, and the form that they move to. They are applied once each,
# in this order, so that opposite options cannot chase each other.
MORPH_OPTIONS: dict[str, tuple[set[str], str]] = {
    "categorize-named-ops": (_NAMED, "category"),
    "named-to-category": (_NAMED, "category"),
    "generalize-named-ops": (_NAMED, "generic"),
    "named-to-generic": (_NAMED, "generic"),
    "category-to-generic": (_CATEGORY, "generic"),
    "generalize-all-ops": (_NAMED | _CATEGORY, "generic"),
    "generic-to-named": ({"generic"}, "named"),
    "generic-to-category": ({"generic"}, "category"),
    "category-to-named": (_CATEGORY, "named"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_examples(
        parser,
        "model.mlir --to generic --only matmul,add",
        "model.mlir --narrow --range ids=0:30521 -o narrow.mlir",
    )
    parser.add_argument("file", nargs="?", default="-", help="MLIR text (default: standard input)")
    parser.add_argument(
        "-o", "--output", default="-", help="where to write (default: standard output)"
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--to", choices=FORMS, help="move each op as near to this form as it can get")
    how.add_argument(
        "--step", choices=["generalize", "specialize"], help="move each op one form along"
    )
    how.add_argument(
        "--linalg-morph-ops",
        "-linalg-morph-ops",
        metavar="OPTIONS",
        action="extend",
        type=_options,
        help=f"any of these, between spaces or commas: {', '.join(MORPH_OPTIONS)}",
    )
    parser.add_argument(
        "--only", metavar="OPS", type=_ops, help="move only these ops, as in matmul,add"
    )
    parser.add_argument("--strict", action="store_true", help="fail if an op has no such form")
    add_narrowing(parser.add_argument, type=_policies_or_file, nargs="?", const=Narrow())
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="say which ops stayed, and what was narrowed"
    )


def _policies_or_file(text: str) -> Narrow | Path:
    """The word after `--narrow`, which in `opt --narrow model.mlir` is the file, not a policy."""
    is_file = text == "-" or text.endswith(".mlir") or os.sep in text
    return Path(text) if is_file else narrowing(text)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,{}]+", text)


def _ops(text: str) -> list[str]:
    if not (names := _words(text)):
        raise argparse.ArgumentTypeError(f"'{text}' names no op")
    return names


def _options(text: str) -> list[str]:
    """The options that are on. Like upstream's, each may be followed by `=true` or `=false`."""
    chosen = []
    for word in _words(text):
        name, _, value = word.partition("=")
        if name not in MORPH_OPTIONS or value.lower() not in ("", "true", "1", "false", "0"):
            raise argparse.ArgumentTypeError(f"'{word}' is not one of {', '.join(MORPH_OPTIONS)}")
        if value.lower() not in ("false", "0"):
            chosen.append(name)
    return chosen


def _morphs(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    if arguments.to or arguments.step:
        return [{"to": arguments.to, "step": arguments.step}]
    if arguments.linalg_morph_ops is None and (arguments.only or arguments.strict):
        raise UnsupportedError("--only and --strict need --to, --step or --linalg-morph-ops.")
    chosen = arguments.linalg_morph_ops or []
    return [{"to": dict.fromkeys(*move)} for name, move in MORPH_OPTIONS.items() if name in chosen]


def _narrowed(program: Program, arguments: argparse.Namespace) -> Program:
    policy = arguments.narrow or KEEP
    program = fold_constants(raise_dequantize(program))
    program, report = narrow(program, policy, read_promises(dict(arguments.range)))
    for entry in report:
        if arguments.verbose or entry.action == "forced":
            print("  ".join(filter(None, entry.cells)), file=sys.stderr)
    return program


def run(arguments: argparse.Namespace) -> None:
    morphs = _morphs(arguments)
    if isinstance(arguments.narrow, Path):
        arguments.file, arguments.narrow = str(arguments.narrow), Narrow()
    is_piped = arguments.file == "-"
    try:
        text = sys.stdin.buffer.read() if is_piped else Path(arguments.file).read_bytes()
        program: Program = parse(text)
    except ParseError as error:
        raise ParseError(f"{'<stdin>' if is_piped else arguments.file}: {error}") from None
    if arguments.narrow or arguments.range:
        program = _narrowed(program, arguments)
    for options in morphs:
        program = morphed = morph(program, **options, only=arguments.only, strict=arguments.strict)
        if arguments.verbose:
            sys.stderr.writelines(f"{entry}\n" for entry in morphed.stayed)
    if arguments.output == "-":
        sys.stdout.write(mlir_text(program))
    else:
        with replacing(arguments.output, may_stream=True) as file:
            file.write(mlir_text(program).encode())
