"""`stridewise embed`: from a file of lines to an .npy file, in constant memory."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from stridewise.cli import options, output
from stridewise.cli.exporting import exported
from stridewise.cli.progress import can_redraw
from stridewise.cli.tasks import MODEL_HELP, add_compiling, open_task
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.support.files import explained, replacing

_UNDECODED = re.compile("[\0\udc80-\udcff]")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_examples(
        parser,
        "minilm.sw lines.txt -o vectors.npy",
        "e5.sw - -o queries.npy --prompt-name query   # from standard input",
    )
    add, count = parser.add_argument, options.positive(int)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("texts", metavar="INPUT", help="a text on each line, or - for standard input")
    add("-o", "--output", metavar="OUT.npy", required=True, help="gets a row for each line")
    add("--encoding", default="utf-8", help="of the input, such as utf-16 (default: UTF-8)")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt-name", metavar="NAME", help="one of the model's prompts")
    prompts.add_argument("--prompt", metavar="TEXT", help="put this before each line")
    add("--normalize", action="store_true", help="scale each vector to length 1")
    add("--truncate-dim", type=count, metavar="N", help="keep only the leading components")
    add("--threads", type=count, metavar="N", help="the most to use")
    add("--json", action="store_true", help="print the results as JSON")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add_compiling(parser)


def run(arguments: argparse.Namespace) -> None:
    if not (path := arguments.output).lower().endswith(".npy"):
        raise InputError(f"{path} must end in .npy.")
    output.check_destination(path, arguments.model, arguments.texts)
    embedder = open_task(arguments, "embed", lambda: exported(arguments, "embed"))
    began = time.perf_counter()
    chunks = embedder.chunks(
        _lines(arguments.texts, arguments.encoding),
        prompt_name=arguments.prompt_name,
        prompt=arguments.prompt,
        normalize_embeddings=arguments.normalize,
        truncate_dim=arguments.truncate_dim,
    )
    with replacing(path) as file, _progress(arguments.quiet) as progress:
        rows, width = _write_npy(file, _counted(chunks, progress))
    seconds = time.perf_counter() - began
    if arguments.json:
        output.print_json({"output": path, "shape": [rows, width], "seconds": seconds})
    else:
        print(f"Wrote {path} in {seconds:.1f} s: float32[{rows}, {width}].")


def _lines(path: str, encoding: str) -> Iterator[str]:
    """LF, CRLF and CR end a line. Form feeds and Unicode's separators are part of its text."""
    name = "Standard input" if path == "-" else path
    advice = "Save it as UTF-8, or give its --encoding, such as utf-16 or cp1252."
    blanks = first_blank = 0
    with explained(f"Cannot read {name}"), contextlib.ExitStack() as stack:
        raw = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        try:
            # Bytes that do not decode are kept, so that the error can name their line.
            text = io.TextIOWrapper(raw, encoding, "surrogateescape")
        except LookupError:
            raise InputError(f"--encoding {encoding} is not an encoding of text.") from None
        stack.callback(text.detach)
        try:
            # Most encodings keep a byte-order mark, and files that were joined have several.
            lines = filter(None, (x.removeprefix("\ufeff") for x in text))
            for number, line in enumerate(lines, 1):
                if found := _UNDECODED.search(line):
                    kind, byte = encoding.upper(), ord(found[0]) & 0xFF
                    cause = f"line {number} has the byte {byte:#04x}"
                    raise InputError(f"{name} is not {kind} text: {cause}. {advice}")
                if line.isspace():
                    blanks, first_blank = blanks + 1, first_blank or number
                yield line.removesuffix("\n")
        except UnicodeError as error:
            raise InputError(f"{name} is not {encoding} text: {error}. {advice}") from None
    if blanks:
        message = f"Blank lines have rows too: {blanks:,} of them, the first at line {first_blank}."
        warnings.warn(message, stacklevel=1)


def _write_npy(file: BinaryIO, chunks: Iterable[Array]) -> tuple[int, int]:
    """NumPy pads the header so that the number of rows can grow in place."""
    rows = width = 0
    for chunk in chunks:
        rows, width = rows + len(chunk), chunk.shape[1]
        file.seek(0)
        header = np.lib.format.header_data_from_array_1_0(chunk) | {"shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, header)
        file.seek(0, os.SEEK_END)
        file.write(chunk.tobytes())
    return rows, width


def _progress(is_quiet: bool) -> Progress:
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.completed:,} lines"), TimeElapsedColumn()
    is_hidden = is_quiet or not can_redraw(console)
    return Progress(
        *columns, console=console, refresh_per_second=4, transient=True, disable=is_hidden
    )


def _counted(chunks: Iterable[Array], progress: Progress) -> Iterator[Array]:
    task = progress.add_task("", total=None)
    for chunk in chunks:
        progress.advance(task, len(chunk))
        yield chunk
