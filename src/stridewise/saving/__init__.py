"""Saved models. Loading one needs no torch, and no compiler unless its code is for another chip."""

from stridewise.saving.compiled import Compiled, _unpickled, load

__all__ = ["Compiled", "_unpickled", "load"]
