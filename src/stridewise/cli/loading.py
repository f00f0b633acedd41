"""Finds out which kind of model a command line names, and loads it."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from stridewise.cli import tensor_files
from stridewise.cli.models import Model, Saved
from stridewise.cli.packages import require
from stridewise.errors import InputError
from stridewise.saving.container import MAGIC
from stridewise.support.debug_hooks import log

SUFFIXES = (".mlir", ".pt2", ".sw", ".pt", ".pth", ".py", ".onnx", *tensor_files.SUFFIXES)
"""A name with one of these suffixes means a file, even if there is no such file."""

_MLIR = re.compile(rb"func\.func|builtin\.module|\bmodule\s*(\{|@|attributes)")
_KINDS = (
    "Give a Hugging Face name or folder, an .mlir file, a saved model, or a module exported with "
    "torch.export.save(torch.export.export(module, args), 'model.pt2')."
)


def load_model(arguments: argparse.Namespace, leaves_sizes_open: bool = False) -> Model:
    """A file's content decides its kind. A name that is no path is a Hugging Face name."""
    name, path = arguments.model, Path(arguments.model)
    if (arguments.input or arguments.text) and (arguments.batch or arguments.length):
        raise InputError("--batch and --length size made-up inputs. Given inputs have their own.")
    is_path = path.suffix in SUFFIXES or name.startswith((".", "~", os.sep)) or name.count("/") > 1
    if path.is_dir() or not (path.exists() or is_path):
        require("torch", "transformers")
        log.info("loading the model")
        from stridewise.cli.pretrained import Pretrained  # Importing torch takes seconds.

        return Pretrained(arguments, leaves_sizes_open).calibrated()
    kind = _kind_of_file(path)
    if arguments.dynamic or arguments.text:
        flag = "--dynamic" if arguments.dynamic else "--text"
        raise InputError(f"{flag} is for Hugging Face models. {name} has its own inputs and sizes.")
    return kind(arguments).calibrated()


def _kind_of_file(path: Path) -> type[Model]:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    if start.startswith(MAGIC[:4]) or path.suffix == ".sw":
        return Saved
    if path.suffix == ".pt2" or b"/archive_format" in start or b"/data/weights/" in start:
        require("torch")
        log.info("loading the export")
        from stridewise.cli.exports import Exported  # Importing torch takes seconds.

        return Exported
    if path.suffix == ".mlir" or (b"\0" not in start and _MLIR.search(start)):
        return Model
    if path.suffix == ".tosa":
        raise InputError(f"{path} is for other runtimes. Give its source, with --target tosa.")
    if path.suffix in (".safetensors", ".bin", ".json") and path.with_name("config.json").is_file():
        raise InputError(f"{path} is not a whole model. Give its folder, {path.parent}.")
    raise InputError(f"{path} is not a model. {_KINDS}")
