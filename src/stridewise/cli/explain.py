"""`stridewise explain`: write a page about a compiled model."""

from __future__ import annotations

import argparse

import stridewise as sw
from stridewise.cli import options, output
from stridewise.cli.loading import load_model
from stridewise.cli.progress import shown


def configure(parser: argparse.ArgumentParser) -> None:
    options.configure(
        parser,
        "microsoft/resnet-50 -o resnet.html",
        "HuggingFaceTB/SmolLM2-135M-Instruct --length 32 --weights float8_e4m3fn",
        "model.pt2 --target cuda:sm_90 --seconds 0",
    )
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="the page (default: the model's name, .html)")
    add(
        "--seconds",
        type=options.positive(float, or_zero=True),
        default=2,
        help="how long to measure; 0 runs nothing (default: 2)",
    )


def run(arguments: argparse.Namespace) -> None:
    path = arguments.output or output.named_after(arguments.model, ".html")
    output.check_destination(path, arguments.model, *arguments.input)
    with shown(arguments):
        model = load_model(arguments)
        args, kwargs = model.call()
        explanation = sw.explain(
            model.program, args, kwargs, name=model.name, seconds=arguments.seconds, **model.options
        )
        explanation.save(path)
    if arguments.json:
        output.print_json({"output": path, **explanation.data})
    else:
        print(f"Wrote {path} ({output.size_of(path)}). Open it in a browser.")
