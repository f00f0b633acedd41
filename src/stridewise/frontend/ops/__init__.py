"""The rules that lower ATen ops. Ops without one are decomposed by PyTorch, or fall back to it.

Each module of this package holds its own in a table named `rule`.
"""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)]
RULES = {name: rule for module in _MODULES for name, rule in module.rule.items()}
