"""Finding the model that a command line names, with example inputs for it."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

import stridewise as sw
from stridewise.coords import evaluate, variables
from stridewise.errors import Error, UnsupportedError


def load(name: str, batch: int, length: int) -> tuple[sw.Program, list[Any]]:
    """The program for an `.mlir` file, a `.pt2` export, or a Hugging Face name or folder."""
    if name.endswith(".mlir"):
        program = sw.parse(Path(name).read_bytes())
    elif name.endswith(".pt2"):
        _require("torch")
        program = sw.capture(_exported(name))
    else:
        _require("torch", "transformers")
        program = _pretrained(name, batch, length)
    return program, _random_inputs(program, batch, length)


def _require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise Error(f"This kind of model needs more packages: pip install {' '.join(missing)}")


def _exported(path: str) -> Any:
    import torch

    with open(path, "rb") as file:
        try:
            return torch.export.load(file)
        except Exception as error:
            raise Error(f"{path} is not a file from torch.export.save: {error}") from None


def _pretrained(name: str, batch: int, length: int) -> sw.Program:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name)
    except ValueError as error:
        raise Error(f"{name} is not a Hugging Face model: {error}") from None
    head = (config.architectures or ["AutoModel"])[0]
    kind: Any = getattr(transformers, head, transformers.AutoModel)
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    if model.main_input_name == "input_ids" and not config.is_encoder_decoder:
        example = torch.ones(batch, length, dtype=torch.int64)
    elif model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        example = torch.ones(batch, getattr(config, "num_channels", 3), side, side)
    else:
        raise UnsupportedError(
            f"{name} takes more than tokens or images. Export it to a .pt2 file."
        )
    return sw.capture(model, kwargs={model.main_input_name: example})


def _random_inputs(program: sw.Program, batch: int, length: int) -> list[Any]:
    """Normal floats, and integers that are 1: valid as indices, and as masks that hide nothing."""
    generator = np.random.default_rng(0)
    sizes: dict[Any, int] = {}
    arrays = []
    for tensor in program.inputs:
        for dim, size in enumerate(tensor.shape):
            for symbol in variables(size):
                low, high = symbol.bounds
                sizes.setdefault(symbol, min(max(length if dim else batch, low), high))
        shape = [evaluate(size, sizes) for size in tensor.shape]
        values = generator.standard_normal(shape) if tensor.dtype.is_float else np.ones(shape)
        arrays.append(values.astype(tensor.dtype.numpy))
    return arrays
