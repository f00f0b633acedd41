"""What an exporter starts from: a model, its tokenizer, and texts to calibrate on."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
import transformers

from stridewise.errors import InputError, SizeError, UnsupportedError
from stridewise.hf.checkpoints import UNUSED_BY_TASKS, read_model
from stridewise.saving import Compiled
from stridewise.support.debug_hooks import log
from stridewise.tasks.text import checked_text, load_tokenizer

PROBES = (
    "The quick brown fox jumps over the lazy dog.",
    "Where is the nearest station?",
    "  Spaces,\ttabs and\nnew lines; CAPITALS, naïve café, 東京 and 🙂 cost $3.50! ",
    "A compiler translates a program from one language into another. It reads the source, checks "
    "it, improves it in many small steps, and writes code that a machine can run.",
    "a",
)
"""Texts to check an export on."""

_MOST_TEXTS = 1024
_CHECKED_LENGTH = 1024


class Source:
    def __init__(
        self, name_or_model: Any, tokenizer: Any = None, options: Mapping[str, Any] = {}
    ) -> None:
        """`options` are those that it will be compiled with, which decide how it is read."""
        self._options = options
        self.given: torch.nn.Module | None = None
        """The model, if the caller gave one and not a name."""
        self.given_tokenizer = tokenizer
        self.exact_type: torch.dtype | None = None
        """Once `model` is read: the type of a quantized checkpoint's other matrices."""
        if isinstance(name_or_model, str | os.PathLike):
            self.name = os.fspath(name_or_model)
        elif isinstance(name_or_model, torch.nn.Module):
            self.given, self.name = name_or_model, getattr(name_or_model, "name_or_path", "")
        else:
            raise InputError(
                "export takes a Hugging Face name, a folder or a model, not "
                f"{type(name_or_model).__name__}."
            )

    @cached_property
    def model(self) -> Any:
        """The `transformers` model. One that is read here computes in f32, as from `hf.load`."""
        if self.given is None:
            log.info("loading the model")
            model, self.exact_type = read_model(self.name, self._options, UNUSED_BY_TASKS)
            return model
        if not isinstance(self.given, transformers.PreTrainedModel):
            raise InputError(
                f"This task needs a transformers model, not a {type(self.given).__name__}."
            )
        return self.given

    @cached_property
    def tokenizer(self) -> Any:
        if isinstance(given := self.given_tokenizer, transformers.PreTrainedTokenizerBase):
            return given
        if not isinstance(given, str | os.PathLike | None):
            raise InputError(
                "tokenizer must be a transformers tokenizer, or its name or folder, not "
                f"{type(given).__name__}."
            )
        name = os.fspath(given or self.name)
        if not (tokenizer := name and find_tokenizer(name)):
            raise InputError(
                f"{name or 'The model'} has no tokenizer. Give one to export, as tokenizer=."
            )
        return tokenizer

    def engine_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's options as an export compiles with them, once `model` has been read."""
        # A file cannot hold an op that runs in PyTorch, and `strict` says where it is.
        options = {**given, "strict": True}
        if self.exact_type and given.get("weights") is given.get("compute") is None:
            options["weights"] = self.exact_type
        return options


def find_tokenizer(name: str) -> Any:
    """The model's tokenizer, or None. Without its files, `transformers` may make an empty one."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception:
        return None
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) + 1 else None


def tokenizer_asset(tokenizer: Any) -> bytes:
    """What `load_tokenizer` reads. A tokenizer that does part of its work in Python is refused."""
    refusal = f"{type(tokenizer).__name__} cannot be saved without transformers"
    try:
        copy = load_tokenizer(tokenizer.backend_tokenizer.to_str().encode())
    except Exception as error:  # The library raises no narrower class.
        raise UnsupportedError(f"{refusal}, since it runs in Python: {error}") from None
    copy.no_padding()
    copy.no_truncation()
    for text in (*PROBES, " ".join(tokenizer.all_special_tokens[:4])):
        if copy.encode(text).ids != tokenizer(text, verbose=False)["input_ids"]:
            raise UnsupportedError(f"{refusal}: its Python code changes the tokens of {text!r}.")
    return str(copy.to_str()).encode()


def lengths_to_check(shortest: int, longest: int) -> list[int]:
    return [*range(shortest, min(longest, _CHECKED_LENGTH)), longest]


def size_refusal(entry: Compiled, *shapes: tuple[int, ...]) -> SizeError | None:
    """Why the trace does not serve arguments of these shapes, whatever the target's limits."""
    try:
        entry.portable.signature.solve(entry.inputs, shapes, ())
    except SizeError as error:
        return error
    return None


def calibration_texts(calibration: Any) -> list[str]:
    if isinstance(calibration, str | bytes | Mapping) or not isinstance(calibration, Iterable):
        kind = type(calibration).__name__
        raise InputError(f"For this task, calibration takes a list of texts, not a {kind}.")
    texts = [*itertools.islice(calibration, _MOST_TEXTS + 1)]
    if not texts:
        raise InputError("calibration is empty. A generator can be read only once.")
    if len(texts) > _MOST_TEXTS:
        message = f"calibration has more than is needed: only its first {_MOST_TEXTS} are used."
        warnings.warn(message, stacklevel=4)
    return [checked_text(x, f"Item {i} of calibration") for i, x in enumerate(texts[:_MOST_TEXTS])]
