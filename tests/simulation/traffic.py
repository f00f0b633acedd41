"""Prints what a GEMM and a convolution ask of a GPU's memories: `make gpu-traffic`."""

import argparse
import re
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from simulation.memory import Traffic
from simulation.programs import CHIPS, Case


def convolution_of_pixels(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Channels come last, as they do between the layers of a compiled network."""
    y = F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), padding=1)
    return y.permute(0, 2, 3, 1).contiguous()


CASES = {
    "GEMM": Case(F.linear, [(1024, 512), (2048, 512)], torch.float16),
    "Convolution": Case(convolution_of_pixels, [(4, 56, 56, 64), (64, 3, 3, 64)], torch.float16),
}


def measure(case: Case, target: str, **changes: int) -> tuple[str, Traffic]:
    """The size of the tiles, and the traffic of a call that gave the right answer."""
    device = case.on(target, **changes)
    device.traffic = Traffic()
    case.check(device)
    return re.findall(r", ([\d x]+) tiles", device.only("gemm").schedule)[0], device.traffic


def table(targets: Sequence[str]) -> Iterator[str]:
    yield "| Kernel | Target | Tile | MB read | MB written | Coalescing | Bank passes | Conflicts |"
    yield "|---|---|---|--:|--:|--:|--:|--:|"
    for name, case in CASES.items():
        for target in targets:
            tile, x = measure(case, target)
            yield (
                f"| {name} | `{target}` | {tile} | {x.bytes_read / 1e6:.1f} | "
                f"{x.bytes_written / 1e6:.1f} | {x.coalescing:.0%} | {x.bank_passes:,} | "
                f"{x.bank_conflicts:,} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=[x.removeprefix("webgpu:") for x in CHIPS])
    for line in table(parser.parse_args().targets):
        print(line, flush=True)
