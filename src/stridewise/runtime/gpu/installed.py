"""Which GPUs this machine has. No driver is started, since a process could not fork afterwards."""

from __future__ import annotations

import contextlib
import functools
import re
import subprocess
from collections.abc import Collection
from pathlib import Path

from stridewise.errors import UnsupportedError

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_SECONDS_TO_ANSWER = 20


def installed_chips(family: str) -> list[str]:
    """The chip of each of the machine's GPUs in a family, whether there is code for it or not."""
    if family == "cuda":
        return [f"sm_{x}" for x in _nvidia_capabilities()]
    return _amd_chips() if family == "amdgpu" else []


def best_chip(family: str, known: Collection[str]) -> str | None:
    """The chip whose code suits this machine's GPUs. `known` lists chips from old to new."""
    if family == "amdgpu":
        chip = next((x for x in _amd_chips() if x in known), None)
        if not chip and (others := ", ".join(dict.fromkeys(_amd_chips()))):
            raise UnsupportedError(
                f"Stridewise has no code for this machine's AMD GPU, {others}, only for "
                f'{", ".join(known)}. Use target="webgpu", or to build for another machine, '
                'name its chip, as in "amdgpu:gfx942".'
            )
        return chip
    if family != "cuda":
        return None
    # PTX runs on later chips too, so the oldest GPU that can be used at all decides.
    chips = {int(chip.removeprefix("sm_")): chip for chip in known}
    oldest = min((x for x in _nvidia_capabilities() if x >= min(chips)), default=0)
    return next((chips[x] for x in reversed(chips) if x <= oldest), None)


def described_gpus(family: str) -> list[str]:
    """A line for each of the machine's GPUs of the family "cuda" or "amdgpu"."""
    return _nvidia_listing("name,driver_version").splitlines() if family == "cuda" else _amd_chips()


@functools.cache
def _nvidia_capabilities() -> list[int]:
    found = re.findall(r"(?m)^(\d+)\.(\d)\s*$", _nvidia_listing("compute_cap"))
    return [int(major + minor) for major, minor in found]


def _nvidia_listing(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS_TO_ANSWER)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def _amd_chips() -> list[str]:
    chips = []
    for file in sorted(_AMD_NODES.glob("*/properties"), key=lambda x: (len(str(x)), x)):
        with contextlib.suppress(OSError):  # A container may hide some of them.
            if found := re.search(r"gfx_target_version ([1-9]\d*)(\d\d)(\d\d)\b", file.read_text()):
                major, minor, step = map(int, found.groups())
                chips.append(f"gfx{major}{minor:x}{step:x}")
    return chips
