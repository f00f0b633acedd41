"""`stridewise compile`: make a saved model, which runs without PyTorch."""

from __future__ import annotations

import argparse
import os
import time

from stridewise.cli import exporting, options, output
from stridewise.cli.inputs import described
from stridewise.cli.loading import SUFFIXES, load_model
from stridewise.cli.progress import shown
from stridewise.errors import InputError, UnsupportedError
from stridewise.support.debug_hooks import log
from stridewise.support.files import replacing
from stridewise.tasks import TASKS


def configure(parser: argparse.ArgumentParser) -> None:
    options.configure(
        parser,
        "sentence-transformers/all-MiniLM-L6-v2 -o minilm.sw   # for any batch and length",
        "sentence-transformers/all-MiniLM-L6-v2 --task embed   # from text, with its tokenizer",
        "microsoft/resnet-50 --batch 8 --weights int8",
        "model.pt2 --target cuda:sm_90 --source model.ptx",
        "model.pt2 --target tosa -o model.tosa   # a flatbuffer for other runtimes",
    )
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="the saved model (default: the model's name, .sw)")
    add("--task", choices=TASKS, help="save all that this job needs, such as the tokenizer")
    add("--source", metavar="FILE", help="write the generated code too, as text")


def run(arguments: argparse.Namespace) -> None:
    path = arguments.output or output.named_after(arguments.model, ".sw")
    for destination in filter(None, (path, arguments.source)):
        output.check_destination(destination, arguments.model, *arguments.input)
    if arguments.source and os.path.realpath(arguments.source) == os.path.realpath(path):
        raise InputError("--source and the saved model would be the same file.")
    if (suffix := os.path.splitext(path)[1]) in {*SUFFIXES} - {".sw"}:
        raise InputError(f"{path} would not be a {suffix} file, but a saved model. End it in .sw.")
    if arguments.task:
        return exporting.run(arguments, path)
    began = time.perf_counter()
    with shown(arguments):
        model = load_model(arguments, leaves_sizes_open=True)
        if os.path.isfile(model.name) and (arguments.batch or arguments.length or arguments.input):
            raise InputError(
                f"{model.name} keeps the sizes that it was written with. Leave out --batch, "
                "--length and --input."
            )
        if calls := model.interface.calls:
            places = dict.fromkeys(f"\n  {call.origin._replace(op=call.name)}" for call in calls)
            raise UnsupportedError(
                f"A saved model cannot hold these ops, which only PyTorch runs:{''.join(places)}\n"
                "Rewrite them, or leave them out of the model. The other commands take it as it is."
            )
        compiled = model.compile()
        log.info("saving")
        compiled.save(path)
    if arguments.source:
        with replacing(arguments.source, may_stream=True) as file:
            file.write(compiled.source().encode())
    report, seconds = compiled.report, time.perf_counter() - began
    inputs = described(model.interface)
    if arguments.json:
        output.print_json(
            {
                "output": path,
                "bytes": os.path.getsize(path),
                "seconds": seconds,
                "inputs": inputs,
                "kernels": len(report.kernels),
                "weight_bytes": report.weight_bytes,
                "arena_bytes": report.arena_bytes,
                **output.check_of(report),
            }
        )
        return
    size, kernels = output.size_of(path), len(report.kernels)
    print(f"Wrote {path} in {seconds:.1f} s: {size}, {kernels} kernels. It takes")
    for name, x in inputs.items():
        print(f"  {name}: {x['dtype']}[{', '.join(map(str, x['shape']))}]")
    output.print_check(report)
