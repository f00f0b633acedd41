"""Runs checks in a child process, and starts another when one crashes or hangs.

Run as a module, this is the child. Its arguments are a target and the names of the checks.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from stridewise.errors import Error
from stridewise.selftest.checks import Check, checks_for
from stridewise.support.processes import ending, interpreters

_MARK = "Stridewise's outcome: "
"""It sets an outcome apart from whatever else the child, its interpreter or a driver prints."""
_SECONDS_A_CHECK = 120
_MOST_OUTPUT = 3000


class Outcome(NamedTuple):
    name: str
    status: Literal["ok", "failed", "crashed"]
    seconds: float
    detail: str


def attempt(name: str, check: Check) -> Outcome:
    """Run a check in this process."""
    start = time.perf_counter()
    try:
        detail, passed = check(), True
    except Exception as error:
        detail, passed = str(error) if isinstance(error, Error) else traceback.format_exc(), False
    return Outcome(name, "ok" if passed else "failed", time.perf_counter() - start, detail.strip())


def outcomes(target: str, names: Sequence[str]) -> Iterator[Outcome]:
    """Each as soon as it is known. With no interpreter to start, the checks run here."""
    for python in interpreters():
        with contextlib.suppress(OSError):
            while names:
                for outcome in _from_one_child(python, target, names):
                    names = names[1:]
                    yield outcome
    checks = checks_for(target)
    yield from (attempt(name, checks[name]) for name in names)


def _from_one_child(python: str, target: str, names: Sequence[str]) -> Iterator[Outcome]:
    """The outcomes of all the checks, or of those up to the one that ends the child."""
    settings = {
        "PYTHONIOENCODING": "utf-8",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "STRIDEWISE_CACHE_DIR": os.devnull,  # With no cache, LLVM is tested too.
    }
    left, output, start = list(names), "", time.perf_counter()
    with subprocess.Popen(
        [python, "-P", "-m", __name__, target, *names],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | settings,
        encoding="utf-8",
        errors="replace",
    ) as child:
        try:
            while left and child.stdout and (line := child.stdout.readline()):
                before, mark, outcome = line.partition(_MARK)
                output += before
                if mark:
                    yield Outcome(left.pop(0), *json.loads(outcome))
                    output, start = "", time.perf_counter()
            if left:
                how = ending(child.wait(), output[-_MOST_OUTPUT:].strip())
                yield Outcome(left[0], "crashed", time.perf_counter() - start, f"The process {how}")
        finally:
            child.kill()


def _serve(target: str, *names: str) -> None:
    faulthandler.enable(all_threads=False)
    checks = checks_for(target)
    for name in names:
        faulthandler.dump_traceback_later(_SECONDS_A_CHECK, exit=True)
        print(_MARK + json.dumps(attempt(name, checks[name])[1:]), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
