"""A chat from a file for a GPU, with no torch, against eager's: `make bench-gpu-generation`."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.generation import MODEL
from stridewise import hf

QUESTION = [{"role": "user", "content": "What is a compiler?"}]

WITHOUT_TORCH = """
import dataclasses, json, sys, time
sys.modules.update(torch=None, transformers=None)
began = time.perf_counter()
import stridewise
model = stridewise.load(sys.argv[1])
seconds = time.perf_counter() - began
stream = model.chat(json.loads(sys.argv[2]), stream=True, max_new_tokens=int(sys.argv[3]))
print(json.dumps({"text": "".join(stream), "seconds": seconds, **dataclasses.asdict(stream.usage)}))
"""


def eager_answer(count: int) -> tuple[str, int]:
    """The greedy text, and its number of tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    given = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**given, max_new_tokens=count)[0, given["input_ids"].shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True), len(new)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="webgpu", help="or cuda, or amdgpu")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        began, path = time.perf_counter(), Path(folder, "chat.sw")
        hf.export(MODEL, path, task="generate", target=options.target)
        print(f"Exported {MODEL} for {options.target} in {time.perf_counter() - began:.1f} s.")
        arguments = path, json.dumps(QUESTION), str(options.tokens)
        command = sys.executable, "-c", WITHOUT_TORCH, *arguments
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(
        f"Loaded in {found['seconds']:.2f} s. The first token after {found['prompt_tokens']} took "
        f"{found['first_token_seconds']:.2f} s, and then {found['tokens_per_second'] or 0:.2f} "
        "came each second."
    )
    ours, theirs = (found["text"], found["new_tokens"]), eager_answer(options.tokens)
    print(f"Stridewise: {ours}\nEager:      {theirs}\n{'Equal' if ours == theirs else 'Unequal'}.")
    return ours != theirs


if __name__ == "__main__":
    sys.exit(main())
