"""A long sweep of the fuzzer: `make fuzz ARGS="--first 1000 --count 5000"`."""

import argparse
import faulthandler
import json
import os
import sys
import traceback
from collections import Counter
from pathlib import Path

import torch
from oracle import TARGETS

from fuzz.trial import trial


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare random models with eager.")
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=2000, help="how many models to try")
    parser.add_argument("--targets", nargs="+", default=TARGETS, help="which take turns")
    parser.add_argument("--log", type=Path, default=os.devnull, help="skip and add passed seeds")
    options = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    seeds, failures = range(options.first, options.first + options.count), []
    with options.log.open("a+", buffering=1) as log:
        log.seek(0)
        passed = dict(map(json.loads, log))
        for seed in (seed for seed in seeds if seed not in passed):
            print(f"seed {seed}", end="\r", flush=True)  # Still on the screen after a segfault.
            try:
                passed[seed] = trial(seed, options.targets)
                print(json.dumps([seed, passed[seed]]), file=log)
            except Exception:
                traceback.print_exc(limit=-4, chain=False)
                failures.append(seed)
    calls = sum((Counter(passed.get(seed, {})) for seed in seeds), Counter())
    print(f"{calls['agreed']} calls agreed with eager, and {calls['refused']} were refused.")
    print(f"{calls['untraced']} models could not be traced.")
    print(f"{len(failures)} of {options.count} models failed: {failures}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
