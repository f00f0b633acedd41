"""Runs PyTorch's OpInfo samples, and counts the entries by outcome.

It fails if an entry is wrong, or does worse than `outcomes.txt` expects.
"""

from __future__ import annotations

import argparse
import io
import logging
import multiprocessing
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from conformance import entries, outcomes
from conformance.outcomes import DTYPES, SAMPLES, Case, Outcome
from conformance.trial import Verdict, judge


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make conformance ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--dtypes", nargs="+", metavar="DTYPE")
    add("--shapes", nargs="+", choices=["static", "dynamic"], default=["static", "dynamic"])
    add("--ops", nargs="+", choices=entries.ENTRIES, metavar="ENTRY")
    add("--samples", type=int, default=SAMPLES, help="at most, for each entry")
    add("--seed", type=int, default=0, help="picks other samples")
    add("--verbose", action="store_true", help="say why an entry did not compile")
    add("--record", action="store_true", help="write each outcome to outcomes.txt as it comes")
    add("--resume", action="store_true", help="run only what has no outcome in outcomes.txt")
    options = parser.parse_args()
    options.has_usual_samples = (options.samples, options.seed) == (SAMPLES, 0)
    if options.record and not (
        options.has_usual_samples and {*DTYPES} >= {*(options.dtypes or ())}
    ):
        parser.error(f"--record takes the default samples, of {', '.join(DTYPES)}")
    return options


def main() -> int:
    options = parse_options()
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)  # PyTorch logs each trace that fails.
    expected = outcomes.read() if options.has_usual_samples else {}
    cases = [
        case
        for case in entries.cases(options.dtypes)
        if ("dynamic" if case.is_dynamic else "static") in options.shapes
        and (not options.ops or case.name in options.ops)
        and not (options.resume and case in expected)
    ]

    counts: dict[str, Counter[Outcome]] = defaultdict(Counter)
    failures = 0
    for case, (outcome, detail) in zip(cases, _verdicts(cases, options)):
        counts[case.column][outcome] += 1
        before = expected.get(case, outcome)
        failures += outcome >= Outcome.WRONG or (outcome > before and not options.record)
        if outcome != before or outcome >= (
            Outcome.FALLS_BACK if options.verbose else Outcome.WRONG
        ):
            change = f" (expected {before.name})" * (outcome != before)
            print(f"{outcome.name}{change} {case.column} {case.name}: {detail}", flush=True)
        if options.record and outcome < Outcome.WRONG:
            expected[case] = outcome
            outcomes.write(expected)

    headings = [outcome.name.lower().replace("_", " ") for outcome in Outcome]
    print(f"\nAt most {options.samples} samples of each entry:")
    print(" " * 18 + "".join(f"{heading:>12}" for heading in ["entries", *headings]))
    for column, count in counts.items():
        cells = [count.total(), *(count[outcome] for outcome in Outcome)]
        print(f"{column:18}" + "".join(f"{cell:>12}" for cell in cells))
    return failures > 0


def _verdicts(cases: Sequence[Case], options: argparse.Namespace) -> Iterator[Verdict]:
    """Judge in a child process, so that a signal costs one entry and not the whole run."""

    def work(pipe: Connection, first: int) -> None:
        sys.stderr = io.StringIO()  # PyTorch prints the graph of a trace that fails.
        for case in cases[first:]:
            pipe.send(judge(case, options.samples, options.seed))

    done = 0
    while done < len(cases):
        receiver, sender = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=work, args=(sender, done))
        child.start()
        sender.close()
        try:
            while done < len(cases):
                done += 1
                yield receiver.recv()
        except EOFError:
            child.join()
            yield Verdict(Outcome.CRASHED, f"The process ended with status {child.exitcode}.")


if __name__ == "__main__":
    sys.exit(main())
