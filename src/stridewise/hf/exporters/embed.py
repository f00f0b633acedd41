"""Exports the `embed` task, and checks it against `SentenceTransformer.encode`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import Dim

from stridewise import api
from stridewise.compiler.settings import Settings
from stridewise.dtypes import Array
from stridewise.errors import Error, InputError, MismatchError, UnsupportedError
from stridewise.hf.exporters import sentence_model
from stridewise.hf.exporters.source import (
    PROBES,
    Source,
    calibration_texts,
    lengths_to_check,
    size_refusal,
)
from stridewise.hf.forward_capture import attention_for_any_length
from stridewise.runtime.report import Checked
from stridewise.saving import Module
from stridewise.support.debug_hooks import log
from stridewise.targets.families import find_target
from stridewise.tasks.embed import BATCH_TOKENS, Embedder
from stridewise.tasks.preprocessor import Preprocessor
from stridewise.verification.check import not_run, why_task_is_unchecked

_TOLERANCE = 1e-3

_Reference: TypeAlias = tuple[list[str], str | None, Array]


def export(source: Source, calibration: Any = None, **options: Any) -> Embedder:
    texts = None if calibration is None else calibration_texts(calibration)
    model = sentence_model.read_sentence_model(source)
    settings, tokenizer = sentence_model.preprocessing(model)
    preprocessor, unpadded = Preprocessor(settings, tokenizer), sentence_model.Unpadded(model)
    with sentence_model.evaluating(model), torch.no_grad():
        settings["dimension"] = unpadded(*next(_calls(preprocessor, PROBES, None))).shape[1]
        references = _references(model)
        if options.get("check", True):
            # Rounding would hide a fault in the wrapping, so that is checked in eager.
            _compare(references, lambda *how: _eager(unpadded, preprocessor, *how), _TOLERANCE)
        calls = None if texts is None else [*_calls(preprocessor, texts, None)]
        module = _compiled(unpadded, preprocessor, settings["max_length"], calls, options)
    settings["min_rows"] = _min_rows(module, settings["max_length"])
    settings["truncate_dim"] = model.truncate_dim
    embedder = Embedder(module, settings, {"tokenizer": tokenizer})
    parsed = Settings.of({**options, "calibration": calls})
    if reason := why_task_is_unchecked(parsed, model):
        module.forward.checked = Checked(unchecked=reason)
    else:
        module.forward.checked = _checked(embedder, model, references, parsed)
    return embedder


def _checked(
    embedder: Embedder, model: Any, references: Sequence[_Reference], settings: Settings
) -> Checked:
    is_exact = not settings.is_lossy and all(x.itemsize >= 4 for x in model.parameters())
    try:
        error = _compare(
            references,
            lambda texts, prompt: embedder.embed(texts, prompt=prompt),
            _TOLERANCE if is_exact else np.inf,
        )
    except Error as failure:
        if isinstance(failure, MismatchError) or not find_target(settings.target).has_workgroups:
            raise
        return not_run(failure)  # The file may be for another machine's GPU.
    note = "The error is against SentenceTransformer.encode, on real texts."
    return Checked(error, error_note=note)


def _calls(
    preprocessor: Preprocessor, texts: Sequence[str], prompt: str | None
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    prefix = preprocessor.prompt(None, prompt)
    for ids in filter(None, preprocessor.tokens(texts, prefix)):
        yield torch.tensor([ids]), torch.tensor([preprocessor.prompt_length(prefix)])


def _eager(unpadded: Any, preprocessor: Preprocessor, texts: list[str], prompt: str | None) -> Any:
    return torch.cat([unpadded(*x) for x in _calls(preprocessor, texts, prompt)]).numpy()


def _compiled(
    unpadded: Any,
    preprocessor: Preprocessor,
    longest: int | None,
    calibration: Any,
    options: dict[str, Any],
) -> Module:
    (ids,), (shortest,) = (preprocessor.tokens([x], "") for x in (PROBES[0], ""))
    if len(ids) < 2:
        raise InputError(
            f"The model reads at most {longest} tokens, which leaves no room for text."
        )
    rows, prompt_length = torch.tensor([ids, ids[::-1]]), torch.tensor([1])
    batch = Dim.DYNAMIC(max=BATCH_TOKENS)
    examples = {"forward": (rows, prompt_length)}
    shapes = {"forward": [{0: batch, 1: Dim.DYNAMIC(max=longest)}, None]}
    if len(shortest) < 2:
        examples["single_token"] = rows[:, :1].contiguous(), prompt_length
        shapes["single_token"] = [{0: batch}, None]
    # A file cannot hold an op that runs in PyTorch, and `strict` says where it is.
    options = {**options, "strict": True, "calibration": calibration}
    with attention_for_any_length():
        return api.compile_module(unpadded, examples, dynamic_shapes=shapes, **options)


def _min_rows(module: Module, longest: int | None) -> int:
    """1, unless the model branches on a batch of one. Refuses one that branches on the length."""
    calls = [(module.forward, length) for length in lengths_to_check(2, longest or 1 << 16)]
    calls += [(x, 1) for name, x in module.entries.items() if name == "single_token"]
    for entry, length in calls:
        if error := size_refusal(entry, (2, length), (1,)):
            raise UnsupportedError(
                f"The model's code depends on the length, so one build cannot serve {length} "
                f"tokens too. {error}"
            )
    return 2 if any(size_refusal(entry, (1, length), (1,)) for entry, length in calls) else 1


def _references(model: Any) -> list[_Reference]:
    """Texts, a prompt and their vectors. Each text is alone in its batch, and so has no padding."""
    log.info("encoding texts in eager")
    cases: list[tuple[list[str], str | None]] = [([*PROBES, " ".join(PROBES * 6)], None)]
    if not model.supports("message"):  # There a prompt only adds tokens, which have been checked.
        cases.append(([*PROBES[:2]], sentence_model.PROMPT))
    how = {"batch_size": 1, "show_progress_bar": False}
    return [(x, prompt, model.encode(x, prompt=prompt, **how)) for x, prompt in cases]


def _compare(
    references: Sequence[_Reference],
    embed: Callable[[list[str], str | None], Array],
    tolerance: float,
) -> float:
    """The largest relative L2 error of any text's vector."""
    worst = 0.0
    for texts, prompt, vectors in references:
        for text, ours, theirs in zip(texts, embed(texts, prompt), vectors, strict=True):
            ours, theirs = (np.nan_to_num(x[: len(theirs)]).astype("f8") for x in (ours, theirs))
            error = float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
            if error > tolerance:
                raise MismatchError(
                    f"The export disagrees with SentenceTransformer.encode by {error:.2g} "
                    f"(relative L2) on {text!r:.60}{' after a prompt' if prompt else ''}. "
                    "To use it as it is, pass check=False."
                )
            worst = max(worst, error)
    return worst
