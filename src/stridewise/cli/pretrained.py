"""Loads a Hugging Face model for a command."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim

import stridewise as sw
from stridewise import api, dtypes
from stridewise.calibration.inputs import read_calls
from stridewise.cli import inputs, tensor_files
from stridewise.cli.models import Eager, Model
from stridewise.cli.tensor_files import Given
from stridewise.errors import InputError, UnsupportedError
from stridewise.hf.checkpoints import read_model
from stridewise.hf.exporters.source import find_tokenizer
from stridewise.runtime.tensors import torch_framework
from stridewise.verification.arrays import Arguments
from stridewise.verification.result import Verification

_LONGEST_PARAGRAPH = 512


class Pretrained(Model):
    def __init__(self, arguments: argparse.Namespace, leaves_sizes_open: bool) -> None:
        """With `leaves_sizes_open`, a batch size or length that no option gives is dynamic."""
        super().__init__(arguments)
        silence_transformers()
        how = {**self.options, "calibration": arguments.calibration or None}
        try:
            self._module, exact_type = read_model(self.name, how)
        except InputError as error:
            if os.path.isdir(self.name):
                raise
            raise InputError(f"There is no file or folder {self.name}. {error}") from None
        self._module.config.use_cache = False  # A single call needs no cache.
        if exact_type and "compute" not in self.options:
            self.options.setdefault("weights", exact_type)
        self._open: dict[str, tuple[int, int] | None] = dict(arguments.dynamic)
        if self._files and arguments.text:
            raise InputError("Give --text or --input, not both.")
        if self._files or arguments.text:
            self._tensors = (
                self._read(self._files) if self._files else self._tokenized(arguments.text)
            )
        else:
            self._tensors = self._made_up(arguments.batch, arguments.length)
        present = {name for x in self._tensors.values() for name in _dimensions(x)}
        if absent := self._open.keys() - present:
            raise InputError(f"The model's inputs have no {min(absent)} to leave open.")
        if leaves_sizes_open and not (self._files or arguments.text):
            unsized = (x for x in ("batch", "length") if not getattr(arguments, x))
            self._open = dict.fromkeys(unsized) | self._open

    @cached_property
    def program(self) -> sw.Program:
        with self._naming_the_inputs():
            return api.traced(
                self._module, (), self._examples(), self._shapes(), copy_weights=False
            )

    def call(self, may_make_up: bool = True) -> Arguments:
        if not (may_make_up or self._files or self._arguments.text):
            raise InputError(f"Give {self._module.main_input_name} with --input FILE, or --text.")
        return Arguments((), dict(self._tensors))

    def verify(self, tolerance: float | None) -> Verification:
        options = {"tolerance": tolerance, "dynamic_shapes": self._shapes(), **self.options}
        with self._naming_the_inputs():
            return sw.verify(self._module, (), self._examples(), **options)

    def _eager(self) -> Eager:
        return Eager(self._module, (), self._examples(), self._shapes())

    @contextlib.contextmanager
    def _naming_the_inputs(self) -> Iterator[None]:
        """Add the inputs' shapes to an error, since a wrong shape fails deep inside the model."""
        try:
            yield
        except UnsupportedError as error:
            shapes = ", ".join(f"{key}{list(x.shape)}" for key, x in self._tensors.items())
            first = self._module.main_input_name
            limit = getattr(self._module.config, "max_position_embeddings", None)
            usual = {
                "input_ids": f"[batch, length{f' up to {limit}' if limit else ''}]",
                "pixel_values": "[batch, channels, height, width]",
            }
            hint = f" The model takes {first}{usual[first]}." if first in usual else ""
            raise UnsupportedError(f"{error}\nThe inputs were {shapes}.{hint}") from None

    def _examples(self) -> dict[str, torch.Tensor]:
        """The tensors with each dynamic size of 1 doubled, since tracing specializes on 1."""
        examples = {}
        for key, x in self._tensors.items():
            sizes = zip(x.shape, _dimensions(x))
            examples[key] = x.repeat([2 if n == 1 and dim in self._open else 1 for n, dim in sizes])
        return examples

    def _shapes(self) -> Any:
        sizes = {
            name: Dim(name, min=bounds[0], max=bounds[1]) if bounds else Dim.AUTO
            for name, bounds in self._open.items()
        }
        shapes = {
            key: {dim: sizes[name] for dim, name in enumerate(_dimensions(x)) if name in sizes}
            for key, x in self._tensors.items()
        }
        return shapes if sizes else None

    def _calibration(self, paths: Sequence[str]) -> Any:
        def calls(path: str) -> Iterable[Mapping[str, Any]]:
            if path.lower().endswith(".txt"):
                return paragraphs(path, self.name)
            return [self._read(tensor_files.read([path]))]

        # PyTorch runs these, so they need not have the program's sizes.
        return read_calls((x for path in paths for x in calls(path)), self._module)

    def _read(self, files: Sequence[Given]) -> dict[str, torch.Tensor]:
        parameters = inspect.signature(self._module.forward).parameters.values()
        names = [x.name for x in parameters if x.kind is not x.VAR_KEYWORD]
        tensors = {}
        for name, given in inputs.by_name(files, names).items():
            is_index = name.endswith("_ids") or given.array.dtype.kind in "iu"
            dtype = dtypes.i64 if is_index and not name.endswith("_values") else dtypes.f32
            dtype = dtypes.boolean if given.array.dtype == bool else dtype
            tensors[name] = torch_framework().from_array(inputs.converted(given, name, dtype))
        return tensors

    def _tokenized(self, texts: list[str]) -> dict[str, torch.Tensor]:
        if self._module.main_input_name != "input_ids" or not (
            tokenizer := find_tokenizer(self.name)
        ):
            raise InputError(f"{self.name} has no tokenizer for --text. Use --input.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return dict(tokenizer(texts, padding=len(texts) > 1, return_tensors="pt"))

    def _made_up(self, batch: int | None, length: int | None) -> dict[str, torch.Tensor]:
        def size(name: str, given: int | None, default: int) -> int:
            low, high = self._open.get(name) or (1, given or default)
            if given and not low <= given <= high:
                raise InputError(f"--{name} {given} is outside --dynamic {name}={low}:{high}.")
            return given or min(max(default, low), high)

        config, first = self._module.config, self._module.main_input_name
        generator, batch = torch.Generator().manual_seed(0), size("batch", batch, inputs.BATCH)
        if first == "pixel_values":
            side = getattr(config, "image_size", 224)
            height, width = (side, side) if isinstance(side, int) else side
            shape = getattr(config, "num_channels", 3), size("height", None, height)
            return {
                first: torch.randn(batch, *shape, size("width", None, width), generator=generator)
            }
        if first != "input_ids" or not hasattr(config, "vocab_size"):
            raise UnsupportedError(f"{self.name} takes more than tokens or images. Give --input.")
        longest = min(getattr(config, "max_position_embeddings", inputs.LENGTH), inputs.LENGTH)
        shape = batch, size("length", length, longest)
        ids = torch.randint(config.vocab_size, shape, generator=generator)
        if promised := dict(self._arguments.range).get(first):
            ids = ids.clamp(*(min(max(end, 0), config.vocab_size - 1) for end in promised))
        tensors = {first: ids, "attention_mask": torch.ones_like(ids)}
        # A saved model should take just what its tokenizer gives.
        if (tokenizer := find_tokenizer(self.name)) and "token_type_ids" in tokenizer("a"):
            tensors["token_type_ids"] = torch.zeros_like(ids)
        if config.is_encoder_decoder:
            tensors["decoder_input_ids"] = ids.clone()
        return tensors


def paragraphs(path: str, name: str) -> Iterator[Mapping[str, Any]]:
    """The arguments of the model `name` for each paragraph of a text file."""
    if not path.lower().endswith(".txt"):
        raise InputError(f"--calibration takes a .txt file here, not {path}.")
    if not (tokenizer := find_tokenizer(name)):
        raise InputError(f"{name} has no tokenizer for {path}.")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    longest = min(context or _LONGEST_PARAGRAPH, tokenizer.model_max_length, _LONGEST_PARAGRAPH)
    for paragraph in paragraph_texts(path):
        tokens = tokenizer(paragraph, truncation=True, max_length=longest, return_tensors="pt")
        names = ["input_ids", "decoder_input_ids"][: 1 + bool(config.is_encoder_decoder)]
        yield {**tokens, **dict.fromkeys(names, tokens.input_ids)}


def paragraph_texts(path: str) -> Iterator[str]:
    text = Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    return filter(str.strip, re.split(r"\n\s*\n", text))


def _dimensions(x: torch.Tensor) -> tuple[str, ...]:
    if x.dim() == 4:
        return "batch", "", "height", "width"
    return ("batch", "length", *[""] * x.dim())[: x.dim()]


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
