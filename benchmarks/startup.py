"""How long a whole process takes to generate: in eager, and with an empty or a warm cache."""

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


def run(how: str, cache: str, threads: int) -> tuple[float, str]:
    """The seconds that the process takes, and what it prints."""
    settings = {"STRIDEWISE_CACHE_DIR": cache, "OMP_NUM_THREADS": str(threads)}
    command = [sys.executable, "-c", GENERATE, how]
    began = time.perf_counter()
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stdout


def main() -> int:
    """Returns 1 if a text differs from eager's."""
    console, options = duel.start_with(__doc__, lambda parser: parser.set_defaults(rounds=3))
    seconds: dict[str, list[float]] = {"eager": [], "cold": [], "warm": []}
    texts = set()
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, taken in seconds.items():
                elapsed, text = run(name, cache, options.threads)
                taken.append(elapsed)
                texts.add(text)

    table = new_table("GPT-2, 64 tokens", "process", ["seconds", "times eager's"])
    for name, taken in seconds.items():
        median = statistics.median(taken)
        table.add_row(name, f"{median:.1f}", f"{median / statistics.median(seconds['eager']):.2f}")
    console.print(table)
    return 0 if len(texts) == 1 else 1


if __name__ == "__main__":
    sys.exit(main())
