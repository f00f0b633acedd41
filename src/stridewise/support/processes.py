"""Describes how a child process ended, for error messages."""

from __future__ import annotations

import signal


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
