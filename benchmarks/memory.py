"""Peak memory on the way from a bf16 checkpoint of Llama-3.2-1B's sizes to text in int4.

Each route runs in a new process, with an empty cache and the check on. The figure is the greatest
sum of `RssAnon` over that process and its children, sampled every 20 ms. It leaves out the pages of
mapped files, which the system can drop. Linux only.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers

from benchmarks.kept import kept

GOAL_BYTES = 3e9
SAMPLE_SECONDS = 0.02
LAYERS, VOCABULARY = 16, 128_256
NOISE = 2**24 - 3
"""Weights repeat after this many, a prime, which is quicker than drawing them all."""

LOAD = """
import sys, torch
from stridewise import hf
model = hf.load(sys.argv[1], weights="int4", strict=True)
assert model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=8).shape == (1, 11)
(build,) = hf.report(model).builds
assert build.report.error is not None
"""
EXPORT = """
import sys
from stridewise import hf
task = hf.export(sys.argv[1], sys.argv[2], task="generate", weights="int4")
assert task.generate("w5 w6 w7", max_new_tokens=8) and task.report["step"].error is not None
"""


class Outcome(NamedTuple):
    peak_bytes: int
    seconds: float


def routes(folder: Path, scratch: Path) -> dict[str, Sequence[object]]:
    """The arguments of Python for each."""
    command = "-m", "stridewise.cli", "generate", folder, "w5 w6 w7", "-n", 8
    return {
        "load": ("-c", LOAD, folder),
        "export": ("-c", EXPORT, folder, scratch / "model.sw"),
        "command": (*command, "--weights", "int4"),
    }


def write_checkpoint(folder: Path, layers: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    torch.manual_seed(0)
    noise = (config.initializer_range * torch.randn(NOISE)).bfloat16()

    def drawn(like: torch.Tensor) -> torch.Tensor:
        if like.dim() == 1:
            return torch.ones(like.shape, dtype=like.dtype)
        own = noise.roll(int(torch.randint(NOISE, ()))).repeat(-(-like.numel() // NOISE))
        return own[: like.numel()].view(like.shape).clone()

    model.save_pretrained(folder, state_dict={k: drawn(x) for k, x in model.named_parameters()})
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def anonymous_bytes(pid: int) -> int:
    """Of a process and its descendants. Any of them may end at any time."""
    folder, total = Path("/proc", str(pid)), 0
    with contextlib.suppress(OSError):
        lines = (folder / "status").read_text().splitlines()
        total += sum(int(x.split()[1]) << 10 for x in lines if x.startswith("RssAnon"))
        for children in folder.glob("task/*/children"):
            total += sum(anonymous_bytes(int(x)) for x in children.read_text().split())
    return total


def measure(arguments: Sequence[object], cache: Path) -> Outcome:
    command, began, peak = [sys.executable, *map(str, arguments)], time.perf_counter(), 0
    environment = os.environ | {"STRIDEWISE_CACHE_DIR": str(cache)}
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as child:
            while child.poll() is None:
                peak = max(peak, anonymous_bytes(child.pid))
                time.sleep(SAMPLE_SECONDS)
        if child.returncode:
            log.seek(0)
            sys.exit(log.read())
    return Outcome(peak, time.perf_counter() - began)


def main() -> int:
    """Returns 1 if a route misses the goal."""
    parser, names = argparse.ArgumentParser(description=__doc__), [*routes(Path(), Path())]
    parser.add_argument("--routes", nargs="+", choices=names, default=names)
    parser.add_argument("--layers", type=int, default=LAYERS, help="default: %(default)s")
    options = parser.parse_args()
    folder = kept(f"llama-{options.layers}-layers", lambda x: write_checkpoint(x, options.layers))
    size = sum(x.stat().st_size for x in folder.glob("*.safetensors"))
    print(f"From {size / 1e9:.2f} GB in bf16 to text in int4:", flush=True)
    worst = 0
    for name in options.routes:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            peak, seconds = measure(routes(folder, Path(scratch))[name], Path(scratch, "cache"))
        print(f"  {name:8} peaks at {peak / 1e9:.2f} GB, and takes {seconds:.0f} s", flush=True)
        worst = max(worst, peak)
    return 0 if worst < GOAL_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
