"""The rules that lower ATen ops. Ops without one are decomposed by PyTorch, or fall back to it."""

from stridewise.frontend.ops import (
    contractions,
    convolutions,
    creation,
    distances,
    elementwise,
    gradients,
    indexing,
    norms,
    padding,
    pools,
    reductions,
    sampling,
    scatters,
    sorting,
    strided,
    views,
)

_MODULES = (
    contractions,
    convolutions,
    creation,
    distances,
    elementwise,
    gradients,
    indexing,
    norms,
    padding,
    pools,
    reductions,
    sampling,
    scatters,
    sorting,
    strided,
    views,
)
RULES = {name: rule for module in _MODULES for name, rule in module.rule.items()}
