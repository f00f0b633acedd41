"""Race eager and Inductor on this machine's NVIDIA or AMD GPU: `make bench-gpu`.

Stridewise runs twice: as it does by default, and launching each kernel without a graph.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable
from unittest import mock

import torch
from rich.console import Console
from torch import nn

import stridewise as sw
from benchmarks import duel, race, workloads
from benchmarks.report import new_table

TOLERANCES = {"float32": race.TOLERANCE, "float16": 1e-2, "bfloat16": 5e-2}
"""The tolerance is a fraction of the largest element of eager's float32 result."""
TF32_TOLERANCE = TOLERANCES["float16"]


class Attention(nn.Module):
    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return nn.functional.scaled_dot_product_attention(*args)


LAYERS: dict[str, Callable[[], tuple[nn.Module, workloads.Inputs]]] = {
    "gemm": lambda: (nn.Linear(4096, 4096), (torch.randn(4096, 4096),)),
    "convolution": lambda: (nn.Conv2d(256, 256, 3, padding=1), (torch.randn(32, 256, 28, 28),)),
    "attention": lambda: (Attention(), tuple(torch.randn(8, 16, 1024, 64) for _ in "qkv")),
}
"""Unlike the pretrained models, these need no download."""


def compete(name: str, dtype: str, target: str, rounds: int) -> tuple[list[float], float]:
    """The milliseconds of eager, Inductor and both ways of Stridewise, and the last's error."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model, example = LAYERS[name]() if name in LAYERS else workloads.load(name)
    example = tuple(x.cuda() for x in example)
    expected = model.cuda()(*example)
    model.to(getattr(torch, dtype))
    args = [x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in example]
    with mock.patch.dict(os.environ, STRIDEWISE_GPU_GRAPHS="0"):
        launching = sw.compile(model, args, target=target, strict=True)
        launching(*args)  # The first call reads the variable.
    replaying = sw.compile(model, args, target=target, strict=True)
    engines = model, torch.compile(model), launching, replaying

    def finished(engine: Callable[..., torch.Tensor]) -> torch.Tensor:
        result = engine(*args)
        torch.cuda.synchronize()
        return result

    calls = [functools.partial(finished, engine) for engine in engines]
    times = duel.median_milliseconds(calls, rounds)
    return times, float((replaying(*args) - expected).abs().max() / expected.abs().max())


@torch.no_grad()
def main() -> int:
    """Returns 1 if there is no GPU, or if a workload fails or is wrong."""
    parser = argparse.ArgumentParser(description=__doc__)
    names, usual = [*LAYERS, *workloads.WORKLOADS], [*LAYERS, "minilm", "resnet50"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=usual)
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=["float32", "float16"])
    parser.add_argument("--target", default="amdgpu" if torch.version.hip else "cuda")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side (default: 3)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("This needs an NVIDIA or AMD GPU, and a torch that is built for it.", file=sys.stderr)
        return 1
    uses_tf32 = "tf32" in options.target  # The same for all three engines.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = uses_tf32

    console, failures = Console(width=140, highlight=False), 0
    peers = "eager", "inductor", "no graph"
    headings = [*(f"{x} ms" for x in (*peers, "ours")), *(f"vs {x}" for x in peers), "error"]
    table = new_table(f"{torch.cuda.get_device_name()}, {options.target}", "workload", headings)
    for name in options.workloads:
        for dtype in options.dtypes:
            console.print(label := f"{name}, {dtype}")
            try:
                times, error = compete(name, dtype, options.target, options.rounds)
            except (OSError, sw.Error) as reason:  # Such as a model that cannot be downloaded.
                console.print(str(reason), markup=False)
                table.add_row(label, "failed", style="red")
                failures += 1
                continue
            is_right = error <= max(TOLERANCES[dtype], TF32_TOLERANCE * uses_tf32)
            speeds = (f"{x / times[-1]:.2f}x" if is_right else "wrong" for x in times[:-1])
            table.add_row(label, *(f"{x:.3f}" for x in times), *speeds, f"{error:.1e}")
            failures += not is_right
    console.print(table)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
