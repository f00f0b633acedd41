"""The `stridewise` command.

Each subcommand is a module of this package with two functions: `configure(parser)` declares its
arguments, and `run(arguments)` does the work. Only the chosen module is imported, so no command
waits for another's dependencies.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from stridewise.errors import Error

COMMANDS = {
    "bench": "time a compiled model, or each of its kernels",
    "demo": "compile a sentence encoder and race it against eager PyTorch",
    "opt": "read MLIR, transform it and print the result",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the process's exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser(chosen=words[0] if words else None).parse_args(words)
    try:
        arguments.run(arguments)
    except (Error, OSError) as error:
        print(f"stridewise {words[0]}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stridewise", description="A PyTorch compiler in pure Python."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser
