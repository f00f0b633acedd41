"""Stridewise: a PyTorch compiler in pure Python.

```
fast = stridewise.compile(model, args)
out = fast(*args)
```

Each name is imported when it is first used, so a process that only loads a saved model never pays
for the compiler.
"""

import importlib
from typing import TYPE_CHECKING

_HOMES = {
    "Compiled": "saving",
    "DeviceArray": "runtime.gpu.arrays",
    "Error": "errors",
    "InputError": "errors",
    "MismatchError": "errors",
    "Module": "saving",
    "Narrow": "narrowing",
    "NarrowingError": "errors",
    "ParseError": "errors",
    "Program": "mlir.program",
    "PromotionError": "errors",
    "UnsupportedError": "errors",
    "__version__": "support.version",
    "capture": "api",
    "compile": "api",
    "compile_module": "api",
    "explain": "explanation",
    "interpret": "compiler.settings",
    "load": "loading",
    "morph": "passes.program.morph",
    "parse": "mlir.read.module",
    "verify": "api",
}
_MODULES = ("hf", "nn", "testing")

if TYPE_CHECKING:
    from stridewise.api import capture as capture
    from stridewise.api import compile as compile
    from stridewise.api import compile_module as compile_module
    from stridewise.api import verify as verify
    from stridewise.compiler.settings import interpret as interpret
    from stridewise.errors import Error as Error
    from stridewise.errors import InputError as InputError
    from stridewise.errors import MismatchError as MismatchError
    from stridewise.errors import NarrowingError as NarrowingError
    from stridewise.errors import ParseError as ParseError
    from stridewise.errors import PromotionError as PromotionError
    from stridewise.errors import UnsupportedError as UnsupportedError
    from stridewise.explanation import explain as explain
    from stridewise.loading import load as load
    from stridewise.mlir.program import Program as Program
    from stridewise.mlir.read.module import parse as parse
    from stridewise.narrowing import Narrow as Narrow
    from stridewise.passes.program.morph import morph as morph
    from stridewise.runtime.gpu.arrays import DeviceArray as DeviceArray
    from stridewise.saving import Compiled as Compiled
    from stridewise.saving import Module as Module
    from stridewise.support.version import __version__ as __version__
else:
    __all__ = [name for name in _HOMES if not name.startswith("_")]

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__():
        return sorted({*globals(), *_HOMES})
