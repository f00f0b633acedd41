"""Runs PyTorch's OpInfo samples, and counts the entries by outcome. Fails if one is wrong."""

from __future__ import annotations

import argparse
import io
import logging
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from conformance import entries
from conformance.trial import Outcome, Verdict, judge

DTYPES = ["float32", "int64", "bool", "bfloat16", "float64"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make conformance ARGS=...", description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, metavar="DTYPE")
    parser.add_argument("--ops", nargs="+", choices=entries.ENTRIES, metavar="ENTRY")
    parser.add_argument("--samples", type=int, default=4, help="at most, for each entry")
    parser.add_argument("--seed", type=int, default=0, help="picks other samples")
    parser.add_argument("--verbose", action="store_true", help="say why an entry did not compile")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)  # PyTorch logs each trace that fails.

    counts: dict[str, Counter[Outcome]] = {}
    for type_name in options.dtypes:
        dtype, counts[type_name] = getattr(torch, type_name), Counter()
        names = [name for name in entries.names(dtype) if not options.ops or name in options.ops]
        for name, (outcome, detail) in zip(names, _verdicts(names, dtype, options)):
            counts[type_name][outcome] += 1
            if outcome >= (Outcome.FALLS_BACK if options.verbose else Outcome.WRONG):
                print(f"{outcome.name} {type_name} {name}: {detail}", flush=True)

    headings = [outcome.name.lower().replace("_", " ") for outcome in Outcome]
    print(f"\nAt most {options.samples} samples of each entry:")
    print("".join(f"{heading:>12}" for heading in ["dtype", "entries", *headings]))
    for type_name, count in counts.items():
        cells = [type_name, count.total(), *(count[outcome] for outcome in Outcome)]
        print("".join(f"{cell:>12}" for cell in cells))
    return any(outcome >= Outcome.WRONG for count in counts.values() for outcome in count)


def _verdicts(
    names: Sequence[str], dtype: torch.dtype, options: argparse.Namespace
) -> Iterator[Verdict]:
    """Judge in a child process, so that a signal costs one entry and not the whole run."""

    def work(pipe: Connection, first: int) -> None:
        sys.stderr = io.StringIO()  # PyTorch prints the graph of a trace that fails.
        for name in names[first:]:
            pipe.send(judge(name, dtype, options.samples, options.seed))

    done = 0
    while done < len(names):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=work, args=(sender, done))
        child.start()
        sender.close()
        try:
            while done < len(names):
                done += 1
                yield receiver.recv()
        except EOFError:
            child.join()
            yield Verdict(Outcome.CRASHED, f"The process ended with status {child.exitcode}.")


if __name__ == "__main__":
    sys.exit(main())
