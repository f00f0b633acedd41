"""Race Stridewise against eager PyTorch, Inductor, ONNX Runtime and OpenVINO, all in f32."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import torch
from rich.console import Console

from benchmarks import report
from benchmarks.contender import EngineError
from benchmarks.engines import ENGINES
from benchmarks.race import Outcomes, Result, Rules, race
from benchmarks.workloads import WORKLOADS

WARM_FOLDER = Path(__file__).resolve().parent.parent / "build" / "bench"


def main() -> int:
    """Returns 1 if an engine failed to run, or if Stridewise gave a wrong answer."""
    options = _parse_arguments()
    console = Console(width=100, highlight=False, markup=False)
    engines = [n for n in options.engines if ENGINES[n].can_hold_to_avx2 or not options.avx2]
    ours = [name for name in engines if ENGINES[name].is_ours]
    warm_folder = WARM_FOLDER if options.warm else None
    rules = Rules(engines, options.rounds, options.threads, options.avx2, warm_folder)

    conditions = _conditions(rules)
    console.print(", ".join(f"{name}: {value}" for name, value in conditions.items()))
    for name in set(options.engines) - set(engines):
        console.print(f"{name} is left out: it has no setting that holds it to AVX2.")
    if options.warm:
        console.print("Engines keep their caches, so their first calls and peaks may not be cold.")
    console.print()

    races: dict[str, Outcomes] = {}
    for workload in options.workloads:
        with console.status(workload) as status:
            races[workload] = race(workload, rules, announce=status.update)
        console.print(report.race_table(workload, races[workload]))
        for name, outcome in races[workload].items():
            if isinstance(outcome, EngineError):
                console.print(f"{name} failed:\n{outcome}\n", style="red", soft_wrap=True)
        if options.json:  # After each workload, so that an interrupted run keeps its results.
            record = {"conditions": conditions, **report.as_json(races, ours)}
            options.json.write_text(json.dumps(record, indent=2) + "\n")
    for name in ours:
        console.print(report.speedup_table(races, name))

    passed = (
        isinstance(outcome, Result) and (outcome.counts or name not in ours)
        for outcomes in races.values()
        for name, outcome in outcomes.items()
    )
    return 0 if all(passed) else 1


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    for flag, names in (("--workloads", list(WORKLOADS)), ("--engines", list(ENGINES))):
        add(flag, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--rounds", type=_positive, default=7, help="turns for each engine (default: 7)")
    add("--threads", type=_positive, default=torch.get_num_threads(), help="default: PyTorch's")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--avx2", action="store_true", help="race the engines that can be held to AVX2")
    add("--warm", action="store_true", help="keep all caches and exports in build/bench")
    return parser.parse_args()


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _conditions(rules: Rules) -> dict[str, object]:
    return {
        "processor": torch.cpu.get_capabilities()["cpu_name"],
        "instructions": "AVX2" if rules.avx2 else torch.backends.cpu.get_cpu_capability(),
        "threads": rules.threads,
        "rounds": rules.rounds,
        "caches": "warm" if rules.warm_folder else "cold",
    }


if __name__ == "__main__":
    sys.exit(main())
