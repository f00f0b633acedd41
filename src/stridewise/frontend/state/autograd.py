"""Whether a model can tell the modes of autograd apart. It is traced with gradients off."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator

import torch

from stridewise.frontend.state.reachable import Reachable, is_a, is_stateless, line_naming, nested
from stridewise.signature import GradMode

GRAD_MODES = GradMode(False, False), GradMode(True, False), GradMode(False, True)

_FUNCTIONS = torch.is_grad_enabled, torch.is_inference_mode_enabled
_NAMES = {*(x.__name__ for x in _FUNCTIONS), "is_inference", "needs_input_grad"}
_ALIKE_IN_ALL_MODES = "transformers.", "peft."
"""Like PyTorch, these ask only in training, or to choose between equivalent paths. All their models
reach such code, and each would be traced three more times."""


def mode_question(reach: Reachable) -> str | None:
    """A name and line by which the model's code may read the mode. No trace shows such a read."""
    for value, name, _ in reach.objects.values():
        if any(value is x for x in _FUNCTIONS):
            return f"{value.__name__}{line_naming(name, reach.code)}"
        if is_a(value, types.FunctionType) and not _is_exempt(value):
            codes = [*nested(value.__code__)]
            if found := [x for code in codes for x in code.co_names if x in _NAMES]:
                return f"{found[0]}{line_naming(found[0], codes)}"
    return None


def _is_exempt(function: types.FunctionType) -> bool:
    home = str(function.__globals__.get("__name__"))
    return is_stateless(home) or home.startswith(_ALIKE_IN_ALL_MODES)


@contextlib.contextmanager
def in_mode(mode: GradMode) -> Iterator[None]:
    with torch.inference_mode(mode.is_inference), torch.set_grad_enabled(mode.has_gradients):
        yield
