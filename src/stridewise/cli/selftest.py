"""`stridewise selftest`: find out whether Stridewise works on this machine."""

from __future__ import annotations

import argparse

from stridewise.cli import options, output
from stridewise.errors import InputError
from stridewise.selftest import description
from stridewise.selftest.checks import checks_for
from stridewise.selftest.running import Outcome, outcomes

CHECK_FAILED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_examples(parser, "--json", "--target webgpu", "--only attention threads")
    add = parser.add_argument
    add("--target", default="cpu", help="cpu, webgpu, cuda or amdgpu, or one of their chips")
    add("--only", nargs="+", metavar="CHECK", help="run just these checks")
    add("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    target, known = arguments.target, [*checks_for(arguments.target)]
    names = arguments.only or known
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no check {unknown[0]!r}. Choose from: {', '.join(known)}.")
    machine, versions = description.machine(target), description.versions()
    if arguments.json:
        done = [*outcomes(target, names)]
        facts = {"ok": not _failures(done), "target": target, "machine": machine}
        output.print_json(facts | {"versions": versions, "checks": [x._asdict() for x in done]})
    else:
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        for key, value in {"target": target, **machine, "versions": listed}.items():
            print(f"{key:<10}{value}")
        print(flush=True)
        done = [_printed(x, max(map(len, names))) for x in outcomes(target, names)]
        print(f"\n{_summary(done)}")
    return CHECK_FAILED if _failures(done) else 0


def _printed(outcome: Outcome, width: int) -> Outcome:
    name, status, seconds, detail = outcome
    indented = detail.replace("\n", "\n    ")
    print(f"{status:<8}{name:<{width}} {seconds:5.1f} s  {indented}", flush=True)
    return outcome


def _failures(done: list[Outcome]) -> list[str]:
    return [x.name for x in done if x.status != "ok"]


def _summary(done: list[Outcome]) -> str:
    failures, seconds = _failures(done), sum(x.seconds for x in done)
    counted = f"{len(done) - len(failures)} of {len(done)} checks passed, in {seconds:.0f} s."
    return f"{counted} Put all of this output in a bug report." if failures else counted
