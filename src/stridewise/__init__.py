"""Stridewise: a PyTorch compiler in pure Python.

```
fast = stridewise.compile(model, args)
out = fast(*args)
```
"""

from stridewise.api import capture, compile, interpret
from stridewise.errors import Error, InputError, ParseError, PromotionError, UnsupportedError
from stridewise.ir.program import Program
from stridewise.mlir import parse
from stridewise.passes.morph import morph
from stridewise.runtime.compiled import Compiled

__all__ = [
    "Compiled",
    "Error",
    "InputError",
    "ParseError",
    "Program",
    "PromotionError",
    "UnsupportedError",
    "capture",
    "compile",
    "interpret",
    "morph",
    "parse",
]
