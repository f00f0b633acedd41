"""A Hugging Face model for `stridewise generate`: its task, or else the loop of `transformers`."""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

from stridewise import hf
from stridewise.cli.options import compile_options
from stridewise.cli.pretrained import paragraph_texts, paragraphs, silence_transformers
from stridewise.cli.progress import shown
from stridewise.compiler.settings import Settings
from stridewise.errors import InputError, UnsupportedError
from stridewise.generation.engine import check_context
from stridewise.generation.options import SAMPLING, Options
from stridewise.hf.exporters.generate import check_writes_text, export
from stridewise.hf.exporters.source import Source, find_tokenizer
from stridewise.tasks.generate import Generator, Usage


def load(arguments: argparse.Namespace) -> Generator | Accelerated:
    silence_transformers()
    name, files = arguments.model, arguments.calibration
    if wrong := [path for path in files if not path.lower().endswith(".txt")]:
        raise InputError(f"--calibration takes a .txt file here, not {wrong[0]}.")
    options = compile_options(arguments)
    texts = [text for path in files for text in paragraph_texts(path)] if files else None
    Settings.of({**options, "calibration": texts}).for_passes()  # Nothing serves bad options.
    with shown(arguments):
        check_writes_text((source := Source(name, None, {**options, "calibration": texts})).model)
        if not (tokenizer := find_tokenizer(name)):
            raise InputError(f"{name} has no tokenizer. Save one in its folder.")
        source.given_tokenizer = tokenizer
        try:
            return export(source, calibration=texts, **options)
        except UnsupportedError as error:
            warnings.warn(f"Generating with transformers instead. {error}", stacklevel=1)
        del source  # So that the weights are not held twice.
        calls = (call for path in files for call in paragraphs(path, name))
        return Accelerated(
            hf.load(name, calibration=calls if files else None, **options), tokenizer
        )


class Accelerated:
    """A model that cannot be exported."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.can_chat = bool(tokenizer.chat_template)
        ids = torch.zeros(1, 1, dtype=torch.long)
        model.generate(ids, max_new_tokens=1, tokenizer=tokenizer)  # This compiles it.

    def answer(self, prompt: Any, how: dict[str, Any], write: Callable[[str], None]) -> Usage:
        if how.get("num_beams", 1) > 1:
            raise InputError("transformers cannot stream a search with beams. Leave out --beams.")
        ids, config = self._encoded(prompt), self._model.config
        length = 1 if config.is_encoder_decoder else ids.shape[1]
        context = getattr(config.get_text_config(), "max_position_embeddings", None)
        check_context(context, max(length + 1, ids.shape[1]))

        options = Options.of({}, **how)
        settings = how | {"max_new_tokens": options.longest(length, context) - length}
        if any(name in how for name in SAMPLING):
            settings["do_sample"] = options.do_sample
        seed = settings.pop("seed", None)
        torch.manual_seed(torch.seed() if seed is None else seed)
        streamer = _Streamer(self._tokenizer, write, usage := Usage(ids.shape[1]))
        settings |= {"num_beams": 1, "streamer": streamer, "tokenizer": self._tokenizer}
        self._model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        return usage

    def _encoded(self, prompt: Any) -> Any:
        tokenizer = self._tokenizer
        if isinstance(prompt, str):
            ids = tokenizer(prompt, return_tensors="pt").input_ids
        else:
            how = {"add_generation_prompt": True, "return_tensors": "pt"}
            try:
                ids = tokenizer.apply_chat_template(prompt, **how)["input_ids"]
            except Exception as error:  # A template can raise whatever Python can.
                raise InputError(f"The chat template fails on these messages: {error}") from None
        if not ids.numel():
            raise InputError("The prompt is empty. Give some text.")
        return ids


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None], usage: Usage) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write, self._usage, self._began = write, usage, time.perf_counter()

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self._usage.count_token(time.perf_counter() - self._began)
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)
