"""The model that a command line names, with its options and its inputs."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import stridewise as sw
from stridewise.cli import inputs, tensor_files
from stridewise.cli.options import compile_options
from stridewise.compiler.settings import Settings
from stridewise.errors import Error, InputError, MismatchError, ParseError
from stridewise.runtime.report import Checked
from stridewise.saving.container import MAGIC
from stridewise.support.debug_hooks import log
from stridewise.targets.options import PassOptions

if TYPE_CHECKING:
    from stridewise.verification.result import Verification

SUFFIXES = (".mlir", ".pt2", ".sw", ".pt", ".pth", ".py", ".onnx", *tensor_files.SUFFIXES)
"""A name that ends so is a file's, even if there is no such file."""

_MLIR = re.compile(rb"func\.func|builtin\.module|\bmodule\s*(\{|@|attributes)")
_KINDS = (
    "Give a Hugging Face name or folder, an .mlir file, a saved model, or a module exported with "
    "torch.export.save(torch.export.export(module, args), 'model.pt2')."
)


def find(arguments: argparse.Namespace, leaves_sizes_open: bool = False) -> Model:
    """A file is told by its content. What is no file, and looks like none, is a hub's name."""
    name, path = arguments.model, Path(arguments.model)
    if (arguments.input or arguments.text) and (arguments.batch or arguments.length):
        raise InputError("--batch and --length size made-up inputs. Given inputs have their own.")
    is_path = path.suffix in SUFFIXES or name.startswith((".", "~", os.sep)) or name.count("/") > 1
    if path.is_dir() or not (path.exists() or is_path):
        _require("torch", "transformers")
        log.info("loading the model")
        from stridewise.cli.pretrained import Pretrained  # Takes seconds.

        return Pretrained(arguments, leaves_sizes_open)
    kind = _kind_of_file(path)
    if arguments.dynamic or arguments.text:
        flag = "--dynamic" if arguments.dynamic else "--text"
        raise InputError(f"{flag} is for Hugging Face models. {name} has its own inputs and sizes.")
    return kind(arguments)


def _kind_of_file(path: Path) -> type[Model]:
    with path.open("rb") as file:
        start = file.read(1 << 16)
    if start.startswith(MAGIC[:4]) or path.suffix == ".sw":
        return Saved
    if path.suffix == ".pt2" or b"/archive_format" in start or b"/data/weights/" in start:
        _require("torch")
        log.info("loading the export")
        from stridewise.cli.exports import Exported  # Takes seconds.

        return Exported
    if path.suffix == ".mlir" or (b"\0" not in start and _MLIR.search(start)):
        return Model
    if path.suffix == ".tosa":
        raise InputError(f"{path} is for other runtimes. Give its source, with --target tosa.")
    if path.suffix in (".safetensors", ".bin", ".json") and path.with_name("config.json").is_file():
        raise InputError(f"{path} is not a whole model. Give its folder, {path.parent}.")
    raise InputError(f"{path} is not a model. {_KINDS}")


def _require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise Error(f"This kind of model needs more packages: pip install {' '.join(missing)}")


class Eager(NamedTuple):
    """What a program was captured from."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any = None


class Model:
    """An MLIR file. The other kinds differ in where the program comes from."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.name: str = arguments.model
        self.options = compile_options(arguments)
        self._arguments = arguments
        self._files = tensor_files.read(arguments.input)

    @cached_property
    def program(self) -> sw.Program:
        log.info("reading MLIR")
        try:
            return sw.parse(Path(self.name).read_bytes())
        except ParseError as error:
            raise ParseError(f"{self.name}: {error}") from None

    @property
    def interface(self) -> sw.Program:
        """The program, for its signature and its inputs alone."""
        return self.program

    def describe_inputs(self) -> dict[str, dict[str, Any]]:
        return inputs.described(self.interface.signature, self.interface.parameters)

    def call(self, may_make_up: bool = True) -> inputs.Call:
        interface = self.interface.signature, self.interface.parameters
        if self._files or not may_make_up:
            return inputs.from_files(*interface, self._files)
        batch, length = self._arguments.batch, self._arguments.length
        return inputs.made_up(*interface, batch, length, self.options.get("ranges", {}))

    def compile(self) -> sw.Compiled:
        compiled = sw.compile(self.program, **self.options)
        if not self.options.get("check", True):
            compiled.checked = Checked(unchecked="The check was turned off.")
        elif eager := self._eager():
            from stridewise.verification.check import check_build  # This needs torch.

            try:
                check_build(compiled, *eager, Settings.of(self.options))
            except MismatchError as error:
                raise MismatchError(str(error).replace("check=False", "--no-check")) from None
        return compiled

    def _eager(self) -> Eager | None:
        return None

    def verify(self, tolerance: float | None) -> Verification:
        return sw.verify(self.program, *self.call(), tolerance=tolerance, **self.options)


class Saved(Model):
    """It keeps the options that it was saved with, and its code, unless others are given."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        log.info("loading the model")
        self._loaded = sw.load(self.name, threads=arguments.threads, target=arguments.target)
        self._is_changed = bool(self.options.keys() - {"threads", "target", "strict", "check"})
        recipe = self._loaded.recipe
        self.options = {"target": recipe.target, **_keywords(recipe.options), **self.options}

    @cached_property
    def program(self) -> sw.Program:
        return self._loaded.recipe.program()

    @property
    def interface(self) -> sw.Program:
        return self._loaded.recipe.outline  # No weight need be unpacked.

    def compile(self) -> sw.Compiled:
        return super().compile() if self._is_changed else self._loaded


def _keywords(options: PassOptions) -> dict[str, Any]:
    """Those for `sw.compile` that a saved program has not had applied to it already."""
    keywords = {
        "narrow": options.narrow,
        "ranges": {name: (low, high) for name, low, high in options.ranges} or None,
        "fast_algorithms": None if options.fast_algorithms else False,
    }
    return {name: value for name, value in keywords.items() if value is not None}
