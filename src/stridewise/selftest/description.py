"""What a bug report needs to say about the machine and the versions."""

from __future__ import annotations

import contextlib
import mmap
import platform
from importlib import metadata

import llvmlite.binding as llvm

from stridewise.runtime.cpu.cores import default_threads, described_cores
from stridewise.runtime.gpu.installed import described_gpus
from stridewise.support.version import __version__
from stridewise.targets.cpu.chips import find_cpu
from stridewise.targets.families import find_target
from stridewise.targets.gpu.target import GpuTarget

_PACKAGES = "llvmlite", "numpy", "ml_dtypes", "torch", "transformers", "wgpu", "cuda-bindings"


def machine(target: str) -> dict[str, str]:
    cpu, found = find_cpu(None), find_target(target)
    sizes = cpu.chip.l1_bytes >> 10, cpu.chip.l2_bytes >> 10, mmap.PAGESIZE >> 10
    facts = {
        "system": platform.platform(),
        "cpu": f"{cpu.tuning} ({cpu.machine.triple})",
        "features": " ".join(cpu.machine.features),
        "cores": described_cores(),
        "threads": f"{default_threads()} without torch",
        "memory": "L1 {} KiB, L2 {} KiB, pages of {} KiB".format(*sizes),
    }
    if isinstance(found, GpuTarget) and found.chip.family != "webgpu":
        gpus = "; ".join(described_gpus(found.chip.family)) or "none found"
        facts |= {"gpus": gpus, "built_for": found.chip.name}
    return facts


def versions() -> dict[str, str]:
    """Those of the packages that are installed. None is imported for this."""
    found = {
        "stridewise": __version__,
        "python": platform.python_version(),
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
    }
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
