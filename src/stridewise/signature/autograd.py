"""The guard of a program whose model asks whether gradients are being recorded."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple


class GradMode(NamedTuple):
    has_gradients: bool
    is_inference: bool

    @staticmethod
    def current() -> GradMode:
        torch = sys.modules["torch"]
        return GradMode(torch.is_grad_enabled(), torch.is_inference_mode_enabled())

    def __str__(self) -> str:
        if self.has_gradients:
            return "torch.enable_grad()"
        return "torch.inference_mode()" if self.is_inference else "torch.no_grad()"


class AutogradGuard(NamedTuple):
    question: str
    """What the model asks, and where."""
    modes: tuple[GradMode, ...]
    """The mode of the trace, and then the others in which the model does the same."""
    requires_grad: tuple[bool, ...] | None
    """That of each example, or None if the model asks this of no tensor."""

    def objection(self, arguments: Iterable[Any]) -> str | None:
        """Why the program is wrong for a call that is made now, or None."""
        if (mode := GradMode.current()) not in self.modes:
            return (
                f"it reads {self.question}, and computes something else under {mode}. "
                f"Call it under {self.modes[0]}."
            )
        for argument, traced in zip(arguments, self.requires_grad or ()):
            if getattr(argument, "requires_grad", False) != traced:
                return (
                    f"it reads {self.question}, and was traced for an argument with "
                    f"requires_grad={traced}."
                )
        return None
