"""The `stridewise` command.

Each subcommand is a module of this package with two functions: `configure(parser)` declares its
arguments, and `run(arguments)` does the work and may return an exit code. Only the chosen module is
imported, so no command waits for another's dependencies.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from stridewise import __version__
from stridewise.cli.streams import dependable_streams, discard
from stridewise.errors import Error

COMMANDS = {
    "compile": "compile a model, and save it as one file",
    "run": "run a model on tensors from files",
    "bench": "time a compiled model, or each of its kernels",
    "explain": "write an HTML page that shows each kernel, its code and its time",
    "verify": "compare with eager PyTorch, and name the first op that diverges",
    "generate": "stream text from a language model, and print its tokens a second",
    "transcribe": "write down the speech in a sound file, as text or subtitles",
    "embed": "turn each line of a file into a vector",
    "cache": "list, measure or clear the cache of compiled code",
    "selftest": "check that Stridewise works on this machine, and describe the machine",
    "demo": "compile a sentence encoder and race it against eager PyTorch",
    "opt": "read MLIR, transform it and print the result",
}

FAILED, CRASHED, INTERRUPTED, PIPE_CLOSED = 1, 70, 130, 141
"""The exit codes. argparse gives 2 for a bad command line, and `verify` and `selftest` give 3."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the process's exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    with dependable_streams():
        try:
            return _run(parse(words), f"stridewise {words[0]}")
        except KeyboardInterrupt:
            return INTERRUPTED
        except BrokenPipeError:  # As under `| head`.
            discard(sys.stdout)
            return PIPE_CLOSED


def _run(arguments: argparse.Namespace, command: str) -> int:
    def warn(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"{command}: warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn
            code: int = arguments.run(arguments) or 0
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        raise
    except (Error, OSError, MemoryError) as error:
        code, message = FAILED, _described(error)
    except Exception as error:
        traceback.print_exc()
        code, message = CRASHED, f"{error!r}. This is a fault in Stridewise: please report it."
    print(f"{command}: error: {message}", file=sys.stderr)
    try:
        if getattr(arguments, "json", False):
            print(json.dumps({"error": message}))
        sys.stdout.flush()
    except OSError:  # Writing there may be what failed.
        discard(sys.stdout)
    return code


def _described(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    return f"Out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. Exits if it is invalid or asks for help."""

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            if "--json" in words:
                print(json.dumps({"error": message}))
            super().error(message)

    parser = chosen = Parser(
        prog="stridewise",
        description="A PyTorch compiler in pure Python.",
        epilog="Each command has a --help with examples.",
    )
    parser.add_argument("--version", action="version", version=f"stridewise {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in words[:1]:
            chosen, module = command, importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments, rest = parser.parse_known_args(words)
    if rest:
        is_input = hasattr(arguments, "input") and os.path.isfile(rest[0])
        hint = ". Put -i before each input." if is_input else ""
        chosen.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    return arguments
