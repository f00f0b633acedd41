"""How long whole processes take with an empty cache and with a warm one, and how depth counts."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import duel
from benchmarks.report import new_table

GENERATE = """
import logging, sys, transformers
name = "openai-community/gpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
if sys.argv[1] == "warm":  # It must find everything in the cache.
    logging.getLogger("stridewise").setLevel(logging.INFO)
    logging.getLogger("stridewise").addFilter(lambda x: x.msg != "tracing" or sys.exit("Traced."))
if sys.argv[1] != "eager":
    from stridewise import hf
    hf.accelerate(model, strict=True)
prompt = tokenizer("A compiler turns a program", return_tensors="pt")
print(model.generate(**prompt, max_new_tokens=64, do_sample=False).tolist())
"""
LAYERS = """
import sys, time, torch
layer = lambda: torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True, norm_first=True)
model = torch.nn.Sequential(*(layer() for _ in range(int(sys.argv[1])))).eval()
times = []
for activation in torch.relu, torch.tanh:
    for x in model:
        x.activation, x.activation_relu_or_gelu = activation, 0
    began = time.perf_counter()
    import stridewise as sw
    sw.compile(model, (torch.randn(1, 32 + len(times), 128),), strict=True)
    times.append(time.perf_counter() - began)
print(*times)
"""
DEPTHS = 12, 120


def run(script: str, argument: object, cache: str, threads: int) -> tuple[float, str]:
    """The seconds that the script's process takes, and what it prints."""
    settings = {"STRIDEWISE_CACHE_DIR": cache, "OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-c", script, str(argument)]
    began = time.perf_counter()
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stdout


def main() -> int:
    """Returns 1 if a text differs from eager's."""
    console, options = duel.start_with(__doc__, lambda parser: parser.set_defaults(rounds=3))
    seconds: dict[str, list[float]] = {"eager": [], "cold": [], "warm": []}
    depths: dict[int, list[list[float]]] = {depth: [] for depth in DEPTHS}
    texts = set()
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, taken in seconds.items():
                elapsed, text = run(GENERATE, name, cache, options.threads)
                taken.append(elapsed)
                texts.add(text)
        for depth, times in depths.items():
            with tempfile.TemporaryDirectory() as cache:
                times.append([*map(float, run(LAYERS, depth, cache, options.threads)[1].split())])

    table = new_table("GPT-2, 64 tokens", "process", ["seconds", "times eager's"])
    for name, taken in seconds.items():
        median = statistics.median(taken)
        table.add_row(name, f"{median:.1f}", f"{median / statistics.median(seconds['eager']):.2f}")
    console.print(table)
    table = new_table("Equal layers, seconds", "compile", [*map(str, DEPTHS), "ratio"])
    for i, name in enumerate(("a process's first", "a later one")):
        few, many = (statistics.median(x[i] for x in depths[depth]) for depth in DEPTHS)
        table.add_row(name, f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}")
    console.print(table)
    return 0 if len(texts) == 1 else 1


if __name__ == "__main__":
    sys.exit(main())
