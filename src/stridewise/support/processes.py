"""Child processes: which Python can be started, and how one ended."""

from __future__ import annotations

import os
import signal
import sys
import sysconfig
from pathlib import Path


def interpreters() -> list[str]:
    """The programs that may be this Python, best first.

    In a program that embeds Python or is frozen, `sys.executable` may be that program itself, which
    must never be started again.
    """
    if getattr(sys, "frozen", False):
        return []
    name = "python.exe" if os.name == "nt" else f"bin/python{sysconfig.get_python_version()}"
    paths = Path(sys.executable or ""), Path(sys.base_exec_prefix, name)
    return [str(x) for x in paths if x.name.lower().startswith("python") and os.path.isfile(x)]


def ending(status: int, output: str) -> str:
    """The rest of a sentence about a process that gave `status`, after it wrote `output`."""
    if status >= 0:
        how = f"failed with status {status}"
    else:
        name = next((x.name for x in signal.Signals if x == -status), f"signal {-status}")
        how = f"was killed by {name}"
        if name == "SIGKILL":
            how += ", which the system sends when memory runs out. Free some, and try again"
    return f"{how}:\n{output}" if output.strip() else f"{how}."
