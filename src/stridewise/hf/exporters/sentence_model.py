"""A `SentenceTransformer` as a function of unpadded tokens, which runs its modules' own code."""

from __future__ import annotations

import contextlib
import copy
import itertools
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from transformers.tokenization_utils_base import LARGE_INTEGER

from stridewise.errors import Error, InputError, UnsupportedError
from stridewise.generation.history import shared_length
from stridewise.hf.checkpoints import keep_savable, reading_for_others
from stridewise.hf.exporters.source import PROBES, Source, tokenizer_asset
from stridewise.support.debug_hooks import log
from stridewise.support.extras import require
from stridewise.tasks.preprocessor import Preprocessor

PROMPT = "Find passages about: "
"""A prompt to check an export with."""

_EXTRA = "sentence-transformers"


def read_sentence_model(source: Source) -> Any:
    """A model that is none already gets the modules that `SentenceTransformer` would give it."""
    library = require("sentence_transformers", extra=_EXTRA)
    if isinstance(source.given, library.SentenceTransformer):
        if source.given_tokenizer is not None:
            raise InputError("A SentenceTransformer has its own tokenizer. Leave out tokenizer=.")
        return source.given
    if source.given is None and source.given_tokenizer is None:
        return _loaded(library, source.name)
    if source.given is None and library.util.is_sentence_transformer_model(source.name):
        raise InputError(f"{source.name} has its own tokenizer. Leave out tokenizer=.")
    # The library takes only a folder. Saving writes to the model's config, so a twin is saved.
    twin, tokenizer = copy.copy(source.model), source.tokenizer
    twin.config = copy.deepcopy(twin.config)
    keep_savable(twin)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        twin.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return _loaded(library, folder)


def _loaded(library: Any, name: str) -> Any:
    log.info("loading the model")
    if not name:  # The library would make a model with no modules.
        raise InputError("The model's name is empty.")
    try:
        with reading_for_others():
            return library.SentenceTransformer(
                name, device="cpu", trust_remote_code=False, model_kwargs={"dtype": torch.float32}
            )
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot load {name} to embed texts: {error}") from error


def preprocessing(model: Any) -> tuple[dict[str, Any], bytes]:
    """The arguments of the `Preprocessor` that gives the tokens of `model.preprocess`."""
    first = _text_reader(model)
    tokenizer, longest = first.tokenizer, first.tokenizer.model_max_length
    templates = first.processor.chat_template if "message" in first.modality_config else {}
    settings = {
        "prompts": {name: text or "" for name, text in model.prompts.items()},
        "default_prompt": model.prompts.get(model.default_prompt_name) or "",
        "max_length": int(longest) if longest and longest < LARGE_INTEGER else None,
        "truncation_side": tokenizer.truncation_side,
        "special_ids": sorted(tokenizer.all_special_ids),
        "chat_templates": {"default": templates} if isinstance(templates, str) else dict(templates),
        "special_tokens": dict(tokenizer.special_tokens_map),
        "chat_has_parts": first.input_formatter.message_format != "flat",
        "chat_suffix": _chat_suffix(model) if templates else [],
    }
    asset = tokenizer_asset(tokenizer)
    preprocessor = Preprocessor(settings, asset)
    overlong = " ".join(PROBES * (1 + (settings["max_length"] or 0) // 32))
    for text, prompt in itertools.product((*PROBES, overlong), ("", PROMPT)):
        try:
            expected = model.preprocess([text], prompt=prompt)["input_ids"].tolist()
        except Exception:  # A chat template may refuse a prompt, and will again after loading.
            if prompt and templates:
                continue
            raise
        if preprocessor.tokens([text], prompt) != expected:
            raise UnsupportedError(
                f"The module 0 ({type(first).__name__}) cannot be exported: without its Python "
                f"code, {prompt + text!r:.60} gives other tokens."
            )
    return settings, asset


def _chat_suffix(model: Any) -> list[int]:
    """The tokens that the template puts after any text: those that two unlike texts end with."""
    texts = "0", "1 2 3 4"  # The library's own pair. Others differ if digits are unknown tokens.
    first, second = (model.preprocess([x])["input_ids"][0].tolist() for x in texts)
    return [*first[len(first) - shared_length(first[::-1], second[::-1]) :]]


def _text_reader(model: Any) -> Any:
    """The first module, which must be a `Transformer` that takes tokens and nothing else."""
    modules = require("sentence_transformers.base.modules", extra=_EXTRA)
    if (first := next(model.children(), None)) is None:
        raise InputError("The SentenceTransformer has no modules.")
    refusal = f"The module 0 ({type(first).__name__}) cannot be exported"
    if getattr(type(first), "preprocess", None) is not modules.Transformer.preprocess:
        raise UnsupportedError(f"{refusal}: only a Transformer's way to read texts can be saved.")
    if "text" not in first.modality_config or first.tokenizer is None:
        raise InputError(f"embed needs a model that reads text, not {type(first.model).__name__}.")
    if not isinstance(first.model, torch.nn.Module):
        raise UnsupportedError(f"{refusal}: its backend is {first.backend}, and not torch.")
    if any(first.processing_kwargs.values()):
        raise UnsupportedError(
            f"{refusal}: it has the processing_kwargs {first.processing_kwargs}."
        )
    if len(first.tokenizer) <= len(first.tokenizer.all_special_tokens) + 1:
        raise InputError("The model has no tokenizer. Give one to export, as tokenizer=.")
    return first


class Unpadded(torch.nn.Module):
    """Its modules have the names that they have in `model`, for `keep_wide` and the report."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._has_token_types = "token_type_ids" in model.preprocess([PROBES[0]])
        for name, module in model.named_children():
            self.add_module(name, module)

    def forward(self, input_ids: torch.Tensor, prompt_length: torch.Tensor) -> torch.Tensor:
        features = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if self._has_token_types:
            features["token_type_ids"] = torch.zeros_like(input_ids)
        is_text = torch.arange(input_ids.shape[1]) >= prompt_length
        for name, module in self.named_children():
            try:
                features = _applied(module, features, is_text)
            except Error:
                raise
            except Exception as error:
                kind = type(module).__name__
                raise UnsupportedError(
                    f"The module {name} ({kind}) cannot be exported: {error}"
                ) from error
        if "sentence_embedding" not in features:
            raise InputError("The model gives no sentence_embedding. Does it lack a Pooling?")
        return features["sentence_embedding"].float()

    def single_token(self, input_ids: torch.Tensor, prompt_length: torch.Tensor) -> torch.Tensor:
        return self.forward(input_ids, prompt_length)


def _applied(module: Any, features: dict[str, Any], is_text: torch.Tensor) -> Any:
    if getattr(module, "include_prompt", True):
        return module(features)
    # A Pooling takes the prompt's length as a Python number, which a capture would freeze.
    twin = copy.copy(module)
    twin._exclude_prompt_from_mask = lambda mask, _: mask * is_text
    return twin({**features, "prompt_length": 1})


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """`encode` leaves a model in evaluation mode, and exporting must not."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
